"""Turn a checked config into the objects of a run."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from distill.callbacks import Callback
from distill.cli.instantiate import build, build_function, check_section, parameters_of
from distill.cli.models import models_and_data
from distill.cli.schema import AUTO, AutoConfig, Config, TermConfig, checked
from distill.train.attaching import Losses
from distill.train.settings import Stage
from distill.train.trainer import Trainer

# What schedulers call the length of the training.
_LENGTHS = ("total_steps", "T_max", "total_iters", "num_training_steps")


def _optimizer(section: dict[str, Any], parameters: Iterable[Any]) -> Optimizer:
    return build(section, "optimizer", Optimizer, list(parameters))


def _scheduler(section: dict[str, Any], optimizer: Optimizer, steps: int) -> Any:
    takes = parameters_of(section["_target_"]) or {}
    lengths = {name: steps for name in _LENGTHS if name in takes}
    return build(lengths | section, "scheduler", object, optimizer)


def _term(section: Any, where: str) -> dict[str, Any]:
    arguments = vars(checked(TermConfig, section, where))
    for key, kind in (("loss", object), ("weight", object), ("adapter", nn.Module)):
        if isinstance(arguments[key], dict):
            arguments[key] = build(arguments[key], f"{where}.{key}", kind)
    return arguments


def _entries(
    sections: dict[str, Any], where: str, make: Callable[[Any, str], Any]
) -> dict[str, Any]:
    """What `make` gives for each entry of a named section. Null drops an entry."""
    return {
        name: make(section, f"{where}.{name}")
        for name, section in sections.items()
        if section is not None
    }


def _losses(config: Config) -> Losses:
    terms, auto = dict(config.losses), config.losses.get(AUTO)
    if auto is None or (isinstance(auto, dict) and "loss" in auto):
        return Losses(_entries(terms, "losses", _term), auto=None)
    auto = vars(checked(AutoConfig, terms.pop(AUTO), f"losses.{AUTO}"))
    return Losses(_entries(terms, "losses", _term), auto=auto)


def build_trainer(config: Config) -> Trainer:
    """The run's trainer. What needs no data is built first, to show its mistakes at once."""
    for where, section in (("optimizer", config.optimizer), ("scheduler", config.scheduler)):
        if section:
            check_section(section, where)
    losses = _losses(config)
    stages = _entries(config.stages, "stages", partial(checked, Stage))
    metrics = _entries(config.metrics, "metrics", build_function)
    callbacks = _entries(config.callbacks, "callbacks", partial(build, kind=Callback))
    collate_fn = build_function(config.collate_fn, "collate_fn") if config.collate_fn else None
    models = models_and_data(config)
    # A logger may open a file or start a run at its service, and only the first rank logs.
    loggers = config.loggers if os.environ.get("RANK", "0") == "0" else {}
    return Trainer(
        **models,
        losses=losses if config.command in ("train", "inspect") else None,
        output_dir=config.output_dir,
        optimizer=partial(_optimizer, config.optimizer),
        scheduler=partial(_scheduler, config.scheduler) if config.scheduler else None,
        stages=stages,
        baseline=config.baseline,
        metrics=metrics,
        callbacks=callbacks,
        loggers=_entries(loggers, "loggers", partial(build, kind=object)),
        collate_fn=collate_fn,
        seed=config.seed,
        **vars(config.trainer),
    )
