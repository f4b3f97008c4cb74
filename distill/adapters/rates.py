"""Bring one axis of positions down to a coarser side's length."""

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn import functional

# Unpadded convolutions and dropped edge frames can cost a long sequence this many frames.
_EDGE, _LONG = 3, 16


def find_rate(fine: int, coarse: int, expected: Fraction | None = None) -> Fraction | None:
    """How many fine frames make a coarse one, if that is a simple number.

    With a simple rate, each frame's window is the same however much padding follows it.
    """
    whole = Fraction(max(round(fine / coarse), 1))
    for rate in (expected, whole):
        if rate is not None and abs(fine / rate - coarse) < 1:
            return rate
    if coarse >= _LONG and expected is not None and abs(fine / expected - coarse) <= _EDGE:
        return expected
    if Fraction(fine, coarse).denominator <= 4:
        return Fraction(fine, coarse)
    return whole if coarse >= _LONG and abs(fine / whole - coarse) <= _EDGE else None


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
