"""Bring one axis of positions down to a coarser side's length."""

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn import functional

from distill.layout import Framing

# Unpadded convolutions and dropped edge frames can cost a long sequence this many frames.
_EDGE, _LONG = 3, 16


def find_rate(fine: int, coarse: int, expected: Fraction | None = None) -> Fraction | None:
    """How many fine frames make a coarse one, from their numbers, if that is a simple one.

    With a simple rate, each frame's window is the same however much padding follows it.
    """
    if expected is not None and abs(fine / expected - coarse) <= _EDGE:
        return expected
    whole = Fraction(max(round(fine / coarse), 1))
    if abs(fine / whole - coarse) < 1:
        return whole
    if Fraction(fine, coarse).denominator <= 4:
        return Fraction(fine, coarse)
    return whole if coarse >= _LONG and abs(fine / whole - coarse) <= _EDGE else None


def grows_at(rate: Fraction, fine: int, coarse: int) -> bool:
    """Whether two sides that gained these numbers of frames can have that rate, with rounding."""
    size, parts = rate.as_integer_ratio()
    gap = abs(fine * parts - coarse * size)
    return gap <= 1 if rate == 1 else gap < size + (parts if parts > 1 else 0)


def relative(framing: Framing | None, other: Framing | None) -> Framing | None:
    """How one side's positions lie on the other's, if both come from one input by known strides."""
    if framing is None or other is None or framing.stride is None or other.stride is None:
        return None
    if framing.input_length != other.input_length:
        return None
    needs = math.ceil((framing.needs - other.needs) / other.stride) + 1
    return Framing(framing.stride / other.stride, needs)


def framed_mask(keep: Tensor, axis: int, size: int, framing: Framing | None) -> Tensor | None:
    """A mask of frames as one of `size` positions. None if it has not the frames that those take.

    A position counts if the frames that it needs do, as it exists for the unpadded sample.
    """
    if framing is None or framing.stride is None:
        return None
    frames, needs = keep.shape[axis], max(framing.needs, 1)
    stride, parts = framing.stride.as_integer_ratio()
    expected = (frames - framing.needs) * parts // stride + 1
    # Padding that depends on the length may add a position, and upsampling its last few.
    slack = 0 if stride == parts else math.ceil(parts / stride)
    if abs(expected - size) > slack or not frames:
        return None
    if parts == 1 and expected == size > 0 and needs == framing.needs:  # quicker
        return keep.unfold(axis, needs, stride).all(-1)
    starts = (torch.arange(size, device=keep.device) * stride // parts).clamp(max=frames - 1)
    masked_before = functional.pad((~keep).movedim(axis, -1).cumsum(-1), (1, 0))
    ends = (starts + needs).clamp(max=frames)
    return (masked_before[..., ends] == masked_before[..., starts]).movedim(-1, axis)


def averaged(tensor: Tensor, axis: int, size: int) -> Tensor:
    """`tensor` with `axis` averaged down to `size`, in windows that span it."""
    if tensor.shape[axis] == size:
        return tensor
    moved = tensor.movedim(axis, -1)
    pooled = functional.adaptive_avg_pool1d(moved.reshape(-1, 1, moved.shape[-1]), size)
    return pooled.reshape(*moved.shape[:-1], size).movedim(-1, axis)


@dataclass(frozen=True)
class Windows:
    """The fine frames that each coarse frame stands for. A window cut short is left out."""

    fine: int
    coarse: int
    rate: Fraction | None

    @classmethod
    def between(cls, fine: int, coarse: int, expected: Fraction | None = None) -> "Windows":
        rate = find_rate(fine, coarse, expected)
        return cls(fine, coarse, rate if rate is not None and rate <= fine else None)

    @property
    def count(self) -> int:
        return self.coarse if self.rate is None else min(self.coarse, int(self.fine / self.rate))

    def mean(self, tensor: Tensor, axis: int) -> Tensor:
        """The mean of each window."""
        if self.rate is None:
            return averaged(tensor, axis, self.coarse)
        size, parts = self.rate.as_integer_ratio()
        tensor = tensor if parts == 1 else tensor.repeat_interleave(parts, axis)
        used = tensor.narrow(axis, 0, self.count * size)
        return used if size == 1 else used.unflatten(axis, (self.count, size)).mean(axis + 1)

    def end(self, tensor: Tensor, axis: int, backwards: bool) -> Tensor:
        """The state that a loop has once it has read each window."""
        size, parts = (self.rate or Fraction(self.fine, self.coarse)).as_integer_ratio()
        starts = torch.arange(self.count, device=tensor.device) * size
        return tensor.index_select(axis, (starts if backwards else starts + size - 1) // parts)

    def whole(self, keep: Tensor, axis: int) -> Tensor:
        """Which windows hold no masked frame."""
        return self.mean((~keep).float(), axis) == 0


def fitted_grid(count: int, like: tuple[int, int]) -> tuple[int, int] | None:
    """The rows and columns of `count` patches, in the proportions of `like`."""
    rows = round(math.sqrt(count * like[0] / like[1]))
    fits = rows and count % rows == 0 and rows * like[1] == count // rows * like[0]
    return (rows, count // rows) if fits else None
