"""Figures that show in a notebook without pyplot, and save whole. Importing this takes a second."""

import io
from pathlib import Path
from typing import Self

from matplotlib import figure

from distill.errors import InputError
from distill.files import write_whole


class Figure(figure.Figure):
    """A matplotlib figure that shows itself in a notebook. Its size is in inches."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()

    def save(self, path: str | Path | None) -> Self:
        """Write it atomically to `path`, if there is one, in the format of the path's suffix."""
        if path is not None:
            kind = Path(path).suffix.lstrip(".").lower()
            if kind not in self.canvas.get_supported_filetypes():
                raise InputError(f"A plot's file ends in .svg, .png or .pdf, unlike '{path}'.")
            write_whole(Path(path).expanduser(), lambda file: self.savefig(file, format=kind))
        return self
