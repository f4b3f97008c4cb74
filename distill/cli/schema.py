"""The types of a run's config, and the checks that need no model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib.resources import files
from typing import Any, TypeVar, cast

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distill.errors import ConfigError, nearest
from distill.train.settings import TrainerSettings

COMMANDS = ("train", "inspect", "prune", "evaluate", "export")
# These make a run's folder. The others read one.
RUNS = ("train", "prune")
AUTO = "auto"
PRUNED = "distill.Pruning"
_USUAL_RATE = 1e-3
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
    format: str = "safetensors"
    # By default, `export` in the run's folder.
    folder: str | None = None


@dataclass
class Config:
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
    # Also train the student alone, from the same weights and on the same batches.
    baseline: bool = True
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    # Each of these five is a `_target_` with its arguments.
    optimizer: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    teacher: dict[str, Any] = field(default_factory=dict)
    student: dict[str, Any] = field(default_factory=dict)
    # Each of these is keyed by name.
    losses: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.command not in COMMANDS:
            raise ConfigError(f"command is one of {', '.join(COMMANDS)}, not '{self.command}'.")
        has_student = self.resume is not None or self.student.get("weights") is not None
        if self.command in ("evaluate", "export") and not has_student:
            raise ConfigError(f"command={self.command} needs resume=RUN_DIR, or student.weights.")
        if self.checkpoint is not None and (self.command in RUNS or self.resume is None):
            raise ConfigError("checkpoint= picks what to evaluate or export, with resume=RUN_DIR.")
        if not 0 <= self.seed < 2**32:
            raise ConfigError(f"seed is from 0 to {2**32 - 1}, not {self.seed}.")


def register() -> None:
    ConfigStore.instance().store(name="schema", node=Config)


def check_keys(config: DictConfig) -> None:
    """Refuse a key that `+` slipped past the schema. Nothing would read it."""
    for prefix, section, schema in (
        ("", config, Config),
        ("trainer.", config.trainer, TrainerSettings),
        ("export.", config.export, ExportConfig),
    ):
        known = [item.name for item in fields(schema)]
        for key in set(map(str, section)).difference(known):
            near = ", ".join(nearest(key, known))
            raise ConfigError(f"There is no setting '{prefix}{key}'. Nearest: {near}.")


def drop_digits_tuning(
    config: DictConfig, choices: Mapping[str, Any], given: Sequence[str]
) -> None:
    """With other models from the shell, the digits experiment's losses and rate do not apply."""
    keys = {override.lstrip("+~").partition("=")[0] for override in given}
    if (
        choices.get("experiment") != "digits"
        or choices["teacher"] == choices["student"] == "digits"
    ):
        return
    if "losses" not in keys:
        own = {key.split(".")[1] for key in keys if key.startswith("losses.")}
        config.losses = {name: x for name, x in config.losses.items() if name in own} or {AUTO: {}}
    if choices["optimizer"] == "adamw" and "optimizer.lr" not in keys:
        config.optimizer.lr = _USUAL_RATE


def with_defaults(config: DictConfig) -> DictConfig:
    """Lay each section that builds nothing of its own over the default experiment's.

    Hydra's own merging would hand the default model's arguments to a user's class, and keep
    the default losses beside a user's own.
    """
    config = cast(DictConfig, OmegaConf.merge(Config, config))
    if config.command == "prune" and config.student.get("_target_") != PRUNED:
        raise ConfigError("command=prune needs student=pruned, which holds its settings.")
    if not config.losses and any("_target_" in config[x] for x in ("teacher", "student")):
        config.losses = {AUTO: {}}  # the default losses name the default models' layers
    for section in ("data", "teacher", "student", "losses"):
        given = config[section]
        terms = (term for term in given.values() if isinstance(term, DictConfig))
        stands_alone = "_target_" in given
        if section == "losses":
            stands_alone = AUTO in given or any("loss" in term for term in terms)
        if not stands_alone:
            text = files("distill.conf").joinpath(section, "digits.yaml").read_text("utf-8")
            config[section] = OmegaConf.merge(OmegaConf.create(text), given)
    return config


def checked(schema: type[Schema], values: Any, where: str) -> Schema:
    """`values` as an instance of `schema`."""
    if not isinstance(values, dict):
        raise ConfigError(f"{where} must be a mapping, not {values!r}.")
    try:
        return cast(Schema, OmegaConf.to_object(OmegaConf.merge(schema, values)))
    except OmegaConfBaseException as error:
        raise ConfigError(f"In {where}: {str(error).splitlines()[0]}") from error
