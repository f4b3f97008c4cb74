"""Turn a checked config into the objects of a run."""

from collections.abc import Iterable
from functools import partial
from inspect import signature
from typing import Any

from hydra.utils import get_object
from torch import nn
from torch.optim import Optimizer

from distill.cli.instantiate import build, build_callable
from distill.cli.models import models_and_data
from distill.cli.schema import AUTO, AutoConfig, Config, TermConfig, checked
from distill.errors import ConfigError
from distill.train.attaching import Losses
from distill.train.settings import Stage
from distill.train.trainer import Trainer

# What schedulers call the length of the training.
_LENGTHS = ("total_steps", "T_max", "total_iters", "num_training_steps")


def _optimizer(section: dict[str, Any], parameters: Iterable[Any]) -> Optimizer:
    return build(section, "optimizer", Optimizer, list(parameters))


def _scheduler(section: dict[str, Any], optimizer: Optimizer, steps: int) -> Any:
    try:
        takes = signature(get_object(section.get("_target_", ""))).parameters
    except (ImportError, ValueError) as error:
        raise ConfigError(f"scheduler needs the _target_ of a scheduler: {error}") from error
    lengths = {name: steps for name in _LENGTHS if name in takes}
    return build(lengths | section, "scheduler", object, optimizer)


def _term(section: Any, where: str) -> dict[str, Any]:
    arguments = vars(checked(TermConfig, section, where))
    for key, kind in (("loss", object), ("weight", object), ("adapter", nn.Module)):
        if isinstance(arguments[key], dict):
            arguments[key] = build_callable(arguments[key], f"{where}.{key}", kind)
    return arguments


def _losses(config: Config) -> Losses:
    sections = {name: section for name, section in config.losses.items() if section is not None}
    auto = None
    if AUTO in sections and not (isinstance(sections[AUTO], dict) and "loss" in sections[AUTO]):
        auto = vars(checked(AutoConfig, sections.pop(AUTO), f"losses.{AUTO}"))
    return Losses({name: _term(x, f"losses.{name}") for name, x in sections.items()}, auto)


def build_trainer(config: Config) -> Trainer:
    losses = _losses(config)
    stages = {
        name: checked(Stage, x, f"stages.{name}")
        for name, x in config.stages.items()
        if x is not None
    }
    return Trainer(
        **models_and_data(config),
        losses=losses if config.command in ("train", "inspect") else None,
        output_dir=config.output_dir,
        optimizer=partial(_optimizer, config.optimizer),
        scheduler=partial(_scheduler, config.scheduler) if config.scheduler else None,
        stages=stages,
        baseline=config.baseline,
        metrics={
            name: build_callable(section, f"metrics.{name}")
            for name, section in config.metrics.items()
            if section is not None
        },
        seed=config.seed,
        **vars(config.trainer),
    )
