"""TensorBoard and the terminal. Only the first rank writes to either."""

import sys
import warnings
from collections.abc import Callable, Mapping
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from tqdm import tqdm

from distill.graph import Variable
from distill.merged.views import pictures

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_SIDE = 64


class Journal:
    def __init__(self, path: Path, leads: bool, progress: bool) -> None:
        # Imported late, so that `import distill` does not load TensorBoard.
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(path) if leads else None
        self._shows = leads and progress

    def _write(self, action: Callable[["SummaryWriter"], object]) -> None:
        """A full disk ends the log. Whether it ends the run is for the next checkpoint to show."""
        try:
            if self._writer is not None:
                action(self._writer)
        except OSError as error:
            self._writer = None
            warnings.warn(f"TensorBoard's log can no longer be written: {error}", stacklevel=2)

    def close(self) -> None:
        self._write(methodcaller("close"))

    def say(self, text: str) -> None:
        if self._shows:
            tqdm.write(text, sys.stderr)

    def bar(self, name: str, done: int, total: int) -> Any:
        return tqdm(
            desc=f"{name:<8}", initial=done, total=total, disable=not self._shows, unit="step"
        )

    def scalars(self, prefix: str, values: Mapping[str, float], step: int | None = None) -> None:
        for name, value in values.items():
            self._write(methodcaller("add_scalar", f"{prefix}/{name}", value, step))

    def pair(self, name: str, sides: list[tuple[Any, Variable]], step: int) -> None:
        """The student's maps in a row, above the teacher's."""
        rows = (pictures.energy(*side) for side in sides)
        sized = (functional.interpolate(x[:, None], _SIDE)[:, 0] for x in rows if x is not None)
        known = [torch.cat(list(row), 1) for row in sized]
        if len(known) == 2:
            image = torch.cat(known)[None]
            self._write(lambda log: log.add_image(f"student/maps/{name}", image, step))

    def hyperparameters(self, values: Mapping[str, Any], scores: Mapping[str, float]) -> None:
        """In this run's own file. `add_hparams` would start a second run."""
        from torch.utils.tensorboard.summary import hparams

        plain = {
            key: x if isinstance(x, int | float | str) else str(x) for key, x in values.items()
        }
        summaries = hparams(plain, {f"student/{name}": x for name, x in scores.items()})
        self._write(
            lambda log: [log.file_writer and log.file_writer.add_summary(x) for x in summaries]
        )
