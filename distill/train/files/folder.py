"""The folder that a run writes. One process writes it, and no other run can."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from distill.data.fingerprints import digest
from distill.errors import ConfigError, InputError
from distill.files import write_text
from distill.models.weights import load_weights, save_weights
from distill.sharding import whole
from distill.train.devices.ranks import Ranks
from distill.train.files import record

# What only a run's folder has; and what a new run would also overwrite.
_OF_A_RUN = (record.FILE, "metrics.json", "plan.json", "checkpoints/*.safetensors")
_TAKEN = ("config.yaml", *_OF_A_RUN[:-1], "checkpoints", "*.safetensors")


def holds_a_run(path: Path) -> bool:
    return any(any(path.glob(pattern)) for pattern in _OF_A_RUN)


class RunFolder:
    """A run's `output_dir`. The first rank reads and writes it for all."""

    def __init__(self, path: Path, ranks: Ranks) -> None:
        """The first rank's `path` counts: the others may have read another clock."""
        self.path, self._ranks = ranks.gathered(path)[0], ranks

    def _claim(self, lock: FileLock, resume: bool) -> None:
        taken = [file.name for pattern in _TAKEN for file in self.path.glob(pattern)]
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

    def checkpoint(self, kind: str, training: str = "student") -> Path:
        """The "last" or "best" one of the student, the baseline or a teacher."""
        name = kind if training == "student" else f"{training}_{kind}"
        return self.path / "checkpoints" / f"{name}.safetensors"

    def model(self, role: str) -> Path:
        return self.path / f"{role}.safetensors"

    def holds(self, path: Path) -> bool:
        return self._ranks.by_the_leader(path.exists)

    def read_record(self) -> record.RunRecord | None:
        text = self.read_text(record.FILE)
        return None if text is None else record.RunRecord.from_json(text, self.path / record.FILE)

    def predates_records(self) -> bool:
        """Whether it holds a run of release 0.1.0, which kept no record."""
        has_run = self._ranks.by_the_leader(lambda: holds_a_run(self.path))
        return has_run and not self.holds(self.path / record.FILE)

    def read_text(self, name: str) -> str | None:
        path = self.path / name
        return self._ranks.by_the_leader(
            lambda: path.read_text("utf-8", errors="replace") if path.exists() else None
        )

    def save_text(self, name: str, text: str) -> None:
        ended = text.rstrip("\n") + "\n"
        self._ranks.by_the_leader(lambda: write_text(self.path / name, ended))

    def save_model(self, role: str, model: nn.Module) -> None:
        """A sharded model is gathered a tensor at a time, and only the first rank keeps it."""
        weights = {}
        for key, tensor in model.state_dict().items():
            gathered = whole(tensor)
            if self._ranks.leads:
                weights[key] = gathered.cpu()
        self._ranks.by_the_leader(
            lambda: save_weights(weights, self.model(role), {"checksum": digest(weights)})
        )

    def load_model(self, role: str, model: nn.Module) -> None:
        """Refuses a file that is damaged. One from 0.1.0, or of the user's, has no checksum."""
        path = self.model(role)
        try:
            with safe_open(path, "pt") as file:
                checksum = (file.metadata() or {}).get("checksum")
            if checksum not in (None, digest(load_file(path))):
                raise ValueError("it is damaged, for its checksum is wrong")
        except (OSError, SafetensorError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from error
        load_weights(model, path)

    def read_metrics(self) -> dict[str, dict[str, float]]:
        """Those of an earlier part of this run. They are only a report, so damage loses no more."""
        try:
            saved = json.loads(self.read_text("metrics.json") or "{}")
        except ValueError:
            return {}
        return {
            role: {name: math.nan if x is None else x for name, x in scores.items()}
            for role, scores in saved.items()
        }

    def save_metrics(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        # JSON has no NaN.
        plain = {
            role: {name: x if math.isfinite(x) else None for name, x in scores.items()}
            for role, scores in metrics.items()
        }
        self.save_text("metrics.json", json.dumps(plain, indent=2))
