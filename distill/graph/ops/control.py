"""`torch.cond`, `while_loop`, `scan` and `map`, run as plain Python.

PyTorch's own kernels give wrong gradients in common cases, so these four stand in for them,
in live models and in copied graphs alike. A body takes flat operands, then what it captures
from outer blocks. It returns its flat results and the values tapped inside it.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distill.errors import Unsupported
from distill.graph import private

BodyResult = tuple[Sequence[Any], list[Any]]
BodyFunction = Callable[..., BodyResult]
Captured = Sequence[Sequence[Any]]
_NOTHING = ((), ())


def _fresh(values: Sequence[Any]) -> list[Any]:
    # As in PyTorch, a result never aliases an operand, whichever path was taken.
    return [value.clone() if isinstance(value, Tensor) else value for value in values]


def _stacked(rows: Sequence[Sequence[Any]]) -> list[Tensor | None]:
    if not rows:
        raise Unsupported("scan or map was given zero steps. Give it at least one.")
    return [None if items[0] is None else torch.stack(items) for items in zip(*rows, strict=True)]


def cond(
    predicate: Any,
    if_true: BodyFunction,
    if_false: BodyFunction,
    operands: Sequence[Any],
    captured: Captured = _NOTHING,
) -> BodyResult:
    if predicate:
        results, tapped = if_true(*operands, *captured[0])
    else:
        results, tapped = if_false(*operands, *captured[1])
    return _fresh(results), tapped


def while_loop(
    test: BodyFunction, body: BodyFunction, carry: Sequence[Any], captured: Captured = _NOTHING
) -> BodyResult:
    tapped = []
    while True:
        (continues,), new_taps = test(*carry, *captured[0])
        tapped += new_taps
        if not continues:
            return _fresh(carry), tapped
        carry, new_taps = body(*carry, *captured[1])
        tapped += new_taps


def scan(
    body: BodyFunction, carry: Sequence[Any], xs: Sequence[Tensor], captured: Captured = _NOTHING
) -> BodyResult:
    rows, tapped = [], []
    for row in zip(*(x.unbind(0) for x in xs), strict=True):
        results, new_taps = body(*carry, *row, *captured[0])
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
        tapped += new_taps
    return _fresh(carry) + _stacked(rows), tapped


def map_rows(
    body: BodyFunction, xs: Sequence[Tensor], shared: Sequence[Any], captured: Captured = _NOTHING
) -> BodyResult:
    rows, tapped = [], []
    for row in zip(*(x.unbind(0) for x in xs), strict=True):
        results, new_taps = body(*row, *shared, *captured[0])
        rows.append(results)
        tapped += new_taps
    return _stacked(rows), tapped


RUNNERS: dict[str, Callable[..., BodyResult]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map": map_rows,
}


def control_name(func: Any) -> str | None:
    """The key in `RUNNERS` of a control-flow op; None for any other function."""
    if not private.is_higher_order(func):
        return None
    name = func.name().removesuffix("_impl")
    return name if name in RUNNERS else None


@contextmanager
def intercepting() -> Iterator[None]:
    """Make `torch.compile` a no-op, so that a function mode sees these ops, and hooks fire."""
    with private.nested_cond_operands(), torch.compiler.set_stance("force_eager"):
        yield


def _call_nested(function: Callable[..., Any], structure: Any, *flat: Any) -> Any:
    return function(*private.pytree().tree_unflatten(flat, structure))


@dataclass
class ControlCall:
    """One call of a control-flow op, in the flat form that its runner takes."""

    name: str
    lead: tuple[Any, ...]
    functions: tuple[Callable[..., Any], ...]
    operands: tuple[list[Any], ...]
    # The structure that each function last returned.
    structures: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def unpack(cls, name: str, args: Sequence[Any]) -> "ControlCall":
        if name == "cond":
            flat, structure = private.pytree().tree_flatten(tuple(args[3]))
            branches = tuple(partial(_call_nested, branch, structure) for branch in args[1:3])
            return cls(name, (args[0],), branches, (flat,))
        count = 2 if name == "while_loop" else 1
        operands = [list(group) for group in args[count:]]
        # `while_loop` and `scan` end in extra inputs, which only a traced graph fills.
        if name != "map" and operands.pop():
            raise Unsupported(f"{name} comes from a traced graph. Merge the original model.")
        return cls(name, (), tuple(args[:count]), tuple(operands))

    def body(self, index: int, *operands: Any) -> BodyResult:
        """Call one of the user's functions."""
        results, self.structures[index] = private.pytree().tree_flatten(
            self.functions[index](*operands)
        )
        return results, []

    def run(self, bodies: Sequence[BodyFunction], *lead: Any) -> Sequence[Any]:
        return RUNNERS[self.name](*(lead or self.lead), *bodies, *self.operands)[0]

    def structured(self, results: Sequence[Any]) -> Any:
        """The flat results, in the structure that the user's functions return."""
        if self.name == "while_loop" and 1 not in self.structures:
            structure = inspect.getclosurevars(self.functions[1]).nonlocals.get("in_spec")
            return (
                private.pytree().tree_unflatten(results, structure)[0]
                if structure
                else tuple(results)
            )
        index = 1 if self.name == "while_loop" else next(iter(self.structures))
        return private.pytree().tree_unflatten(results, self.structures[index])
