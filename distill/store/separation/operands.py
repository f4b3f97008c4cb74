"""One op, as the rules see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from distill.graph import Op, Value
from distill.store.separation.padding import Hides, KeyMask
from distill.store.separation.shapes import Shape, SymbolSizes, is_plain, require


@dataclass(frozen=True)
class PaddedEntries:
    """What is known of a value's entries at padded positions."""

    # Masks that have made it very negative, and masks that have made it zero.
    negative: tuple[KeyMask, ...] = ()
    zero: tuple[KeyMask, ...] = ()
    # The axis, counted from the end, on which a softmax has left its padding at zero.
    zero_axis: int | None = None


@dataclass
class SymbolicOp:
    """An op with its operands' symbolic shapes. A rule also leaves its findings here."""

    op: Op
    sizes: SymbolSizes
    shape: Callable[[Value], Shape]
    padding: Callable[[Value], PaddedEntries]
    # Whether a value is part of the key, so that its contents can be looked at in each call.
    is_key: Callable[[Any], bool]
    # What stands for the op's arguments in the fingerprint, if they hold a symbol's size.
    arguments: Any = None
    result_padding: PaddedEntries = PaddedEntries()
    # Masks that must hide the padding: the shape that they broadcast to, the axis, and whether
    # they must leave a position visible.
    conditions: list[tuple[Sequence[KeyMask], Shape, int, bool]] = field(default_factory=list)

    @property
    def first(self) -> Shape:
        return self.shape(self.op.reads[0])

    @property
    def result_sizes(self) -> torch.Size:
        return next(iter(self.op.results)).shape

    def axes(self, position: int, name: str = "dim", default: Any = None) -> list[int]:
        """The axes that one argument names. None stands for all."""
        dims, rank = self.op.argument(position, name, default), len(self.first)
        listed = [dims] if type(dims) is int else dims or range(rank)
        require(rank and isinstance(listed, Sequence) and all(type(x) is int for x in listed))
        return [axis % rank for axis in listed]

    def require_plain_rest(self, count: int = 1) -> None:
        """Require all but the first `count` operands to be the same for every sample."""
        require(all(is_plain(self.shape(value)) for value in self.op.reads[count:]))

    def masks(self, value: Any, hides: Hides) -> tuple[KeyMask, ...]:
        return (KeyMask(value, hides),) if self.is_key(value) else ()
