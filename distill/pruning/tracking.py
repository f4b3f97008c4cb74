"""What the rules work with: the axes of every value, and all that they learn about a program."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from distill import trees
from distill.graph import Op, Size, Value, source_location
from distill.pruning.channels import Axis, ChannelRole, Channels, fixed


class NoRule(Exception):
    """Raised by a rule for a use of its op that it does not cover."""


@dataclass(frozen=True, eq=False)
class KeptCount:
    """A formula's leaf for how many of an axis's indices are kept."""

    axis: Axis


class Equation(NamedTuple):
    """Two formulas that must stay equal, and what it means for the channels if they cannot."""

    left: Any
    right: Any
    trouble: str


class LayerAxes(NamedTuple):
    """The axis that a layer's weight makes, and the one that it sums over."""

    name: str
    made: Axis
    taken: Axis | None
    dense: bool = False


@dataclass
class ChannelFacts:
    """All that the rules learn about one model's channels."""

    channels: Channels = field(default_factory=Channels)
    axes: dict[Value, list[Axis]] = field(default_factory=dict)
    # The axes of each of the model's tensors, by the tensor's id.
    stored: dict[int, list[Axis]] = field(default_factory=dict)
    equations: list[Equation] = field(default_factory=list)
    # Pieces of one axis that must stay equally wide.
    balanced: list[Sequence[Axis]] = field(default_factory=list)
    layers: list[LayerAxes] = field(default_factory=list)
    # For each op that sums products: the operands and axes that it sums over.
    masked: dict[Op, list[tuple[Value, int]]] = field(default_factory=dict)
    # Ops whose results depend on how many channels there are, as a norm's do.
    narrowed: set[Op] = field(default_factory=set)
    # Each op's multiply-adds: sums of products of the sizes of axes.
    costs: dict[Op, list[Sequence[Axis]]] = field(default_factory=dict)
    # The values that no input reaches.
    constant: set[Value] = field(default_factory=set)
    # Results that nothing depends on. Their widths are followed, but maybe not their channels.
    unchecked: set[Value] = field(default_factory=set)


def _sizes_in(arguments: Any) -> Iterable[Size]:
    for leaf in trees.leaves(arguments):
        for part in leaf if isinstance(leaf, torch.Size) else (leaf,):
            if isinstance(part, Size):
                yield part


