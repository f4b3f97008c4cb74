"""Building a run's data, models and preprocessing from its config."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from distill.adapters import shared_vocabulary
from distill.batch import INPUT, Batch
from distill.cli import old_runs, sizing
from distill.cli.instantiate import COMMAND_KEYS, build, parameters_of
from distill.cli.preprocessing import build_preprocessing, is_text, resolve_preprocessing
from distill.cli.schema import AUTO, PRUNED, Config, checked
from distill.data import Augment, Images, Reword, Splits, Tokens
from distill.data.batches import first_sample
from distill.data.model_inputs import tokenizer_name
from distill.data.pictures import USUAL_SIZE, picture_dataset, read_for, shared_crop
from distill.data.preprocess import Preprocess
from distill.data.seeds import seed_everything
from distill.errors import ConfigError, InputError, VocabularyMismatch
from distill.models import load_weights, named
from distill.tasks import BaseTask, first_known
from distill.train.settings import Pruning, Stage

# At a higher rate, Adam makes a pretrained transformer forget what it knew.
_FINE_TUNING_RATE = 1e-4

Models = dict[str, nn.Module]


def _build_model(section: dict[str, Any], role: str) -> nn.Module:
    arguments = {key: x for key, x in section.items() if key not in COMMAND_KEYS["teacher"]}
    if arguments.get("_target_") == sizing.BILSTM:  # until they are resolved, its defaults do
        arguments = {key: x for key, x in arguments.items() if x != AUTO}
    return build(arguments, role, nn.Module)


def _build_models(config: Config, reused: Models) -> Models:
    """The teacher and any student by role, without their `weights`."""
    # The student first, so that its starting weights do not depend on the teacher or the losses.
    roles = ["teacher"] if config.student.get("_target_") == PRUNED else ["student", "teacher"]
    models = {
        role: reused[role] if role in reused else _build_model(getattr(config, role), role)
        for role in roles
    }
    return dict(reversed(models.items()))


def _load_weights(config: Config, models: Models) -> None:
    for role, model in models.items():
        section = getattr(config, role)
        if section.get("weights") is not None:
            load_weights(model, str(section["weights"]), section.get("weights_prefix") or "")


def _fitted_models(
    config: Config,
    models: Models,
    data: Splits,
    sample: Batch,
    preprocess: dict[str, Preprocess | None],
    rebuild: Callable[[Models], Models],
) -> Models:
    """The models, rebuilt where the data needs other sizes, which are written into the config."""
    changes = sizing.head_arguments(config, models, data, sample, preprocess)
    tokenizer = getattr(preprocess["student"], "tokenizer", data.tokenizer)
    if config.student.get("vocabulary") == AUTO and tokenizer is not None:
        changes["student"]["vocabulary"] = len(tokenizer)
    resized = {}
    for role, model in models.items():
        section, images = getattr(config, role), preprocess[role]
        if built_for := sizing.misfit_size(section, model, images, sample):
            if not (arguments := sizing.size_arguments(section, cast(Images, images))):
                raise sizing.size_error({role: built_for})
            changes[role] |= arguments
            resized[role] = built_for
        section.update(changes[role])
    try:
        if any(changes.values()):
            teacher = models["teacher"]
            is_loaded = config.teacher.get("pretrained") and not named.untrained_keys(teacher)
            models = rebuild({"teacher": teacher} if is_loaded and not changes["teacher"] else {})
        _load_weights(config, models)
    except (ConfigError, InputError, AssertionError) as error:
        if not resized:
            raise
        raise sizing.size_error(resized, error) from error
    for role, built_for in resized.items():
        if sizing.output_of(models[role], preprocess[role], sample) is None:
            raise sizing.size_error({role: built_for})
    return models


def _pretraining(section: dict[str, Any]) -> Stage | None:
    """The stage in which the teacher is trained, if it is."""
    if section.get("weights") is not None or section.get("allow_untrained"):
        return None
    if section.get("pretrain") is not None:
        return checked(Stage, section["pretrain"], "teacher.pretrain")
    if not section.get("pretrained"):
        raise ConfigError(
            "The teacher has nothing to teach. Give teacher.weights=FILE, or "
            "teacher.pretrain.epochs=3 to train it first. If its _target_ loads weights "
            "itself, say teacher.allow_untrained=true."
        )
    return None


def _set_fine_tuning_rate(config: Config, teacher: nn.Module) -> None:
    """Lower the default rate at which a pretrained transformer is trained as the teacher."""
    is_transformer = any("Attention" in type(module).__name__ for module in teacher.modules())
    is_adam, rate = "Adam" in str(config.optimizer.get("_target_")), config.optimizer.get("lr")
    is_open = config.teacher["pretrain"].get("lr") is None and isinstance(rate, float)
    if config.teacher.get("pretrained") and is_transformer and is_adam and is_open:
        config.teacher["pretrain"]["lr"] = min(config.optimizer["lr"], _FINE_TUNING_RATE)


def _check_teacher_is_trained(section: dict[str, Any], teacher: nn.Module) -> None:
    is_waived = section.get("weights") or section.get("allow_untrained")
    if not is_waived and (missing := named.untrained_keys(teacher)):
        raise ConfigError(
            f"The teacher's pretrained weights do not cover {', '.join(missing[:3])}. Name a "
            "fine-tuned model, or give teacher.pretrain.epochs=3 to train it first."
        )


def _check_tokenizers(used: Any, models: dict[str, nn.Module]) -> None:
    """Refuse a model that was not made for the ids in the data, which only its name can tell."""
    for role, model in models.items():
        name = tokenizer_name(model)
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
    arguments = {key: x for key, x in section.items() if key not in ("augment", "void")}
    task = None
    if "task" not in (parameters_of(section.get("_target_", "")) or {}):
        task = arguments.pop("task", None)  # its reader takes none
    built = build(arguments, "data", object)
    data = built if isinstance(built, Splits) else Splits(built)
    if isinstance(task, dict):
        task = build(task, "data.task", BaseTask)
    data = replace(
        data, void=section.get("void", data.void), task=first_known(task or AUTO, data.task)
    )
    if section.get("augment") is None:
        return data
    if is_text(first_sample(data.train).get(INPUT)):
        arguments = {"_target_": "distill.data.Reword"}
        return build(arguments | section["augment"], "data.augment", Reword)(data)
    arguments = {"_target_": "distill.data.Augment", **vars(data.augment or Augment())}
    return replace(data, augment=build(arguments | section["augment"], "data.augment", Augment))


def models_and_data(config: Config) -> dict[str, Any]:
    """The arguments of `Trainer` that the sections `teacher`, `student` and `data` give.

    What those leave open is resolved and written into them, so that the saved config builds the
    same models and preprocessing on any data.
    """
    is_pretrained_here = _pretraining(config.teacher) is not None
    seed_everything(config.seed)
    if old_runs.is_old_run(config):
        old_runs.keep_classes(config.data)
    data = _data(config.data)
    sample, random_state = first_sample(data.train), torch.get_rng_state()
    raw = sample.get(INPUT)

    def build_models(reused: Models) -> Models:
        torch.set_rng_state(random_state)
        return _build_models(config, reused)

    sizing.resolve_head_kinds(config, data, sample)
    models = build_models({})
    if not is_pretrained_here:
        _check_teacher_is_trained(config.teacher, models["teacher"])
    elif config.resume is None:
        _set_fine_tuning_rate(config, models["teacher"])
    if data.tokenizer is not None:
        _check_tokenizers(data.tokenizer, models)
    if old_runs.is_old_run(config):
        old_runs.keep_preprocessing(config, models, raw)
    resolve_preprocessing(config, models, data, raw)
    preprocess = build_preprocessing(config, raw)
    if config.resume is None:
        models = _fitted_models(config, models, data, sample, preprocess, build_models)
    else:
        _load_weights(config, models)
    has_own_size = picture_dataset(data.train) is not None and not shared_crop(**preprocess)
    if has_own_size and config.data.get("size", AUTO) is None:
        config.data["size"] = USUAL_SIZE
    pruning = {key: x for key, x in config.student.items() if key != "_target_"}
    student = models["student"] if "student" in models else checked(Pruning, pruning, "student")
    return {
        "teacher": models["teacher"],
        "student": student,
        "data": read_for(data, **preprocess),
        "pretrain": _pretraining(config.teacher),
        "student_preprocess": preprocess["student"],
        "teacher_preprocess": preprocess["teacher"],
    }
