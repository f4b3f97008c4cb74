"""From a sample in any form to a dict of tensors."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from distill.batch import INPUT, LABELS, Batch
from distill.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image


def _is_picture(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def in_eight_bits(picture: "Image") -> "Image":
    """A picture, with any 16-bit pixels scaled down to 8 bits. `convert` would clip them."""
    if not picture.mode.startswith("I"):
        return picture
    return picture.convert("I").point(lambda value: value / 257).convert("L")


def _value(key: str, value: Any) -> Any:
    if _is_picture(value):
        if key == LABELS:  # a palette's indices are the classes
            return torch.from_numpy(np.array(value))
        value = in_eight_bits(value)
        pixels = np.array(value if value.mode in ("L", "RGB") else value.convert("RGB"))
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
    if isinstance(value, np.ndarray | np.number | np.bool_):
        value = torch.from_numpy(np.array(value))
        return value.float() if value.dtype is torch.float64 else value
    is_list = isinstance(value, list) and (not value or isinstance(value[0], int | float | list))
    return torch.tensor(value) if is_list or isinstance(value, int | float) else value


def as_sample(sample: Any) -> Batch:
    """An input, an `(input, labels)` pair or a dict, as a dict with its arrays as tensors."""
    if not isinstance(sample, Mapping):
        is_pair = isinstance(sample, tuple) or (
            isinstance(sample, list) and not isinstance(sample[0], int | float)
        )
        parts = sample if is_pair and not all(isinstance(x, str) for x in sample) else (sample,)
        if len(parts) > 2:
            raise ValueError(f"it has {len(parts)} parts; give (input, labels), or a dict")
        first = parts[0] if isinstance(parts[0], Mapping) else {INPUT: parts[0]}
        sample = {**first, **dict(zip([LABELS], parts[1:], strict=False))}
    return {key: _value(key, value) for key, value in sample.items() if value is not None}


def are_bytes(images: Any) -> bool:
    """Whether this is a batch of images with pixels from 0 to 255."""
    return isinstance(images, Tensor) and images.dtype is torch.uint8 and images.ndim == 4


def scaled(images: Any) -> Any:
    """A batch's input, with images in bytes as new floats from 0 to 1."""
    return images.to(torch.get_default_dtype()).div_(255) if are_bytes(images) else images


def check_finite(batch: Batch, where: Callable[[int], str]) -> None:
    """Refuses a batch with a NaN, and names the sample."""
    for key, value in batch.items():
        if isinstance(value, Tensor) and value.is_floating_point() and value.sum().isnan():
            rows = value.reshape(len(value), -1).isnan().any(1).nonzero()
            if len(rows):
                raise DataError(f"In {where(int(rows[0]))}, '{key}' holds a NaN.")
