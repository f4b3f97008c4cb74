"""The models of a run, with their data and preprocessing, from its config."""

from dataclasses import replace
from typing import Any

from torch import nn

from distill.adapters import shared_vocabulary
from distill.batch import INPUT
from distill.cli.instantiate import build, build_callable
from distill.cli.schema import AUTO, PRUNED, Config, checked
from distill.data import Augment, Reword, Splits, Tokens
from distill.data.batches import first_sample
from distill.data.preprocess import Preprocess
from distill.data.seeds import seed_everything
from distill.errors import ConfigError, InputError, VocabularyMismatch
from distill.models import load_weights, named
from distill.train.settings import Pruning, Stage

# The keys of a model's section that are not arguments of its `_target_`.
_ABOUT_A_MODEL = ("weights", "weights_prefix", "preprocess", "pretrain", "allow_untrained")


def _model(section: dict[str, Any], where: str) -> nn.Module:
    model = build(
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
        return build_callable(given, f"{where}.preprocess")
    is_text = isinstance(raw, str | tuple)
    is_raw = is_text or (getattr(raw, "ndim", 0) == 3 and str(raw.dtype) == "torch.uint8")
    known = (named.expected_input(model) if is_raw else None) or {}
    arguments = (known if ("tokenizer" in known) == is_text else {}) | given
    if not arguments:
        return None
    target = "distill.data.Tokens" if is_text else "distill.data.Images"
    return build_callable({"_target_": target, **arguments}, f"{where}.preprocess")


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
    built = build(own, "data", object)
    data = built if isinstance(built, Splits) else Splits(built)
    data = replace(data, void=section.get("void", data.void))
    if section.get("augment") is None:
        return data
    if isinstance(first_sample(data.train).get(INPUT), str | tuple):
        arguments = {"_target_": "distill.data.Reword"}
        return build(arguments | section["augment"], "data.augment", Reword)(data)
    arguments = {"_target_": "distill.data.Augment", **vars(data.augment or Augment())}
    return replace(data, augment=build(arguments | section["augment"], "data.augment", Augment))


def models_and_data(config: Config) -> dict[str, Any]:
    """The arguments of `Trainer` that the sections `teacher`, `student` and `data` give."""
    pretrain = _pretraining(config.teacher)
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
    return {
        "teacher": teacher,
        "student": student,
        "data": data,
        "pretrain": pretrain,
        "student_preprocess": None
        if isinstance(student, Pruning)
        else _preprocess(config.student, "student", student, raw),
        "teacher_preprocess": _preprocess(config.teacher, "teacher", teacher, raw),
    }
