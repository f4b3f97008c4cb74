"""Resizing an image and cutting out its centre, to the pixel as model libraries do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional

from distill.errors import InputError
from distill.optional import require

if TYPE_CHECKING:
    from PIL.Image import Image

# Height and width.
Size = tuple[int, int]
# Pillow's filters, with PyTorch's nearest match for each.
_FILTERS = {
    "nearest": "nearest-exact",
    "box": "area",
    "bilinear": "bilinear",
    "hamming": "bilinear",
    "bicubic": "bicubic",
    "lanczos": "bicubic",
}
# What becomes of half a pixel of margin: torchvision and timm round, and Hugging Face floors.
_ROUNDINGS: dict[str, Callable[[float], int]] = {"round": round, "floor": math.floor}
# Of a longer picture only the centre is resized, which saves memory but may round otherwise.
_LONGEST_ASPECT = 8


def as_size(size: int | Sequence[int], name: str = "size") -> Size:
    """A square's side, or a height and a width, as the latter."""
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or any(type(side) is not int or side < 1 for side in sides):
        raise InputError(f"{name} is a positive number of pixels, or two, not {size!r}.")
    return sides[0], sides[1]


def check_methods(interpolation: str, rounding: str) -> None:
    if interpolation not in _FILTERS:
        raise InputError(f"interpolation is one of {', '.join(_FILTERS)}, not {interpolation!r}.")
    if rounding not in _ROUNDINGS:
        raise InputError(f"rounding is {' or '.join(_ROUNDINGS)}, not {rounding!r}.")


def resized(images: Tensor, size: Size, interpolation: str) -> Tensor:
    """A batch of images at another size, with antialiasing."""
    if images.shape[2:] == size:
        return images
    mode = _FILTERS[interpolation]
    if mode == "bicubic" and images.min() >= 0 and images.max() <= 1:
        # The filter overshoots, and Pillow clips after each axis.
        for step in ((images.shape[2], size[1]), size):
            images = functional.interpolate(images, step, mode=mode, antialias=True).clamp(0, 1)
        return images
    images = functional.interpolate(images, size, mode=mode, antialias=mode.startswith("bi"))
    return images


@dataclass(frozen=True)
class CentreCrop:
    """Resizes to `resize`, a shorter side or a height and width, and keeps the central `size`."""

    size: Size
    resize: int | Size
    interpolation: str
    rounding: str

    def __post_init__(self) -> None:
        if any(outer < inner for outer, inner in zip(self.uncropped, self.size, strict=True)):
            raise InputError(f"resize={self.resize} is smaller than its crop, size={self.size}.")

    @property
    def uncropped(self) -> Size:
        """The part of a resized image that all images have."""
        return as_size(self.resize, "resize")

    def _scaled(self, height: int, width: int) -> Size:
        if not isinstance(self.resize, int):
            return self.resize
        shorter = min(height, width)
        return self.resize * height // shorter, self.resize * width // shorter

    def _corner(self, outer: Size) -> Size:
        whole = _ROUNDINGS[self.rounding]
        return whole((outer[0] - self.size[0]) / 2), whole((outer[1] - self.size[1]) / 2)

    def __call__(self, images: Tensor) -> Tensor:
        scaled = self._scaled(*images.shape[2:])
        (top, left), (height, width) = self._corner(scaled), self.size
        images = resized(images, scaled, self.interpolation)
        return images[:, :, top : top + height, left : left + width]

    def prepare(self, picture: "Image") -> "Image":
        """A picture of any shape at the size `uncropped`, which a call then only has to crop."""
        scaled, (height, width) = self._scaled(picture.height, picture.width), self.uncropped
        (top, left), margin = self._corner(scaled), self._corner(self.uncropped)
        top, left = top - margin[0], left - margin[1]
        method = require("PIL.Image").Resampling[self.interpolation.upper()]
        if scaled[0] * scaled[1] <= _LONGEST_ASPECT * height * width:
            return picture.resize(scaled[::-1], method).crop(
                (left, top, left + width, top + height)
            )
        box = (
            left * picture.width / scaled[1],
            top * picture.height / scaled[0],
            (left + width) * picture.width / scaled[1],
            (top + height) * picture.height / scaled[0],
        )
        return picture.resize((width, height), method, box)
