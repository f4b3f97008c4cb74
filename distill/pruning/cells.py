"""Sort channels into cells: sets that lie on the same axes, so that only their count matters."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distill.graph import leaves_of
from distill.pruning.channels import Axis
from distill.pruning.tracking import ChannelFacts, KeptCount


class Width(NamedTuple):
    """An axis's size, and how much of it goes with one channel of each cell."""

    full: int
    shares: tuple[tuple[int, int], ...]

    def after(self, removed: list[int]) -> int:
        return self.full - sum(share * removed[cell] for cell, share in self.shares)


def _all_axes(facts: ChannelFacts) -> Iterator[Axis]:
    for axes in (*facts.axes.values(), *facts.stored.values(), *facts.balanced):
        yield from axes
    for terms in facts.costs.values():
        yield from (axis for term in terms for axis in term)
    for layer in facts.layers:
        yield layer.made
    for equation in facts.equations:
        leaves = (*leaves_of(equation.left), *leaves_of(equation.right))
        yield from (leaf.axis for leaf in leaves if isinstance(leaf, KeptCount))


class Cells:
    """The cells of one model's channels, by number."""

    def __init__(self, facts: ChannelFacts) -> None:
        self._channels = facts.channels
        self._axes = list({id(axis): axis for axis in _all_axes(facts)}.values())
        self._sort()
        # Pieces that are one cell each may lose different channels. Where a piece is a mixture,
        # equal counts could leave no choice at all, so the pieces go position by position.
        while mixed := [pieces for pieces in facts.balanced if self._are_mixed(list(pieces))]:
            for pieces in mixed:
                self._channels.tie(*pieces)
            self._sort()

    def _sort(self) -> None:
        # Each axis adds a random mark to its channels. Equal sums then mean the same axes.
        marks = np.zeros(self._channels.count, np.uint64)
        draws = np.random.default_rng(0).integers(1, 2**63, len(self._axes), np.uint64)
        for axis, draw in zip(self._axes, draws, strict=True):
            if (free := self._channels.free(axis)).size:
                np.add.at(marks, free, draw)
        roots = np.flatnonzero(marks)
        _, firsts, kinds = np.unique(marks[roots], return_index=True, return_inverse=True)
        numbers = np.argsort(np.argsort(firsts))[kinds]
        self._cell_of = np.full(len(marks), -1)
        self._cell_of[roots] = numbers
        ends = np.cumsum(np.bincount(numbers))
        # Each cell's channels.
        self.members: list[Axis] = np.split(roots[np.argsort(numbers, kind="stable")], ends)[:-1]
        self._widths: dict[int, tuple[Axis, Width]] = {}

    def _are_mixed(self, pieces: list[Axis]) -> bool:
        widths = list(map(self.width, pieces))
        is_pure = (
            len(width.shares) == 1
            and width.shares[0][1] * len(self.members[width.shares[0][0]]) == width.full
            for width in widths
        )
        return len(set(widths)) > 1 and not all(is_pure)

    def of(self, axis: Axis) -> Axis:
        """Each index's cell, or -1 where it is frozen."""
        return self._cell_of[self._channels.roots(axis)]

    def width(self, axis: Axis) -> Width:
        """The axis's size, as a function of how many channels each cell loses."""
        if id(axis) not in self._widths:
            shares: tuple[tuple[int, int], ...] = ()
            if (free := self._channels.free(axis)).size:
                cells, counts = np.unique(self._cell_of[free], return_counts=True)
                pairs = zip(cells.tolist(), counts.tolist(), strict=True)
                shares = tuple((cell, n // len(self.members[cell])) for cell, n in pairs)
            self._widths[id(axis)] = axis, Width(len(axis), shares)
        return self._widths[id(axis)][1]
