"""Whole numbers that remember where they came from: attributes, tensors' shapes, or sums of them.

A recording shows that `view` was given 12. With these, it shows that it was given `self.heads`.
"""

import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distill.graph.program import Value
from distill.graph.sites import Site


class SizeAttribute(NamedTuple):
    """A leaf of a formula: a module's attribute, such as its number of heads."""

    key: Hashable


class Dimension(NamedTuple):
    """A leaf of a formula: the size of one axis of a value."""

    value: Value
    axis: int


class Formula(NamedTuple):
    """An arithmetic operation or a comparison. Its operands are formulas, leaves or numbers."""

    function: Callable[[Any, Any], Any]
    left: Any
    right: Any


class SizeCondition(NamedTuple):
    """A formula on whose outcome Python went on, in a way that cannot be followed."""

    formula: Any
    outcome: Any
    site: Site


def leaves_of(formula: Any) -> Iterator[Any]:
    """The attributes and dimensions in a formula."""
    if isinstance(formula, Formula):
        yield from leaves_of(formula.left)
        yield from leaves_of(formula.right)
    elif not isinstance(formula, int | float):
        yield formula


def evaluate_formula(formula: Any, read: Callable[[Any], int]) -> Any:
    """Compute a formula. `read` gives the number for each leaf."""
    if isinstance(formula, Formula):
        return formula.function(
            evaluate_formula(formula.left, read), evaluate_formula(formula.right, read)
        )
    return formula if isinstance(formula, int | float) else read(formula)


# A counter in a long loop would otherwise nest its formula without end.
_MAX_DEPTH = 64


def _caller() -> str:
    """The Python module that is using a size."""
    return str(sys._getframe(2).f_globals.get("__name__"))


class Size(int):
    """An `int` that remembers the formula that it came from."""

    formula: Any
    tracer: "SizeTracer"
    depth: int

    def __hash__(self) -> int:
        # einops caches what it derives from sizes, and would hand one layer another's. It skips
        # the cache for sizes that have no hash.
        if _caller().startswith("einops."):
            raise TypeError("a traced size has no hash")
        return int.__hash__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Size":
        return self

    def __neg__(self) -> int:
        return self * -1


def _method(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        if function is operator.mod and not reflected and _caller().startswith("torch.nn.modules."):
            return int(self) % other  # an even number of heads only picks a faster kernel
        return self.tracer.combine(function, *((other, self) if reflected else (self, other)))

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(Size, f"__{_name}__", _method(getattr(operator, _name), reflected=False))
    setattr(Size, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _method(getattr(operator, _name), reflected=False))
setattr(Size, "__float__", lambda self: self * 1.0)  # noqa: B010


@dataclass
class SizeTracer:
    """Makes `Size`s, and keeps the conditions that the model's Python puts on them."""

    conditions: list[SizeCondition]
    # The recorder's: the site of the model's running code, or None outside that code.
    locate: Callable[[], Site | None] = lambda: None

    def size(self, number: int, formula: Any, depth: int = 0) -> Size:
        size = Size(number)
        size.formula, size.tracer, size.depth = formula, self, depth
        return size

    def combine(self, function: Callable[[Any, Any], Any], *operands: Any) -> Any:
        outcome = function(*(int(x) if isinstance(x, Size) else x for x in operands))
        formula = Formula(function, *(getattr(x, "formula", x) for x in operands))
        depth = 1 + max(getattr(x, "depth", 0) for x in operands)
        if type(outcome) is int and depth < _MAX_DEPTH:
            return self.size(outcome, formula, depth)
        if (site := self.locate()) is not None:
            self.conditions.append(SizeCondition(formula, outcome, site))
        return outcome

    def read(self, value: Value, name: str, arguments: list[Any], result: Any) -> Any:
        """The result of `shape`, `size` or `numel`, as `Size`s."""
        sizes = [self.size(n, Dimension(value, axis)) for axis, n in enumerate(value.shape)]
        if name == "numel":
            return math.prod(sizes)
        if isinstance(result, torch.Size):
            return torch.Size(sizes)
        return sizes[arguments[0]]
