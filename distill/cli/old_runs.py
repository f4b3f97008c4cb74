"""The config of a run that has no record, written out so that it means what it did."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distill.cli.preprocessing import IMAGES, TOKENS, is_image, is_text, typed_settings
from distill.cli.schema import Config
from distill.data.labels import AS_TEXT, plain
from distill.data.model_inputs import Settings, image_settings, tokenizer_name
from distill.data.picture_files import list_pictures
from distill.optional import require

_OLD_SUFFIXES = tuple(".jpg .jpeg .png .bmp .webp .tif .tiff .gif .ppm .pgm".split())


def is_old_run(config: Config) -> bool:
    """Whether the config opens a run of release 0.1.0."""
    return config.resume is not None and not Path(config.resume, "run.json").exists()


def _old_folder_classes(root: str) -> list[str]:
    """Each folder that had images was a class, even `train` or `val`, whatever its case."""
    names: dict[str, str] = {}
    for picture in list_pictures(Path(root).expanduser()).pictures:
        folder, separator, _ = picture.partition(os.sep)
        if separator and picture.lower().endswith(_OLD_SUFFIXES):
            names.setdefault(plain(folder), folder)
    return sorted(names.values())


def keep_classes(data: dict[str, Any]) -> None:
    """Write the `classes` that such a run was trained on into its section `data`."""
    if data.get("classes") is not None:
        return
    if data.get("_target_") == "distill.data.table":
        data["classes"] = AS_TEXT
    elif data.get("_target_") == "distill.data.image_folder" and data.get("labels", True):
        data["classes"] = _old_folder_classes(str(data["train"])) or None


def _old_defaults(model: nn.Module, raw: Any) -> Settings:
    """Text was cut at 512 tokens. Images got a size, a mean and a std, but only if bytes."""
    if is_text(raw):
        name = tokenizer_name(model)
        return {"tokenizer": name} if name else {}
    if raw.dtype is not torch.uint8:
        return {}
    name = getattr(model, "name_or_path", None)
    if name and getattr(model, "main_input_name", None) == "pixel_values":
        loader = require("transformers").AutoImageProcessor
        processor = loader.from_pretrained(name, trust_remote_code=False)
        size = getattr(model.config, "image_size", None)
        return {"size": size, "mean": processor.image_mean, "std": processor.image_std}
    settings = image_settings(model) or {}
    return {key: settings[key] for key in ("size", "mean", "std") if key in settings}


def keep_preprocessing(config: Config, models: dict[str, nn.Module], raw: object) -> None:
    """Write out each model's `preprocess` with the defaults that such a run was trained with."""
    if not (is_text(raw) or is_image(raw)):
        return
    base = {"_target_": TOKENS, "max_length": 512} if is_text(raw) else {"_target_": IMAGES}
    teacher_has_defaults = typed_settings(config.teacher, "teacher") is not None
    for role, model in models.items():
        section = getattr(config, role)
        if (typed := typed_settings(section, role)) is None:
            continue
        if settings := _old_defaults(model, raw) | typed:
            section["preprocess"] = base | settings
        elif role == "teacher":
            section["preprocess"] = None
        elif teacher_has_defaults or config.teacher["preprocess"] is None:
            section["preprocess"] = deepcopy(config.teacher["preprocess"])
