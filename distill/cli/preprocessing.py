"""Resolving each model's `preprocess` section from its library, the data and the user's keys."""

from typing import Any

import torch
from torch import Tensor, nn

from distill.batch import INPUT
from distill.cli.instantiate import build, build_callable
from distill.cli.schema import AUTO, Config
from distill.data import Splits, Tokens
from distill.data.batches import first_sample, is_stream
from distill.data.cropping import as_size
from distill.data.model_inputs import Settings, at_size, image_settings, token_limit, tokenizer_name
from distill.data.pictures import USUAL_SIZE, picture_dataset
from distill.data.preprocess import USUAL_TOKEN_LIMIT, Preprocess
from distill.errors import ConfigError
from distill.graph import preserved_random_state

IMAGES, TOKENS = "distill.data.Images", "distill.data.Tokens"
# The arguments of `Images` that say which part of a picture a model sees.
_GEOMETRY = ("size", "resize", "interpolation", "rounding")
_SAMPLES_LOOKED_AT = 16


def is_text(raw: object) -> bool:
    return isinstance(raw, str | tuple)


def is_image(raw: object) -> bool:
    return isinstance(raw, Tensor) and raw.ndim == 3


def typed_settings(section: dict[str, Any], role: str) -> Settings | None:
    """The user's part of a model's `preprocess`; None if that leaves nothing to resolve."""
    settings = section.get("preprocess", AUTO)
    if settings == AUTO:
        return {}
    if settings is not None and not isinstance(settings, dict):
        raise ConfigError(f"{role}.preprocess is auto, null or a mapping, not {settings!r}.")
    return None if settings is None or "_target_" in settings else settings


def _resolved(section: dict[str, Any], target: str) -> Settings:
    """The arguments in a model's `preprocess`, if that builds `target`."""
    settings = section.get("preprocess")
    if not isinstance(settings, dict) or settings.get("_target_") != target:
        return {}
    return {key: value for key, value in settings.items() if key != "_target_"}


def _resolve_tokens(config: Config, models: dict[str, nn.Module]) -> None:
    defaulted, limits = [], []
    for role, model in models.items():
        section = getattr(config, role)
        if (typed := typed_settings(section, role)) is None:
            continue
        name = tokenizer_name(model)
        if name is None and not typed:
            continue
        name = name or _resolved(config.teacher, TOKENS).get("tokenizer")
        section["preprocess"] = {"_target_": TOKENS} | ({"tokenizer": name} if name else {}) | typed
        if "max_length" not in typed:
            tokens = build(section["preprocess"], f"{role}.preprocess", Tokens)
            limits.append(token_limit(tokens.tokenizer, model) or USUAL_TOKEN_LIMIT)
            defaulted.append(section["preprocess"])
    for settings in defaulted:  # so that the two models read the same words
        settings["max_length"] = min(limits)


def _are_unit_floats(samples: Any) -> bool:
    """Whether the first images are all between 0 and 1, which standardised ones never are."""
    if is_stream(samples):
        first = [first_sample(samples)]
    else:
        with preserved_random_state():
            indices = range(min(len(samples), _SAMPLES_LOOKED_AT))
            first = [first_sample([samples[index]]) for index in indices]
    return all(sample[INPUT].min() >= 0 and sample[INPUT].max() <= 1 for sample in first)


def _library_settings(section: dict[str, Any], model: nn.Module, size: Any) -> Settings:
    size = size or section.get("img_size") or section.get("image_size")
    return image_settings(model, None if size is None else as_size(size)) or {}


def _whole_picture(size: Any) -> Settings:
    """The geometry for a model whose library tells none: the central square, or all of it."""
    height, width = as_size(size)
    resize = height if height == width else [height, width]
    return {"size": [height, width], "resize": resize, "interpolation": "bicubic"}


def _beside_teacher(settings: Settings, teacher: Settings, is_pretrained: bool) -> Settings:
    """A student's settings for a picture that is read for the teacher."""
    if not is_pretrained or "resize" not in settings:
        # It has no crop to keep, and with the teacher's their feature maps line up.
        geometry = {key: teacher[key] for key in _GEOMETRY if key in teacher}
        return settings | at_size(geometry, settings.get("size"))
    # Whether a picture is squeezed or cut to a square is settled when it is read.
    sides = as_size(settings["resize"])
    return settings | {"resize": max(sides) if isinstance(teacher["resize"], int) else list(sides)}


def _resolve_images(config: Config, models: dict[str, nn.Module], data: Splits, raw: Any) -> None:
    pictures = picture_dataset(data.train)
    data_size = None if pictures is None else pictures.size
    are_bytes = is_image(raw) and raw.dtype is torch.uint8
    may_be_unit_floats = is_image(raw) and typed_settings(config.teacher, "teacher") == {}
    for role, model in models.items():
        section = getattr(config, role)
        if (typed := typed_settings(section, role)) is None:
            continue
        settings, size = {}, typed.get("size") or data_size
        wants_floats = may_be_unit_floats and not typed and section.get("pretrained")
        if are_bytes or (wants_floats and _are_unit_floats(data.train)):
            settings = _library_settings(section, model, size)
        if pictures is not None:
            teacher = _resolved(config.teacher, IMAGES) if role == "student" else {}
            if role == "student" and not settings and not typed:
                settings = at_size(teacher, size) if teacher else {}
            elif teacher.get("resize"):
                settings = at_size(settings, size) if "size" not in settings else settings
                settings = _beside_teacher(settings, teacher, bool(section.get("pretrained")))
            elif "resize" not in settings:
                settings |= _whole_picture(size or settings.get("size") or USUAL_SIZE)
        if "size" in typed and typed["size"] is None:
            settings.pop("resize", None)
        if settings or typed:
            section["preprocess"] = {"_target_": IMAGES, **settings, **typed}


def resolve_preprocessing(
    config: Config, models: dict[str, nn.Module], data: Splits, raw: object
) -> None:
    """Write out each model's `preprocess` in full. `raw` is the input of one sample.

    `models` has the teacher first. A student that is left without one uses the teacher's.
    """
    if is_text(raw):
        _resolve_tokens(config, models)
    else:
        _resolve_images(config, models, data, raw)


def build_preprocessing(config: Config, raw: object) -> dict[str, Preprocess | None]:
    """The function that each model applies to a batch's input, by its role."""
    built: dict[str, Preprocess | None] = {}
    for role in ("teacher", "student"):
        section = getattr(config, role)
        settings = section.get("preprocess", AUTO)
        is_ours = settings is None or _resolved(section, IMAGES) or _resolved(section, TOKENS)
        if role == "student" and is_ours and settings == config.teacher.get("preprocess", AUTO):
            built[role] = built["teacher"]  # which is then applied once
        elif settings is None:
            built[role] = None if is_text(raw) else nn.Identity()
        elif settings in (AUTO, {}):
            built[role] = built.get("teacher")
        else:
            built[role] = build_callable(settings, f"{role}.preprocess")
    return built
