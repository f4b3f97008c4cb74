"""The types of a run's config, and the checks that need no model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, cast

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distill.errors import ConfigError, nearest
from distill.train.settings import TrainerSettings

COMMANDS = ("train", "inspect", "prune", "evaluate", "export")
# These make a run's folder. The others read one.
RUNS = ("train", "prune")
AUTO = "auto"
PRUNED = "distill.Pruning"
# The open sections. Each of these is a `_target_` with its arguments,
BUILT_SECTIONS = ("optimizer", "scheduler", "data", "teacher", "student", "collate_fn")
# and each of these holds entries under names that the user chooses.
NAMED_SECTIONS = ("losses", "stages", "metrics", "callbacks", "loggers")
Schema = TypeVar("Schema")


@dataclass
class TermConfig:
    """One entry of `losses`: the arguments of `add_loss`."""

    loss: dict[str, Any] = MISSING
    # A name, a pattern or a list of names; for the teacher, also names with their weights.
    student: Any = "output"
    teacher: Any = None
    target: str | None = None
    mask: str | None = None
    # A number, or the `_target_` of a schedule.
    weight: Any = 1.0
    balance: bool = False
    # auto, linear, null, or the `_target_` of a module.
    adapter: Any = "auto"
    axes: Any = None
    vocabulary: int | None = None


@dataclass
class AutoConfig:
    """`losses.auto`: the arguments of `add_default_losses`."""

    target: str | None = "labels"
    mask: str | None = None
    task: str = "auto"
    # How many training batches to match layers on by similarity. With none, structure decides.
    batches: int = 0

    def __post_init__(self) -> None:
        if self.batches < 0:
            raise ConfigError(f"losses.auto.batches is 0 or more, not {self.batches}.")


@dataclass
class ExportConfig:
    """`export`: what `command=export` writes, and where."""

    format: str = "safetensors"
    # By default, `export` in the run's folder.
    folder: str | None = None


@dataclass
class Config:
    """Every setting of the `distill` command."""

    command: str = "train"
    seed: int = 0
    output_dir: str = MISSING
    # A run's folder: go on training it, or evaluate or export its student.
    resume: str | None = None
    # Which student that is: last, best or a checkpoint's file. By default, the final one.
    checkpoint: str | None = None
    export: ExportConfig = field(default_factory=ExportConfig)
    # Where a run was started, which is where its relative paths lead, and with what.
    working_dir: str | None = None
    overrides: list[str] = field(default_factory=list)
    # A checksum of each environment variable that the run must find unchanged when it is resumed.
    environment: dict[str, str] = field(default_factory=dict)
    # Whether the run began with a run.json, as every run after release 0.1.0 has.
    has_record: bool = False
    # Also train the student alone, from the same weights and on the same batches.
    baseline: bool = True
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    optimizer: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    teacher: dict[str, Any] = field(default_factory=dict)
    student: dict[str, Any] = field(default_factory=dict)
    collate_fn: dict[str, Any] = field(default_factory=dict)
    losses: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    loggers: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.command not in COMMANDS:
            raise ConfigError(f"command is one of {', '.join(COMMANDS)}, not '{self.command}'.")
        if self.command == "prune" and self.student.get("_target_") != PRUNED:
            raise ConfigError("command=prune needs student=pruned, which holds its settings.")
        has_student = self.resume is not None or self.student.get("weights") is not None
        if self.command in ("evaluate", "export") and not has_student:
            raise ConfigError(f"command={self.command} needs resume=RUN_DIR, or student.weights.")
        if self.checkpoint is not None and (self.command in RUNS or self.resume is None):
            raise ConfigError("checkpoint= picks what to evaluate or export, with resume=RUN_DIR.")
        if not 0 <= self.seed < 2**32:
            raise ConfigError(f"seed is from 0 to {2**32 - 1}, not {self.seed}.")


def register() -> None:
    """Give Hydra the schema. Its open sections take new keys without a `+`."""
    node = OmegaConf.structured(Config)
    for section in (*BUILT_SECTIONS, *NAMED_SECTIONS):
        OmegaConf.set_struct(node[section], False)
    ConfigStore.instance().store(name="schema", node=node)


def unknown_setting(key: str, known: Iterable[str]) -> ConfigError:
    """The error for a dotted key whose last part is none of `known`."""
    names = ", ".join(nearest(key.rpartition(".")[2], dict.fromkeys(known)))
    hint = f" Nearest: {names}." if names else ""
    return ConfigError(f"There is no setting '{key}'.{hint}")


def require_known(keys: Iterable[object], prefix: str, known: Sequence[str]) -> None:
    """Refuse any of a section's keys that is not `known`. `prefix` makes them dotted keys."""
    if unknown := set(map(str, keys)).difference(known):
        raise unknown_setting(prefix + min(unknown), known)


def field_names(schema: type) -> list[str]:
    return [item.name for item in fields(schema)]


def checked(schema: type[Schema], values: Any, where: str) -> Schema:
    """The section `where`, with these `values`, as an instance of `schema`."""
    if not isinstance(values, dict):
        raise ConfigError(f"{where} must be a mapping, not {values!r}.")
    require_known(values, f"{where}.", field_names(schema))
    try:
        return cast(Schema, OmegaConf.to_object(OmegaConf.merge(schema, values)))
    except OmegaConfBaseException as error:
        raise ConfigError(f"In {where}: {str(error).splitlines()[0]}") from error
