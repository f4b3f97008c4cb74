"""Turn a checked config into the objects of a run."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from torch import nn
from torch.optim import Optimizer

from distill.adapters import shared_vocabulary
from distill.cli.schema import AUTO, PRUNED, AutoConfig, Config, TermConfig, checked
from distill.data import Augment, Reword, Splits, Tokens
from distill.data.batches import first_sample
from distill.data.preprocess import Preprocess
from distill.data.samples import INPUT
from distill.data.seeds import seed_everything
from distill.errors import ConfigError, DistillError, InputError, VocabularyMismatch
from distill.models import load_weights, named
from distill.train.attaching import Losses
from distill.train.settings import Pruning, Stage
from distill.train.trainer import Trainer

Built = TypeVar("Built")
# The keys of a model's section that are not arguments of its `_target_`.
_ABOUT_A_MODEL = ("weights", "weights_prefix", "preprocess", "pretrain", "allow_untrained")
# What schedulers call the length of the training.
_LENGTHS = ("total_steps", "T_max", "total_iters", "num_training_steps")


def _build(section: dict[str, Any], where: str, kind: type[Built], *args: Any) -> Built:
    if "_target_" not in section:
        raise ConfigError(f"{where} needs a _target_: the class or function that builds it.")
    try:
        # By `partial`, or Hydra would turn the parameter groups into configs.
        maker = instantiate(section, _convert_="all", _partial_=True)
        built = maker if section.get("_partial_") else maker(*args)
    except DistillError as error:
        raise type(error)(f"In {where}: {error}") from None
    except (
        InstantiationException,
        TypeError,
        ValueError,
        RuntimeError,
        OSError,
        KeyError,
    ) as error:
        cause = str(
            error.__cause__ or error if isinstance(error, InstantiationException) else error
        )
        raise ConfigError(
            f"Cannot build {where} from {section['_target_']}: {cause.splitlines()[0]}"
        ) from error
    if not isinstance(built, kind):
        raise ConfigError(f"{where} must build a {kind.__name__}, not a {type(built).__name__}.")
    return built


def _model(section: dict[str, Any], where: str) -> nn.Module:
    model = _build(
        {key: x for key, x in section.items() if key not in _ABOUT_A_MODEL}, where, nn.Module
    )
    if section.get("weights") is not None:
        load_weights(model, str(section["weights"]), section.get("weights_prefix") or "")
    return model


def _student(section: dict[str, Any]) -> nn.Module | Pruning:
    if section.get("_target_") != PRUNED:
        return _model(section, "student")
    return checked(Pruning, {key: section[key] for key in section.keys() - {"_target_"}}, "student")


def _pretraining(section: dict[str, Any]) -> Stage | None:
    if section.get("weights") is not None or section.get("allow_untrained"):
        return None
    if section.get("pretrain") is not None:
        return checked(Stage, section["pretrain"], "teacher.pretrain")
    if not section.get("pretrained"):
        raise ConfigError(
            "The teacher has nothing to teach. Give teacher.weights=FILE, or "
            "teacher.pretrain={epochs: N} to train it first. If its _target_ loads weights "
            "itself, say +teacher.allow_untrained=true."
        )
    return None


def _preprocess(
    section: dict[str, Any], where: str, model: nn.Module, raw: Any
) -> Preprocess | None:
    """By default, what the model's library says, if the data is text or images as bytes."""
    given = section.get("preprocess", AUTO)
    if given is None:
        return None if isinstance(raw, str | tuple) else nn.Identity()
    if given != AUTO and not isinstance(given, dict):
        raise ConfigError(f"{where}.preprocess is auto, null or a mapping, not {given!r}.")
    given = {} if given == AUTO else given
    if "_target_" in given:
        return _callable(given, f"{where}.preprocess")
    is_text = isinstance(raw, str | tuple)
    is_raw = is_text or (getattr(raw, "ndim", 0) == 3 and str(raw.dtype) == "torch.uint8")
    known = (named.expected_input(model) if is_raw else None) or {}
    arguments = (known if ("tokenizer" in known) == is_text else {}) | given
    if not arguments:
        return None
    target = "distill.data.Tokens" if is_text else "distill.data.Images"
    return _callable({"_target_": target, **arguments}, f"{where}.preprocess")


