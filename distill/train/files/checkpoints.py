"""Checkpoints: one safetensors file each, with no pickled code, that loads on any number of ranks.

Format 3 has the trained module's state dict under its own keys, the optimiser's tensors under
`optimizer/`, and the moving average under `average/`. Its metadata has `step`, and `progress` as
JSON. Under FSDP, the metadata's `shards` names a folder beside it, with the sharded tensors, and
`shapes` lists them. Format 2 has no shards. Format 1 has only the state dict and `step`.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from distill.errors import InputError, NonFiniteLoss
from distill.models.weights import check_fit, save_weights
from distill.train.devices.ranks import Ranks, is_sharded, laid_out_like
from distill.train.files import shards

VERSION = 3
_SHARDS = ".shards"
_OPTIMIZER, _AVERAGE, _STUDENT = "optimizer/", "average/", "student."
_MOST_POINTS = 400


@dataclass
class Progress:
    """How far one training has come."""

    # Over all stages; the present stage's number; and the steps done in that.
    step: int = 0
    stage: int = 0
    done: int = 0
    # The monitored score, higher for better: at this stage's validations, and the best of all.
    gains: list[float] = field(default_factory=list)
    best: float | None = None
    since_best: int = 0
    # Name -> [step, value] points.
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    # What of the optimiser and the loss scaler is no tensor.
    plain: dict[str, Any] = field(default_factory=dict)
    # By module and attribute: the model's own numbers that have changed, such as a step counter.
    numbers: dict[str, dict[str, float]] = field(default_factory=dict)

    def begin(self, stage: int) -> None:
        self.stage, self.done, self.since_best, self.gains, self.plain = stage, 0, 0, [], {}

    def note(self, name: str, value: float) -> None:
        """Points are thinned out, evenly over the run, as it grows."""
        points = self.curves.setdefault(name, [])
        if len(points) < 2 or self.step - points[-1][0] >= points[1][0] - points[0][0]:
            points.append([self.step, value])
        if len(points) > _MOST_POINTS:
            del points[1::2]


@dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    progress: Progress
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    average: dict[str, Tensor] = field(default_factory=dict)

    def _check_finite(self, ranks: Ranks) -> None:
        def is_spoilt(tensor: Tensor) -> bool:
            # A buffer, such as an attention mask, may well hold infinities.
            own = getattr(tensor.detach(), "to_local", tensor.detach)()
            return bool((~own.isfinite() if tensor.requires_grad else own.isnan()).any())

        own = next((key for key, tensor in self.weights.items() if is_spoilt(tensor)), None)
        for key in filter(None, ranks.gathered(own)):
            raise NonFiniteLoss(
                f"'{key}' is not finite at step {self.progress.step}, so no checkpoint was "
                "written. Lower optimizer.lr, or use trainer.precision=fp32."
            )

    def save(self, path: Path, ranks: Ranks) -> None:
        """Every rank calls this. The file is replaced last, so it always names whole shards."""
        self._check_finite(ranks)
        parts = ("", self.weights), (_OPTIMIZER, self.optimizer), (_AVERAGE, self.average)
        tensors = {prefix + key: x for prefix, own in parts for key, x in own.items()}
        sharded = {key: tensors.pop(key) for key in list(tensors) if is_sharded(tensors[key])}
        metadata = {
            "distill_checkpoint": str(VERSION),
            "step": str(self.progress.step),
            "progress": json.dumps(asdict(self.progress)),
        }
        if sharded:
            metadata["shards"] = ranks.gathered(f"{path.stem}.{uuid4().hex[:8]}{_SHARDS}")[0]
            metadata["shapes"] = json.dumps({key: x.shape for key, x in sharded.items()})
            shards.write(sharded, path.with_name(metadata["shards"]))

        def write() -> None:
            save_weights(tensors, path, metadata)
            for folder in path.parent.glob(f"{path.stem}.*{_SHARDS}"):
                if folder.name != metadata.get("shards"):
                    shutil.rmtree(folder, ignore_errors=True)

        ranks.by_the_leader(write)

    @classmethod
    def load(cls, path: Path, trained: nn.Module | None = None) -> "Checkpoint":
        """If `trained` is sharded, each rank reads only its own part of any shards."""
        like = next(filter(is_sharded, trained.parameters()), None) if trained is not None else None
        try:
            with safe_open(path, "pt") as file:
                metadata, keys = file.metadata() or {}, file.keys()
                tensors = {key: file.get_tensor(key) for key in keys}
            version, step = int(metadata["distill_checkpoint"]), int(metadata["step"])
            if version > VERSION:
                raise ValueError(f"its format {version} is from a newer distill")
            if "shards" in metadata:
                folder = path.with_name(metadata["shards"])
                tensors |= shards.read(folder, json.loads(metadata["shapes"]), like)
            progress = (
                Progress(**json.loads(metadata["progress"]))
                if version > 1
                else Progress(step, done=step)
            )
        except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read {path} as a checkpoint: {error}") from error
        optimizer, average = (_under(tensors, prefix) for prefix in (_OPTIMIZER, _AVERAGE))
        weights = {
            key: x for key, x in tensors.items() if not key.startswith((_OPTIMIZER, _AVERAGE))
        }
        return cls(weights, progress, optimizer, average)

    def load_into(self, trained: nn.Module) -> None:
        own = trained.state_dict()
        check_fit(self.weights, own, "The checkpoint does not fit this run's student and losses")
        trained.load_state_dict(
            {key: laid_out_like(x, own[key]) for key, x in self.weights.items()}
        )

    def load_student(self, student: nn.Module) -> None:
        """Averaged, if the run kept an average."""
        weights, own = (
            _under(self.weights | self.average, _STUDENT),
            student.state_dict(keep_vars=True),
        )
        check_fit(weights, own, f"The checkpoint does not fit {type(student).__name__}")
        # The average has a tied weight under its first name only.
        first = {id(x): key for key, x in reversed(own.items())}
        student.load_state_dict({key: weights[first[id(x)]] for key, x in own.items()})


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
