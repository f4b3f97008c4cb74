"""Resizing an image and cutting out its centre, to the pixel as model libraries do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import InputError
from distill.optional import require

if TYPE_CHECKING:
    from PIL.Image import Image

# Height and width.
Size = tuple[int, int]
# Left, top, right and bottom, in pixels.
Box = tuple[float, float, float, float]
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


def _span(start: float, end: float, first_share: float, last_share: float) -> tuple[int, int]:
    """The whole pixels between two shares of the way from `start` to `end`; at least one."""
    first = min(round(start + first_share * (end - start)), math.ceil(end) - 1)
    return first, max(round(start + last_share * (end - start)), first + 1)


class Region(NamedTuple):
    """A part of a picture, by shares of its width and height, and whether it is mirrored."""

    left: float
    top: float
    right: float
    bottom: float
    mirrored: bool

    def cut(self, picture: "Image", box: Box, size: Size) -> Tensor:
        """This part of an RGB picture's `box`, to the nearest pixel, as bytes of `size`."""
        left, right = _span(box[0], box[2], self.left, self.right)
        top, bottom = _span(box[1], box[3], self.top, self.bottom)
        picture = picture.crop((left, top, right, bottom))
        if self.mirrored:
            picture = picture.transpose(require("PIL.Image").Transpose.FLIP_LEFT_RIGHT)
        # With the channels last, PyTorch resamples bytes over twice as fast as Pillow.
        pixels = torch.from_numpy(np.array(picture)[None]).permute(0, 3, 1, 2)
        return resized(pixels, size, "bilinear")[0]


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
    if mode != "bicubic":
        images = functional.interpolate(images, size, mode=mode, antialias=mode == "bilinear")
        return images
    # The filter overshoots, and Pillow clips after each axis. Values that are no pixels from 0
    # to 1 are not clipped; that is decided in tensors, so that the host waits for no device.
    are_pixels = (images.min() >= 0) & (images.max() <= 1)
    slack = torch.where(are_pixels, 0, images.new_full((), math.inf))
    for step in ((images.shape[2], size[1]), size):
        images = functional.interpolate(images, step, mode=mode, antialias=True)
        images = images.clamp_(0 - slack, 1 + slack)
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

    def only_cuts(self, height: int, width: int) -> bool:
        """Whether images of this size need no resizing."""
        return self._scaled(height, width) == (height, width)

    def __call__(self, images: Tensor) -> Tensor:
        scaled = self._scaled(*images.shape[2:])
        (top, left), (height, width) = self._corner(scaled), self.size
        images = resized(images, scaled, self.interpolation)
        return images[:, :, top : top + height, left : left + width]

    def _window(self, picture: "Image") -> tuple[Size, Box]:
        """A picture's size once it is resized, and the box of the size `uncropped` in that."""
        scaled, (height, width) = self._scaled(picture.height, picture.width), self.uncropped
        (top, left), margin = self._corner(scaled), self._corner(self.uncropped)
        top, left = top - margin[0], left - margin[1]
        return scaled, (left, top, left + width, top + height)

    def box(self, picture: "Image") -> Box:
        """The part of a picture that `prepare` keeps."""
        (height, width), (left, top, right, bottom) = self._window(picture)
        return (
            left * picture.width / width,
            top * picture.height / height,
            right * picture.width / width,
            bottom * picture.height / height,
        )

    def prepare(self, picture: "Image") -> "Image":
        """A picture of any shape at the size `uncropped`, which a call then only has to crop."""
        scaled, window = self._window(picture)
        method = require("PIL.Image").Resampling[self.interpolation.upper()]
        if math.prod(scaled) <= _LONGEST_ASPECT * math.prod(self.uncropped):
            return picture.resize(scaled[::-1], method).crop(window)
        return picture.resize(self.uncropped[::-1], method, self.box(picture))
