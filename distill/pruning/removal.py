"""One choice of channels: what each axis keeps, and what the model's sizes become."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distill.graph import Value
from distill.pruning.analysis import Analysis
from distill.pruning.channels import Axis
from distill.pruning.groups import Grouping
from distill.pruning.indices import Kept


def kept_of(analysis: Analysis, gone: NDArray[np.bool_], axes: Sequence[Axis]) -> Kept:
    """The indices that these axes keep. `gone` tells of each root whether its channel goes."""
    channels, kept = analysis.facts.channels, {}
    for place, axis in enumerate(axes):
        if gone[channels.free(axis)].any():
            kept[place] = np.flatnonzero(~gone[channels.roots(axis)]).tolist()
    return kept


class Removal:
    """The channels that go: in each cell, the `removed` with the lowest scores.

    Later scores only break ties. `sizes` has the attributes that change.
    """

    def __init__(
        self,
        analysis: Analysis,
        grouping: Grouping,
        removed: list[int],
        sizes: dict[str, int],
        scores: Sequence[NDArray[np.float64]],
    ) -> None:
        self.analysis, self.grouping, self.removed, self.sizes = analysis, grouping, removed, sizes
        self._gone = np.zeros(analysis.facts.channels.count, bool)
        for members, count in zip(grouping.cells.members, removed, strict=True):
            if count:
                order = np.lexsort([-members, *(score[members] for score in scores[::-1])])
                self._gone[members[order[:count]]] = True

    def kept(self, axes: Sequence[Axis]) -> Kept:
        return kept_of(self.analysis, self._gone, axes)

    def kept_in(self, value: Value) -> Kept:
        return self.kept(self.analysis.facts.axes.get(value, ()))

    def width(self, axis: Axis) -> int:
        return self.grouping.cells.width(axis).after(self.removed)

    def number(self, formula: Any) -> int:
        """The value in the student of a size that the model's Python computes."""
        equations = self.grouping.equations
        return int(equations.value(equations.in_widths(formula), self.removed, self.sizes))

    def tensors(self) -> dict[str, Kept]:
        """The kept indices of each of the model's tensors that shrinks, by its name."""
        stored = self.analysis.facts.stored
        cuts = {x: self.kept(stored.get(id(t), ())) for x, t in self.analysis.tensors.items()}
        return {name: kept for name, kept in cuts.items() if kept}
