"""Checkpoints: one safetensors file each, with no pickled code, that loads on any number of ranks.

Format 4 has the trained module's state dict under its own keys, the optimiser's tensors under
`optimizer/`, and each callback's under `callbacks/<class>/`. Its metadata has `step`, `progress`
and the rest of the `callbacks`' state as JSON, and a `checksum` of all else. Under FSDP, `shards`
names a folder beside it with the sharded tensors, `shapes` lists them, and `shards_checksum` is of
its files. `frozen` is the checksum of frozen parameters that were left out.

Format 3 has no checksums, and of callbacks only the moving average, under `average/`.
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

from distill.data.fingerprints import digest
from distill.errors import InputError, NonFiniteLoss
from distill.files import follow_umask
from distill.models.weights import check_fit, save_weights
from distill.sharding import is_sharded, laid_out_like
from distill.train.devices.ranks import Ranks
from distill.train.files import shards
from distill.train.files.frozen import frozen_checksum

VERSION, _OLDEST = 4, 3
_SHARDS = ".shards"
_OPTIMIZER, _CALLBACKS, _STUDENT = "optimizer/", "callbacks/", "student."
# The callback whose state is the moving average, and where format 3 has that.
_EMA, _AVERAGE = "EMA", "average/"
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

    def note(self, values: Mapping[str, float]) -> None:
        """Add a point to each of these curves. They are thinned out, evenly, as the run grows."""
        for name, value in values.items():
            points = self.curves.setdefault(name, [])
            if len(points) < 2 or self.step - points[-1][0] >= points[1][0] - points[0][0]:
                points.append([self.step, value])
            if len(points) > _MOST_POINTS:
                del points[1::2]


@dataclass
class Checkpoint:
    """All that a training needs to go on."""

    weights: dict[str, Tensor]
    progress: Progress
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    # Each callback's state, by the name of its class.
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    # If the frozen parameters are not among the weights, their checksum.
    frozen: str | None = None

    def _check_finite(self, ranks: Ranks) -> None:
        def is_bad(tensor: Tensor) -> bool:
            # A buffer, such as an attention mask, may well hold infinities.
            local = getattr(tensor.detach(), "to_local", tensor.detach)()
            return bool((~local.isfinite() if tensor.requires_grad else local.isnan()).any())

        first = next((key for key, tensor in self.weights.items() if is_bad(tensor)), None)
        if key := next(filter(None, ranks.gathered(first)), None):
            raise NonFiniteLoss(
                f"'{key}' is not finite at step {self.progress.step}, so no checkpoint was "
                "written. Lower optimizer.lr, or use trainer.precision=fp32."
            )

    def save(self, path: Path, ranks: Ranks) -> None:
        """Every rank calls this. The file is replaced last, so it always names whole shards."""
        self._check_finite(ranks)
        tensors = self.weights | {_OPTIMIZER + key: x for key, x in self.optimizer.items()}
        plain: dict[str, dict[str, Any]] = {}
        for callback, state in self.callbacks.items():
            for key, value in state.items():
                if isinstance(value, Tensor):
                    tensors[f"{_CALLBACKS}{callback}/{key}"] = value
                else:
                    plain.setdefault(callback, {})[key] = value
        sharded = {key: tensors.pop(key) for key in list(tensors) if is_sharded(tensors[key])}
        try:
            callbacks = json.dumps(plain)
        except TypeError as error:
            raise InputError(f"A callback's state_dict holds tensors or JSON: {error}.") from error
        metadata = {
            "distill_checkpoint": str(VERSION),
            "step": str(self.progress.step),
            "progress": json.dumps(asdict(self.progress)),
            "callbacks": callbacks,
        }
        if self.frozen is not None:
            metadata["frozen"] = self.frozen
        if sharded:
            metadata["shards"] = ranks.gathered(f"{path.stem}.{uuid4().hex[:8]}{_SHARDS}")[0]
            metadata["shapes"] = json.dumps({key: x.shape for key, x in sharded.items()})
            shards.write(sharded, path.with_name(metadata["shards"]))

        def write() -> None:
            if sharded:
                follow_umask(path.with_name(metadata["shards"]))
                metadata["shards_checksum"] = shards.checksum(path.with_name(metadata["shards"]))
            on_host = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
            save_weights(on_host, path, metadata | {"checksum": _checksum(on_host, metadata)})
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
            _verify(tensors, metadata)
            if "shards" in metadata:
                folder = path.with_name(metadata["shards"])
                tensors |= shards.read(folder, json.loads(metadata["shapes"]), like)
                if metadata.get("shards_checksum") not in (None, shards.checksum(folder)):
                    raise ValueError(f"{folder} is damaged, for its checksum is wrong")
            progress = Progress(**json.loads(metadata["progress"]))
            callbacks = json.loads(metadata.get("callbacks", "{}"))
        except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read {path} as a checkpoint: {error}.") from error
        if average := _under(tensors, _AVERAGE):
            callbacks[_EMA] = average
        for key, tensor in _under(tensors, _CALLBACKS).items():
            callback, _, name = key.partition("/")
            callbacks.setdefault(callback, {})[name] = tensor
        others = _OPTIMIZER, _CALLBACKS, _AVERAGE
        weights = {key: x for key, x in tensors.items() if not key.startswith(others)}
        return cls(
            weights, progress, _under(tensors, _OPTIMIZER), callbacks, metadata.get("frozen")
        )

    def _with_frozen(self, current: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its weights, and of the `current` ones those that it left out, if they are the same."""
        if self.frozen is None:
            return self.weights
        left_out = {key: tensor for key, tensor in current.items() if key not in self.weights}
        if frozen_checksum(left_out) != self.frozen:
            raise InputError(
                "The checkpoint holds only the weights that trained, and the model's frozen ones "
                "are not those that it had then. Build it from the same pretrained weights."
            )
        return self.weights | left_out

    def load_into(self, trained: nn.Module) -> None:
        current = trained.state_dict()
        weights = self._with_frozen(current)
        check_fit(weights, current, "The checkpoint does not fit this run's student and losses")
        trained.load_state_dict({key: laid_out_like(x, current[key]) for key, x in weights.items()})

    def load_student(self, student: nn.Module) -> None:
        """Averaged, if the run kept an average."""
        current = student.state_dict(keep_vars=True)
        saved = self._with_frozen(student.state_dict(prefix=_STUDENT))
        weights = _under(saved | self.callbacks.get(_EMA, {}), _STUDENT)
        check_fit(weights, current, f"The checkpoint does not fit {type(student).__name__}")
        # The average has a tied weight under its first name only.
        first = {id(x): key for key, x in reversed(current.items())}
        student.load_state_dict({key: weights[first[id(x)]] for key, x in current.items()})


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Of the tensors and the metadata, less `format`, which is what safetensors itself adds."""
    covered = {key: text for key, text in metadata.items() if key not in ("checksum", "format")}
    return digest(tensors, covered)


def _verify(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    version = int(metadata["distill_checkpoint"])
    if version > VERSION:
        raise ValueError(f"its format {version} is from a newer distill")
    if version < _OLDEST:
        raise ValueError(f"no release wrote its format {version}")
    if version == _OLDEST and "checksum" not in metadata:
        return
    if metadata["checksum"] != _checksum(tensors, metadata):
        raise ValueError("it is damaged, for its checksum is wrong. Put back a whole copy")


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