def _check_tokenizers(used: Any, models: dict[str, Any]) -> None:
    """Both models get the same ids, so only their names can tell that one was not meant to."""
    for role, model in models.items():
        name = isinstance(model, nn.Module) and (named.expected_input(model) or {}).get("tokenizer")
        if name and name != used.name_or_path:
            try:
                shared_vocabulary(Tokens(name).tokenizer, used)
            except VocabularyMismatch:
                raise VocabularyMismatch(
                    f"The {role}'s tokeniser, '{name}', is not the data's, '{used.name_or_path}': "
                    "an id means other tokens in them. Use two models with one tokeniser."
                ) from None
            except InputError:
                continue  # its folder has no tokeniser


def _data(section: dict[str, Any]) -> Splits:
    own = {key: x for key, x in section.items() if key not in ("augment", "void")}
    built = _build(own, "data", object)
    data = built if isinstance(built, Splits) else Splits(built)
    data = replace(data, void=section.get("void", data.void))
    if section.get("augment") is None:
        return data
    if isinstance(first_sample(data.train).get(INPUT), str | tuple):
        arguments = {"_target_": "distill.data.Reword"}
        return _build(arguments | section["augment"], "data.augment", Reword)(data)
    arguments = {"_target_": "distill.data.Augment", **vars(data.augment or Augment())}
    return replace(data, augment=_build(arguments | section["augment"], "data.augment", Augment))


def _optimizer(section: dict[str, Any], parameters: Iterable[Any]) -> Optimizer:
    return _build(section, "optimizer", Optimizer, list(parameters))


def _scheduler(section: dict[str, Any], optimizer: Optimizer, steps: int) -> Any:
    try:
        takes = signature(get_object(section.get("_target_", ""))).parameters
    except (ImportError, ValueError) as error:
        raise ConfigError(f"scheduler needs the _target_ of a scheduler: {error}") from error
    lengths = {name: steps for name in _LENGTHS if name in takes}
    return _build(lengths | section, "scheduler", object, optimizer)


def _term(section: Any, where: str) -> dict[str, Any]:
    arguments = vars(checked(TermConfig, section, where))
    for key, kind in (("loss", object), ("weight", object), ("adapter", nn.Module)):
        if isinstance(arguments[key], dict):
            arguments[key] = _callable(arguments[key], f"{where}.{key}", kind)
    return arguments


def _callable(section: dict[str, Any], where: str, kind: type[Any] = object) -> Callable[..., Any]:
    """With `_partial_: true`, the `_target_` is itself the function."""
    built: Callable[..., Any] = _build(section, where, kind)
    return built


def _losses(config: Config) -> Losses:
    sections = {name: section for name, section in config.losses.items() if section is not None}
    auto = None
    if AUTO in sections and not (isinstance(sections[AUTO], dict) and "loss" in sections[AUTO]):
        auto = vars(checked(AutoConfig, sections.pop(AUTO), f"losses.{AUTO}"))
    return Losses({name: _term(x, f"losses.{name}") for name, x in sections.items()}, auto)


def build_trainer(config: Config) -> Trainer:
    pretrain, losses = _pretraining(config.teacher), _losses(config)
    stages = {
        name: checked(Stage, x, f"stages.{name}")
        for name, x in config.stages.items()
        if x is not None
    }
    seed_everything(config.seed)
    data = _data(config.data)
    # The student first, so that its starting weights do not depend on the teacher or the losses.
    student, teacher = _student(config.student), _model(config.teacher, "teacher")
    settled = pretrain or config.teacher.get("weights") or config.teacher.get("allow_untrained")
    if not settled and (missing := named.untrained_keys(teacher)):
        raise ConfigError(
            f"The teacher's pretrained weights do not cover {', '.join(missing[:3])}. Name a "
            "fine-tuned model, or give teacher.pretrain={epochs: N} to train it first."
        )
    if data.tokenizer is not None:
        _check_tokenizers(data.tokenizer, {"teacher": teacher, "student": student})
    raw = first_sample(data.train).get(INPUT)
    return Trainer(
        teacher,
        student,
        data,
        losses if config.command in ("train", "inspect") else None,
        output_dir=config.output_dir,
        optimizer=partial(_optimizer, config.optimizer),
        scheduler=partial(_scheduler, config.scheduler) if config.scheduler else None,
        stages=stages,
        pretrain=pretrain,
        baseline=config.baseline,
        metrics={name: _callable(x, f"metrics.{name}") for name, x in config.metrics.items()},
        student_preprocess=(
            None
            if isinstance(student, Pruning)
            else _preprocess(config.student, "student", student, raw)
        ),
        teacher_preprocess=_preprocess(config.teacher, "teacher", teacher, raw),
        seed=config.seed,
        **vars(config.trainer),
    )
