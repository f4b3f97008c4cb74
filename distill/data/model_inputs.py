"""The input that a model of timm, torchvision or Hugging Face expects, as its library tells it."""

import math
import warnings
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distill.data.cropping import CentreCrop, Size, as_size
from distill.optional import require

# The arguments of `Images` or `Tokens`.
Settings = dict[str, Any]
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# How far two resizings of a picture may differ on average, in grey levels, and be the same.
_ROUNDING_ERROR = 1.0
# A tokeniser that has no limit gives a huge number.
_NO_LIMIT = 10**9


def _warn_of_approximation(name: str) -> None:
    warnings.warn(
        f"The preprocessing of '{name}' is more than a resize and a central crop, so its images "
        "are only near to those it was trained on. Give it a preprocess function to do better.",
        stacklevel=2,
    )


def _from_timm(model: nn.Module, size: Size | None) -> Settings:
    config = vars(model)["pretrained_cfg"]
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    size = size or as_size(built_for or config["input_size"][1:])
    ratio, mode = config.get("crop_pct") or 0.875, config.get("crop_mode", "center")
    if ratio > 1 or mode == "border":
        _warn_of_approximation(config.get("architecture", "this model"))
    resize = [math.floor(side / min(ratio, 1)) for side in size]
    channels = next((x.in_channels for x in model.modules() if isinstance(x, nn.Conv2d)), 3)
    return {
        "size": list(size),
        "resize": max(resize) if mode == "center" else resize,
        "interpolation": config.get("interpolation", "bicubic"),
        **{key: list(config[key]) for key in ("mean", "std") if len(config[key]) == channels},
    }


def _from_torchvision(transforms: Any) -> Settings:
    settings = {key: list(getattr(transforms, key, value)) for key, value in _IMAGENET.items()}
    if not hasattr(transforms, "crop_size"):
        return settings
    return settings | {
        "size": transforms.crop_size[:1] * 2,
        "resize": transforms.resize_size[0],
        "interpolation": transforms.interpolation.value,
    }


def _from_processor(name: str) -> Settings:
    """Measures a Hugging Face processor, since its settings mean other things in each family."""
    pillow, loader = require("PIL.Image"), require("transformers").AutoImageProcessor
    processor = loader.from_pretrained(name, trust_remote_code=False)

    def processed(picture: Any) -> Tensor:
        pixels: Tensor = processor(picture, return_tensors="pt")["pixel_values"][0]
        return pixels.double()

    black, white, red = (
        processed(pillow.new("RGB", (64, 64), colour)).flatten(1).median(1).values
        for colour in ("black", "white", "red")
    )
    std = 1 / (white - black)
    mean, bgr = -black * std, bool(red[-1] > black[-1])
    settings: Settings = {
        "mean": [round(x, 6) + 0.0 for x in mean.tolist()],
        "std": [round(x, 6) for x in std.tolist()],
        "bgr": bgr,
    }
    noise = np.random.default_rng(0).integers(256, size=(30, 41, 3), dtype=np.uint8)
    picture = pillow.fromarray(noise).resize((411, 300), pillow.Resampling.BILINEAR)
    wanted = (processed(picture) * std.view(-1, 1, 1) + mean.view(-1, 1, 1)) * 255
    wanted, size = wanted.flip(0) if bgr else wanted, (wanted.shape[1], wanted.shape[2])
    interpolation = pillow.Resampling(getattr(processor, "resample", 2)).name.lower()
    stated = dict(getattr(processor, "size", None) or {})
    side = stated.get("shortest_edge") or stated.get("height") or min(size)
    ratios = 1, getattr(processor, "crop_pct", None) or 0.875
    sides = [max(int(side / ratio), *size) for ratio in ratios]
    resizes: list[int | Size] = [*sides, *((x, x) for x in sides), size]
    for resize, rounding in product(resizes, ("floor", "round")):
        crop = CentreCrop(size, resize, interpolation, rounding)
        ours = crop(torch.from_numpy(np.array(crop.prepare(picture))).permute(2, 0, 1)[None])
        if (ours - wanted).abs().mean() < _ROUNDING_ERROR:
            return settings | {
                "size": list(size),
                "resize": resize if isinstance(resize, int) else list(resize),
                "interpolation": interpolation,
                "rounding": rounding,
            }
    _warn_of_approximation(name)
    return settings


def at_size(settings: Settings, size: int | Size | None) -> Settings:
    """The arguments of `Images` for another size, with the same share of the image kept."""
    if size is None:
        return settings
    size = as_size(size)
    if settings.get("resize") is None or settings.get("size") is None:
        return settings | {"size": list(size)}
    sides = zip(size, as_size(settings["resize"]), as_size(settings["size"]), strict=True)
    resize = [new * outer // inner for new, outer, inner in sides]
    is_shorter_side = isinstance(settings["resize"], int)
    return settings | {"size": list(size), "resize": max(resize) if is_shorter_side else resize}


def image_settings(model: Any, size: int | Size | None = None) -> Settings | None:
    """The arguments of `Images` for a model, or for torchvision's weights; None if unknown.

    `size` takes the place of the model's own.
    """
    if getattr(model, "pretrained_cfg", None):
        model = next(x for x in model.modules() if "pretrained_cfg" in vars(x))
        return _from_timm(model, None if size is None else as_size(size))
    if type(model).__module__.startswith("torchvision."):
        weights = getattr(model, "pretrained_weights", model)
        if isinstance(weights, nn.Module):
            return at_size(dict(_IMAGENET), size or getattr(model, "image_size", None))
        return at_size(_from_torchvision(weights.transforms()), size)
    name = getattr(model, "name_or_path", None)
    if name and getattr(model, "main_input_name", None) == "pixel_values":
        return at_size(_from_processor(name), size)
    return None


def tokenizer_name(model: nn.Module) -> str | None:
    """The name or folder of a Hugging Face text model, which is its tokeniser's too."""
    takes_images = getattr(model, "main_input_name", None) == "pixel_values"
    return None if takes_images else getattr(model, "name_or_path", None) or None


def token_limit(tokenizer: Any, model: nn.Module | None = None) -> int | None:
    """The most tokens that both the tokeniser and the model take, if either says."""
    limits = [tokenizer.model_max_length]
    if positions := getattr(getattr(model, "config", None), "max_position_embeddings", None):
        embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
        # RoBERTa and its kin count positions from after the padding's.
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        limits.append(positions if padding is None else positions - padding - 1)
    return min((limit for limit in limits if 0 < limit < _NO_LIMIT), default=None)
