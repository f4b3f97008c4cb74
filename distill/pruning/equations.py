"""Solve for the sizes that Python holds, once it is known how many channels go."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from distill.graph import Dimension, Formula, SizeAttribute, evaluate_formula, leaves_of
from distill.pruning.cells import Cells, Width
from distill.pruning.tracking import ChannelFacts, KeptCount


class Violation(NamedTuple):
    """An equation that some amounts break: the cells in it, and the reason to report."""

    cells: frozenset[int]
    trouble: str


class _WidthEquation(NamedTuple):
    """An equation in widths and attributes, with those listed."""

    left: Any
    right: Any
    trouble: str
    attributes: tuple[str, ...]
    widths: tuple[Width, ...]

    @property
    def is_comparison(self) -> bool:
        """Whether it only holds a comparison's outcome, and so tells no attribute's value."""
        return isinstance(self.right, bool)

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """The order of solving. Those that plainly give one attribute its value come first."""
        is_direct = isinstance(self.left, SizeAttribute) or isinstance(self.right, SizeAttribute)
        return self.is_comparison, not self.widths, len(self.attributes) + (0 if is_direct else 1)


class Equations:
    """The equations between a model's whole-number attributes and the widths of its axes."""

    def __init__(self, facts: ChannelFacts, cells: Cells, sizes: Mapping[str, int]) -> None:
        self._facts, self._cells, self._sizes = facts, cells, sizes
        distinct: dict[tuple[Any, Any], _WidthEquation] = {}
        for equation in facts.equations:
            sides = self.in_widths(equation.left), self.in_widths(equation.right)
            if sides[0] != sides[1] and sides not in distinct:
                leaves = dict.fromkeys((*leaves_of(sides[0]), *leaves_of(sides[1])))
                attributes = tuple(str(x.key) for x in leaves if isinstance(x, SizeAttribute))
                widths = tuple(x for x in leaves if isinstance(x, Width))
                distinct[sides] = _WidthEquation(*sides, equation.trouble, attributes, widths)
        self._all = sorted(distinct.values(), key=lambda equation: equation.rank)
        # The attributes whose values the model's code is seen to depend on.
        self.bound = {key for x in self._all if not x.is_comparison for key in x.attributes}
        self._movable = self._reached_by_channels()

    def _reached_by_channels(self) -> list[_WidthEquation]:
        """The equations that pruning can affect. Most only keep a stride or a padding as it is."""
        moving, count = set[str](), -1
        while count < len(moving):
            count = len(moving)
            reached = [x for x in self._all if x.widths or not moving.isdisjoint(x.attributes)]
            moving = {key for equation in reached for key in equation.attributes}
        return reached

    def in_widths(self, formula: Any) -> Any:
        """The formula with each axis replaced by its `Width`, or its size if it cannot shrink."""
        if isinstance(formula, Formula):
            return Formula(formula.function, *map(self.in_widths, formula[1:]))
        if isinstance(formula, Dimension):
            formula = KeptCount(self._facts.axes[formula.value][formula.axis])
        if isinstance(formula, KeptCount):
            width = self._cells.width(formula.axis)
            return width if width.shares else width.full
        return formula

    def value(self, formula: Any, removed: list[int], values: Mapping[str, int]) -> Any:
        """The value of a formula in widths, with `values` in place of those attributes."""

        def read(leaf: Any) -> int:
            if isinstance(leaf, Width):
                return leaf.after(removed)
            return values[leaf.key] if leaf.key in values else self._sizes[leaf.key]

        try:
            return evaluate_formula(formula, read)
        except ZeroDivisionError:
            return float("nan")

    def _holds(
        self, equation: _WidthEquation, removed: list[int], values: Mapping[str, int]
    ) -> bool:
        left, right = (self.value(side, removed, values) for side in equation[:2])
        return bool(left == right)

    def _guesses(
        self, equation: _WidthEquation, key: str, removed: list[int], values: Mapping[str, int]
    ) -> Iterator[float]:
        """New values to try for an attribute: less by as much as another term, or in proportion."""
        old = self._sizes[key]
        changes = [(width.full, width.after(removed)) for width in equation.widths]
        changes += [(self._sizes[x], values[x]) for x in equation.attributes if x in values]
        left, right = (self.value(side, removed, values) for side in equation[:2])
        yield from (old + right - left, old + left - right)
        for before, after in (change for change in changes if all(change)):
            yield from (old * after / before, old * before / after)

    def _settle(self, equation: _WidthEquation, removed: list[int], values: dict[str, int]) -> bool:
        """Make the equation hold by adding one attribute to `values`. Returns whether it holds."""
        if self._holds(equation, removed, values):
            return True
        for key in (x for x in equation.attributes if x not in values):
            for guess in list(self._guesses(equation, key, removed, values)):
                if guess >= 0 and guess % 1 == 0:
                    values[key] = int(guess)
                    if self._holds(equation, removed, values):
                        return True
                    del values[key]
        return False

    def solve(self, removed: list[int]) -> tuple[dict[str, int], list[Violation]]:
        """The attributes that change when each cell loses so many, and the equations that fail."""
        values: dict[str, int] = {}
        causes: dict[str, frozenset[int]] = {}
        violations = []
        for equation in self._movable:
            cells = frozenset(cell for width in equation.widths for cell, _ in width.shares)
            cells = cells.union(*(causes.get(key, ()) for key in equation.attributes))
            settle = self._holds if equation.is_comparison else self._settle
            if not settle(equation, removed, values):
                violations.append(Violation(cells, equation.trouble))
            elif not equation.is_comparison:
                for key in equation.attributes:
                    values.setdefault(key, self._sizes[key])
                    causes.setdefault(key, cells)
        return {key: x for key, x in values.items() if x != self._sizes[key]}, violations

    def allow(self, key: str, removed: list[int], values: Mapping[str, int]) -> bool:
        """Whether every comparison of the attribute `key` still comes out as it did."""
        return all(self._holds(x, removed, values) for x in self._all if key in x.attributes)