class Tracker:
    """Follows channels through the ops of one program. Each rule gets it, set to the rule's op."""

    op: Op

    def __init__(self, facts: ChannelFacts, tensor_names: dict[int, str], used: set[Value]) -> None:
        """`tensor_names` names the model's tensors by their ids."""
        self.facts, self.channels, self.used = facts, facts.channels, used
        # The values that `zeros` made.
        self.zeros: set[Value] = set()
        self._tensor_names = tensor_names
        self._followed: set[int] = set()

    def axes(self, value: object) -> list[Axis]:
        """A value's axes. A model's tensor gets new atoms, and any other unknown is frozen."""
        if not isinstance(value, Value):
            raise NoRule
        facts = self.facts
        if value not in facts.axes:
            if id(value.stored) in self._tensor_names:
                if id(value.stored) not in facts.stored:
                    facts.stored[id(value.stored)] = list(map(self.channels.fresh, value.shape))
                facts.axes[value] = facts.stored[id(value.stored)]
            else:
                facts.axes[value] = list(map(fixed, value.shape))
            if value.stored is not None:
                facts.constant.add(value)
        return list(facts.axes[value])

    def begin(self, op: Op) -> None:
        self.op = op
        self._followed.clear()
        for value in op.reads:
            self.axes(value)
        if self.facts.constant.issuperset(op.reads):
            self.facts.constant.update(op.results)

    def end(self) -> None:
        """Finish the op. A size that its rule did not bind is a plain number, and must stay."""
        for size in _sizes_in([self.op.args, self.op.kwargs]):
            if id(size) not in self._followed:
                self.equate(size.formula, int(size), "uses their number as a value")

    @property
    def place(self) -> str:
        return f"{self.op.name} at {source_location(self.op.site)}"

    def argument(self, index: int, *names: str, default: Any = None) -> Any:
        """The op's argument at this position, or else under one of these names."""
        if index < len(self.op.args):
            return self.op.args[index]
        return next((self.op.kwargs[name] for name in names if name in self.op.kwargs), default)

    def varargs(self, start: int, *names: str) -> list[Any]:
        """Arguments that may come one by one or as a sequence, such as the sizes of a view."""
        first = self.argument(start, *names)
        return list(first if isinstance(first, tuple | list) else self.op.args[start:])

    @property
    def input(self) -> Value:
        return self.op.reads[0]

    @property
    def result(self) -> Value:
        if not self.op.results:
            raise NoRule
        return next(iter(self.op.results))

    def dim(self, index: int, default: int | None = None, rank: int = 0) -> int:
        """An argument that names an axis of the input, counted from 0."""
        dim = self.argument(index, "dim", "axis", default=default)
        if not isinstance(dim, int):
            raise NoRule
        return int(dim) % max(rank or len(self.input.shape), 1)

    def set_axes(self, axes: Sequence[Axis], value: Value | None = None) -> None:
        """Set a result's axes; by default, every result's."""
        for result in self.op.results if value is None else (value,):
            if list(map(len, axes)) != list(result.shape):
                raise NoRule
            self.facts.axes[result] = list(axes)

    def tie(self, *axes: Axis) -> Axis:
        if len(set(map(len, axes))) > 1:
            raise NoRule
        return self.channels.tie(*axes)

    def broadcast(self, *operands: Sequence[Axis]) -> list[Axis]:
        """Tie the axes of operands that broadcast together. Returns the result's."""
        tied = []
        for place in range(-max(map(len, operands), default=0), 0):
            column = [axes[place] for axes in operands if len(axes) >= -place]
            tied.append(self.tie(*([axis for axis in column if len(axis) != 1] or column[:1])))
        return tied

    def joined(self, axes: Sequence[Axis]) -> Axis:
        """The axes concatenated into one."""
        if not any(self.channels.free(axis).size for axis in axes):
            return fixed(sum(map(len, axes)))
        return axes[0] if len(axes) == 1 else np.concatenate(axes)

    def freeze(self, axes: Iterable[Axis], why: str = "") -> None:
        """Freeze the axes. `why` follows the op's name and place; without it, none is reported."""
        for axis in axes:
            if self.channels.free(axis).size:
                self.channels.freeze(axis, why and f"{self.place} {why}")

    def fixed(self, sizes: Iterable[int]) -> list[Axis]:
        return list(map(fixed, sizes))

    def give_up(self) -> None:
        """Freeze all that an op without a rule reads and makes."""
        reason = f"{self.place} has no rule"
        for value in self.op.reads:
            for axis in self.axes(value):
                self.channels.freeze(axis, reason)
        for value in self.op.results:
            self.facts.axes[value] = [self.channels.fixed(n, reason) for n in value.shape]

    def equate(self, left: Any, right: Any, why: str) -> None:
        self.facts.equations.append(Equation(left, right, f"{self.place} {why}"))

    def bind_size(self, argument: object, axis: Axis, sign: int = 1) -> None:
        """Require that the argument, times `sign`, stays the size of `axis`."""
        if isinstance(argument, Size):
            self._followed.add(id(argument))
            formula = (argument if sign > 0 else -argument).formula  # type: ignore[attr-defined]
            self.equate(formula, KeptCount(axis), "has a size that cannot follow them")
        elif sign < 0 or not isinstance(argument, int) or argument >= 0:
            self.freeze([axis], "has their number written into the code")

    def new_axis(self, argument: object, size: int) -> Axis:
        """A new axis, whose size the argument sets."""
        axis = self.channels.fresh(size)
        self.bind_size(argument, axis)
        return axis

    def balance(self, pieces: Sequence[Axis]) -> None:
        """Require that the pieces stay equally wide."""
        self.facts.balanced.append(pieces)
        for piece in pieces[1:]:
            self.equate(KeptCount(pieces[0]), KeptCount(piece), "needs pieces of equal width")

    def sums_over(self, value: Value, axis: int) -> None:
        """Note that the op sums over this axis of an operand, so that the check masks it there."""
        self.facts.masked.setdefault(self.op, []).append((value, axis))
        self.channels.mark(self.axes(value)[axis], ChannelRole.READ)

    def mark_narrowed(self) -> None:
        """Note that the op depends on the number of channels, so that the check cuts its inputs."""
        self.facts.narrowed.add(self.op)

    def add_cost(self, *axes: Axis) -> None:
        """Count a multiply-add for each element of these axes."""
        self.facts.costs.setdefault(self.op, []).append(axes)

    def name_of(self, weight: Value) -> str:
        return self._tensor_names.get(id(weight.stored), self.op.scope)

    def add_layer(self, weight: Value, made: Axis, taken: Axis | None, dense: bool = False) -> None:
        name = self.name_of(weight).removesuffix(".weight")
        self.facts.layers.append(LayerAxes(name, made, taken, dense))
