"""The folder that a run writes. One process writes it, and no other run can."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from torch import nn

from distill.errors import ConfigError
from distill.files import write_text
from distill.models.weights import save_weights
from distill.train.devices.ranks import Ranks, whole

_OF_A_RUN = ("config.yaml", "metrics.json", "plan.json", "checkpoints", "*.safetensors")


class RunFolder:
    def __init__(self, path: Path, ranks: Ranks) -> None:
        """The first rank's `path` counts: the others may have read another clock."""
        self.path, self._ranks = ranks.gathered(path)[0], ranks

    def _claim(self, lock: FileLock, resume: bool) -> None:
        taken = [found.name for pattern in _OF_A_RUN for found in self.path.glob(pattern)]
        if taken and not resume:
            raise ConfigError(
                f"{self.path} already holds {taken[0]}. Choose another output_dir, or resume it."
            )
        try:
            (self.path / "checkpoints").mkdir(parents=True, exist_ok=resume)
            lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(f"Another process is still running in {self.path}.") from None
        except OSError as error:
            raise ConfigError(
                f"Cannot write to output_dir={self.path}: {error.strerror}."
            ) from error

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        lock = FileLock(self.path / "checkpoints" / ".lock")
        self._ranks.by_the_leader(lambda: self._claim(lock, resume))
        try:
            yield
        finally:
            lock.release()

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    def holds(self, path: Path) -> bool:
        return self._ranks.by_the_leader(path.exists)

    def read_text(self, name: str) -> str | None:
        path = self.path / name
        return self._ranks.by_the_leader(lambda: path.read_text("utf-8") if path.exists() else None)

    def save_text(self, name: str, text: str) -> None:
        ended = text.rstrip("\n") + "\n"
        self._ranks.by_the_leader(lambda: write_text(self.path / name, ended))

    def save_model(self, name: str, model: nn.Module) -> None:
        weights = {key: whole(tensor) for key, tensor in model.state_dict().items()}
        self._ranks.by_the_leader(lambda: save_weights(weights, self.path / f"{name}.safetensors"))

    def save_metrics(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        # JSON has no NaN.
        plain = {
            name: {key: x if math.isfinite(x) else None for key, x in own.items()}
            for name, own in metrics.items()
        }
        self.save_text("metrics.json", json.dumps(plain, indent=2))
