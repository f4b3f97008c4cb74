"""Compute again what a recorded value held, if no weight went into it: indices, masks and so on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distill import trees
from distill.graph import operators
from distill.graph.program import Op, Program, Value

# These take only the shape, type or device of the tensor after the first.
_LIKE_THE_SECOND = frozenset({"expand_as", "view_as", "reshape_as", "type_as", "to"})


class Derivation(NamedTuple):
    """The ops that make a value, in order, and whether the inputs' contents go into it."""

    ops: list[Op]
    reads_inputs: bool


def is_blank(op: Op) -> bool:
    """Whether it makes a new tensor, such as `zeros_like`, with nothing of its argument in it."""
    return op.name.endswith("_like") or op.name.startswith("new")


def call_with(op: Op, tensors: Mapping[Value, Tensor]) -> Any:
    """Run a recorded op on other tensors, on the CPU."""

    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return tensors[leaf] if isinstance(leaf, Value) else leaf

    args, keywords = trees.abstract(replaced, (op.args, op.kwargs))
    with torch.no_grad():
        return op.target(*args, **keywords)


def is_repeatable(op: Op) -> bool:
    """Whether it is one of PyTorch's own functions, and draws nothing."""
    is_custom = isinstance(getattr(op.target, "__self__", None), type)  # `Function.apply`
    return not (op.random or op.bodies or is_custom) and operators.is_stock(op.target)


def _contents_read(op: Op) -> list[Value]:
    if is_blank(op):
        return op.reads[1:]
    return op.reads[:1] if op.name in _LIKE_THE_SECOND else op.reads


class OpEvaluator:
    """Computes recorded values again from their ops. `note` must be given each op in turn."""

    def __init__(self, program: Program, inputs: Sequence[Tensor] | None) -> None:
        self._inputs = set(program.body.inputs)
        self._given = dict(zip(program.body.inputs, inputs or (), strict=False))
        self._places: dict[Op, int] = {}
        self._producers: dict[Value, Op] = {}
        self._writers: dict[int, list[Op]] = defaultdict(list)

    def note(self, op: Op) -> None:
        self._places[op] = len(self._places)
        for result in op.results:
            self._producers[result] = op
        for storage in op.writes:
            self._writers[storage].append(op)

    def derivation(self, value: Value) -> Derivation | None:
        """The ops that make a value. None if weights or random draws go into it."""
        ops: set[Op] = set()
        pending, reads_inputs = [value], False
        while pending:
            value = pending.pop()
            makers = list(self._writers.get(value.storage, ()))
            if value in self._producers:
                makers.append(self._producers[value])
            elif value in self._inputs:
                reads_inputs = True
            elif value.stored is None or isinstance(value.stored, nn.Parameter):
                return None
            for op in set(makers) - ops:
                if not is_repeatable(op):
                    return None
                ops.add(op)
                pending += _contents_read(op)
        return Derivation(sorted(ops, key=self._places.__getitem__), reads_inputs)

    def tensor(self, value: Value, derivation: Derivation) -> Tensor | None:
        """Compute a value on the CPU. None if that fails."""
        if derivation.reads_inputs and not self._given:
            return None
        tensors: dict[Value, Tensor] = {}
        try:
            for op in derivation.ops:
                tensors |= {x: self._start(x) for x in op.reads if x not in tensors}
                results = dict(operators.results_of(call_with(op, tensors)))
                tensors |= {result: results[path] for result, path in op.results.items()}
            return (tensors[value] if value in tensors else self._start(value)).cpu()
        except (RuntimeError, TypeError, ValueError, IndexError, KeyError):
            return None

    def _start(self, value: Value) -> Tensor:
        """A copy of an input or a buffer; or a stand-in, where only shape and type are read."""
        tensor = self._given.get(value, value.stored)
        if tensor is None:
            return torch.zeros((), dtype=value.dtype).expand(value.shape)
        return tensor.detach().cpu().clone()
