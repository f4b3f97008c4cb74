"""The settings of a training. This module imports no PyTorch, so it loads at once."""

import math
from dataclasses import dataclass, field
from typing import Any

from distill.errors import ConfigError

AUTO, NONE = "auto", "none"
PRECISIONS = ("fp32", "bf16", "fp16")
_CHOICES = {
    "precision": (AUTO, *PRECISIONS),
    "memory_format": (AUTO, "contiguous", "channels_last"),
    "teacher_precision": (*PRECISIONS, "int8"),
    "strategy": ("ddp", "fsdp"),
    "schedule_every": ("step", "epoch"),
}
_POSITIVE = """epochs max_steps batch_size accumulate devices clip log_every validate_every patience
    checkpoint_every checkpoint_seconds views store_gigabytes store_top_k""".split()


def require_positive(owner: Any, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ConfigError(f"{prefix}{name} must be positive, not {value!r}.")


@dataclass
class TrainerSettings:
    """The keywords of `Trainer`, which are `trainer.<name>` from the shell."""

    epochs: int = 100
    # Ends each training or stage after this many steps, if its epochs have not.
    max_steps: int | None = None
    # The samples of one optimiser step, over all ranks and accumulated parts.
    batch_size: int = 64
    accumulate: int = 1
    # The processes that make batches, for each rank. By default, as many as pay.
    workers: int | None = None

    # `auto` takes CUDA where there is one.
    device: str = "auto"
    devices: int = 1
    strategy: str = "ddp"
    precision: str = AUTO
    memory_format: str = AUTO
    # By default, on a GPU for a long run.
    compile: bool | None = None
    # The speed-ups to take, as for `merge`.
    optimize: Any = True
    # The dtype of the teacher's weights, and its device if that is not the student's.
    teacher_precision: str = "fp32"
    teacher_device: str | None = None
    # Patterns of the student's modules whose activations are recomputed, not kept.
    recompute: list[str] = field(default_factory=list)

    # `auto` keeps the teacher's values in the run's folder if inputs repeat. Or `none`, or a file.
    store: str = AUTO
    store_gigabytes: float | None = None
    store_top_k: int | None = None
    store_int8: bool = False
    # Under random augmentation: how many views each sample has, so that inputs repeat.
    views: int | None = None
    # The share of a language model's steps that train on the student's own samples.
    on_policy: float = 0.0

    # Without a scheduler: the share of the steps in which the rate rises, before a cosine.
    warmup: float = 0.1
    schedule_every: str = "step"
    # Each has `match`, a pattern of parameters' names, and the optimiser's options for them.
    groups: list[dict[str, Any]] = field(default_factory=list)
    # The largest norm of all gradients together.
    clip: float | None = 1.0
    # The decay of a moving average of the weights, which is then what is scored and saved.
    ema: float | None = None

    # Epochs between validations. By default, a tenth of the training.
    validate_every: int | None = None
    # The score that picks the best checkpoint. A user's own is taken as higher for better,
    # unless it is written with a minus before it.
    monitor: str | None = None
    # Stop after this many validations without a better score, and keep the best weights.
    patience: int | None = None

    checkpoint_every: int | None = None
    checkpoint_seconds: float = 300.0
    log_every: int = 10
    progress: bool = True
    # When a loss is not finite, stop at once and name the first variable that was not.
    check_finite: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "trainer.", *_POSITIVE)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ConfigError(f"trainer.{name} is one of {', '.join(choices)}, not '{value}'.")
        for name in ("warmup", "ema"):
            if (value := getattr(self, name)) is not None and not 0 <= value < 1:
                raise ConfigError(f"trainer.{name} is a share from 0 up to 1, not {value}.")
        if not 0 <= self.on_policy <= 1:
            raise ConfigError(f"trainer.on_policy is a share from 0 to 1, not {self.on_policy}.")
        if str(self.store).lower() in ("true", "false", "on", "off", "yes", "no", ""):
            raise ConfigError(f"trainer.store is auto, none or a file, not '{self.store}'.")
        if self.teacher_precision == "int8" and self.strategy == "fsdp":
            raise ConfigError("trainer.teacher_precision=int8 needs trainer.strategy=ddp.")
        if (self.workers or 0) < 0:
            raise ConfigError(f"trainer.workers is 0 or more, not {self.workers}.")
        if not all(isinstance(group.get("match"), str) for group in self.groups):
            raise ConfigError("Each of trainer.groups needs match: a pattern of parameters' names.")


@dataclass
class Stage:
    """A part of the student's training, with an optimiser and a schedule of its own."""

    # By default, the trainer's.
    epochs: int | None = None
    lr: float | None = None
    # A pattern, or a list of them, for the names of the terms that count.
    losses: Any = "*"
    # Patterns of the student's modules or parameters: those that train, less the frozen ones.
    train: Any = "*"
    freeze: Any = ()

    def __post_init__(self) -> None:
        require_positive(self, "A stage's ", "epochs", "lr")
        for name in ("losses", "train", "freeze"):
            value = getattr(self, name)
            setattr(
                self, name, list(map(str, value if isinstance(value, list | tuple) else [value]))
            )


@dataclass
class Pruning:
    """In place of a student: cut it from the teacher. The first fields are those of `prune`."""

    ratio: Any = None
    flops: float | None = None
    parameters: float | None = None
    layers: Any = None
    importance: str = "taylor"
    multiple: int | None = None
    recalibrate: bool = True
    # How many training batches the scores and the statistics are measured on.
    batches: int = 8
    # Share the budget out by each group's sensitivity, and not evenly.
    sensitivity: bool = False
    # Start from new weights, to see what the teacher's are worth.
    scratch: bool = False
    # A saved plan, in place of all the amounts.
    plan: str | None = None
    # With a plan: a file of that student's weights, in place of the teacher's.
    weights: str | None = None

    def __post_init__(self) -> None:
        if type(self.batches) is not int or self.batches < 1:
            raise ConfigError(f"batches is a whole number from 1, not {self.batches!r}.")
        budget = self.flops is not None or self.parameters is not None
        if self.sensitivity and (self.ratio is not None or not budget):
            raise ConfigError(
                "sensitivity shares out a budget. Give flops or parameters, and no ratio."
            )
        if self.weights is not None and self.plan is None:
            raise ConfigError("A pruned student's weights need its plan. Give plan=FILE too.")
        if self.plan is not None and (budget or self.ratio is not None or self.layers is not None):
            raise ConfigError("A plan has its own amounts. Give it, or them, but not both.")
