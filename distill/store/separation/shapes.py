"""Shapes in which the number of samples, and of tokens, stand as symbols."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

BATCH, TOKENS = "batch", "tokens"

# The factors of one axis, outermost first: `("batch", 12)` for samples by heads, `()` for size 1.
Axis = tuple[int | str, ...]
Shape = tuple[Axis, ...]


class MixesSamples(Exception):
    """Raised where an op is not known to keep the positions of a symbolic axis apart."""


def axis_of(factors: Iterable[int | str]) -> Axis:
    """An axis of these factors, with neighbouring numbers multiplied."""
    merged: list[int | str] = []
    for factor in factors:
        if merged and isinstance(merged[-1], int) and isinstance(factor, int):
            merged[-1] *= factor
        else:
            merged.append(factor)
    return tuple(factor for factor in merged if factor != 1)


def plain(sizes: Iterable[int]) -> Shape:
    """A shape without symbols."""
    return tuple(axis_of([size]) for size in sizes)


def is_plain(axes: Iterable[Axis]) -> bool:
    return not any(isinstance(factor, str) for axis in axes for factor in axis)


def require(condition: object) -> None:
    if not condition:
        raise MixesSamples


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """The broadcast shape. A symbolic axis does not meet a plain one that is merely as long."""
    result = []
    for axes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=()):
        distinct = set(axes) - {()}
        require(len(distinct) < 2)
        result.append(distinct.pop() if distinct else ())
    return tuple(result[::-1])


def across(source: Shape, axes: Collection[int], sizes: Sequence[int]) -> Shape:
    """The result of an op that keeps the rank, and works across `axes` alone."""
    require(len(source) == len(sizes))
    mixed = {axis % len(source) for axis in axes}
    require(is_plain(source[axis] for axis in mixed))
    return tuple(axis_of([n]) if i in mixed else source[i] for i, n in enumerate(sizes))


@dataclass(frozen=True)
class SymbolSizes:
    """The numbers that the symbols stand for in one recording."""

    batch: int
    # None where padding is not looked for.
    tokens: int | None
    # The axis on which the model's inputs have their samples.
    batch_axis: int

    def of(self, factor: int | str) -> int:
        if isinstance(factor, int):
            return factor
        return self.batch if factor == BATCH else self.tokens or 0

    def concrete(self, shape: Shape) -> tuple[int, ...]:
        return tuple(math.prod(map(self.of, axis)) for axis in shape)

    def guess(self, sizes: Sequence[int]) -> Shape:
        """A symbolic shape for a tensor in the key. A wrong guess only makes the proof fail."""
        places = [self.batch_axis, 0] if self.batch == self.tokens else [self.batch_axis, 0, 1]
        fitting = (axis for axis in places if axis < len(sizes) and sizes[axis] == self.batch)
        samples = None if tuple(sizes) == (self.tokens,) else next(fitting, None)
        return tuple(
            (BATCH,) if axis == samples else (TOKENS,) if size == self.tokens else axis_of([size])
            for axis, size in enumerate(sizes)
        )

    def regrouped(self, source: Shape, sizes: Sequence[int]) -> Shape:
        """The result of a reshape. Numbers may be split, and symbols may not."""
        require(math.prod(sizes) == math.prod(self.concrete(source)) > 0)
        factors, result = list(axis_of(factor for axis in source for factor in axis)), []
        for size in sizes:
            taken: list[int | str] = []
            while factors and (size > 1 or self.of(factors[0]) == 1):
                factor = factors.pop(0)
                if size % self.of(factor):
                    require(isinstance(factor, int) and factor % size == 0)
                    factors.insert(0, int(factor) // size)
                    factor = size
                taken.append(factor)
                size //= self.of(factor)
            result.append(axis_of(taken))
        require(not factors)
        return tuple(result)
