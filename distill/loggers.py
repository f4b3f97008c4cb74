"""Loggers: where a run's numbers and pictures go."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor


class Logger:
    """Receives a run's numbers. Override `log_metrics`, and any of the rest.

    The methods are those of Lightning's loggers, so those work as they are.
    """

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Numbers under names such as `student/loss`. Final scores have no step."""

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """The run's settings, once it has its final scores."""

    def add_image(self, name: str, image: Tensor, step: int) -> None:
        """A picture of the shape `[1, height, width]`, with values from 0 to 1."""

    def finalize(self, status: str) -> None:
        """The run is over, with the status "success" or "failed"."""


class LoggerGroup(Logger):
    """Several loggers as one. Each is given the calls that it has a method for."""

    def __init__(self, loggers: Iterable[Any]) -> None:
        self._loggers = list(loggers)

    def _call(self, method: str, *args: Any) -> None:
        for logger in self._loggers:
            if hasattr(logger, method):
                getattr(logger, method)(*args)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._call("log_metrics", metrics, step)

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        self._call("log_hyperparams", params)

    def add_image(self, name: str, image: Tensor, step: int) -> None:
        self._call("add_image", name, image, step)

    def finalize(self, status: str) -> None:
        self._call("finalize", status)


class TensorBoardLogger(Logger):
    """Writes TensorBoard's events into a folder. Every run has one for its own."""

    def __init__(self, folder: str | Path) -> None:
        # Imported late, so that `import distill` does not load TensorBoard.
        from torch.utils.tensorboard import SummaryWriter

        self._writer: Any = SummaryWriter(folder)
        self._final_scores: dict[str, float] = {}

    def _write(self, writer: Any, method: str, *args: Any) -> None:
        """A full disk ends the log. Whether it ends the run is for the next checkpoint to show."""
        try:
            if self._writer is not None:
                getattr(writer, method)(*args)
        except OSError as error:
            self._writer = None
            warnings.warn(f"TensorBoard's log can no longer be written: {error}", stacklevel=2)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._write(self._writer, "add_scalar", name, value, step)
            if step is None and name.startswith("student/"):
                self._final_scores[name] = value

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """Into this run's own file. `add_hparams` would start a second run."""
        from torch.utils.tensorboard.summary import hparams

        for summary in hparams(dict(params), self._final_scores):
            self._write(getattr(self._writer, "file_writer", None), "add_summary", summary)

    def add_image(self, name: str, image: Tensor, step: int) -> None:
        self._write(self._writer, "add_image", name, image, step)

    def finalize(self, status: str) -> None:
        self._write(self._writer, "close")
