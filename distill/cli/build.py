"""Turn a checked config into the objects of a run."""

import random
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import nn
from torch.optim import Optimizer

from distill.cli.schema import AUTO, AutoConfig, Config, PretrainConfig, TermConfig, checked
from distill.data import Splits
from distill.errors import ConfigError
from distill.models import load_weights
from distill.train.hardware import Hardware
from distill.train.job import Job, Losses, Pretraining
from distill.train.loop import Loop

Built = TypeVar("Built")


def _build(section: dict[str, Any], where: str, kind: type[Built], *args: Any) -> Built:
    if "_target_" not in section:
        raise ConfigError(f"{where} needs a _target_: the class or function that builds it.")
    try:
        built = instantiate(section, *args, _convert_="all")
    except InstantiationException as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise ConfigError(f"Cannot build {where} from {section['_target_']}: {cause}") from error
    if not isinstance(built, kind):
        raise ConfigError(f"{where} must build a {kind.__name__}, not a {type(built).__name__}.")
    return built


def _model(section: dict[str, Any], where: str) -> nn.Module:
    arguments = dict(section)
    weights = arguments.pop("weights", None)
    model = _build(arguments, where, nn.Module)
    if weights is not None:
        load_weights(model, str(weights))
    return model


def _optimizer(section: dict[str, Any], parameters: Iterable[nn.Parameter]) -> Optimizer:
    return _build(section, "optimizer", Optimizer, list(parameters))


def _pretraining(config: Config) -> Pretraining | None:
    if config.teacher.get("weights") is not None:
        return None
    if config.teacher.get("pretrain") is None:
        raise ConfigError(
            "The teacher has nothing to teach. Give teacher.weights=FILE.safetensors, or "
            "teacher.pretrain={epochs: N} to train it first."
        )
    plan = checked(PretrainConfig, config.teacher["pretrain"], "teacher.pretrain")
    optimizer = config.optimizer | ({} if plan.lr is None else {"lr": plan.lr})
    return Pretraining(plan.epochs or config.trainer.epochs, partial(_optimizer, optimizer))


def _term(section: Any, where: str) -> dict[str, Any]:
    arguments = vars(checked(TermConfig, section, where))
    for key, kind in (("loss", object), ("weight", object), ("adapter", nn.Module)):
        if isinstance(arguments[key], dict):
            arguments[key] = _build(arguments[key], f"{where}.{key}", kind)
    return arguments


def _losses(config: Config) -> Losses:
    sections = {name: section for name, section in config.losses.items() if section is not None}
    if not sections:
        raise ConfigError("losses needs at least one term.")
    auto = None
    if AUTO in sections and not (isinstance(sections[AUTO], dict) and "loss" in sections[AUTO]):
        auto = vars(checked(AutoConfig, sections.pop(AUTO), f"losses.{AUTO}"))
    return Losses({name: _term(x, f"losses.{name}") for name, x in sections.items()}, auto)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build_job(config: Config) -> Job:
    hardware, pretraining = Hardware.choose(config.trainer), _pretraining(config)
    _seed(config.seed)
    loop = Loop(_build(config.data, "data", Splits), config.trainer, hardware, config.seed)
    # The student first, so that its starting weights do not depend on the teacher or the losses.
    student = _model(config.student, "student")
    teacher = _model({k: v for k, v in config.teacher.items() if k != "pretrain"}, "teacher")
    make_optimizer = partial(_optimizer, config.optimizer)
    return Job(
        loop, teacher, student, _losses(config), make_optimizer, pretraining, config.baseline
    )
