"""Write a file whole, or not at all."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from distill.errors import InputError, WriteError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make the file. A full disk, a kill or a power cut leaves an older one whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise WriteError(f"Cannot write {path}: {error}. An earlier one is still whole.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    write_whole(Path(path).expanduser(), lambda file: file.write_text(text, "utf-8"))


def save_figure(figure: "Figure", path: str | Path | None) -> "Figure":
    """In the format of the path's suffix, if there is a path."""
    if path is not None:
        kind = Path(path).suffix.lstrip(".").lower()
        if kind not in figure.canvas.get_supported_filetypes():
            raise InputError(f"A plot's file ends in .svg, .png or .pdf, unlike '{path}'.")
        write_whole(Path(path).expanduser(), lambda file: figure.savefig(file, format=kind))
    return figure
