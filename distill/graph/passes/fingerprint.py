"""A hash of what some ops compute, which is the same in every process."""

from collections.abc import Iterable
from typing import Any

import xxhash
from torch import Tensor

from distill import trees
from distill.graph import operators
from distill.graph.program import Body, Op, Value


class Fingerprint:
    """A running hash of ops. Values are known by the order in which they first appear."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        self._hash = xxhash.xxh3_128()
        # The parameters and other lasting tensors that the ops read. Their contents are not hashed.
        self.weights: list[Tensor] = []

    def _text(self, item: Any) -> str:
        if isinstance(item, Value):
            if item not in self._numbers:
                self._numbers[item] = len(self._numbers)
                if item.stored is not None:
                    self.weights.append(item.stored)
            return f"%{self._numbers[item]}:{item.dtype}:{item.stored is not None}"
        if isinstance(item, Body):
            self.add("body", item.inputs)
            self.add_ops(step for step in item.steps if isinstance(step, Op))
            return self._text(item.outputs)
        if (parts := trees.parts_of(item)) is None:
            return repr(item)
        listed = ", ".join(f"{key}={self._text(part)}" for key, part in parts.items())
        return f"{type(item).__name__}({listed})"

    def add(self, *items: Any) -> None:
        """Hash anything else that bears on the result: values, or what has an exact `repr`."""
        self._hash.update(self._text(items).encode())

    def add_op(self, op: Op, arguments: Any = None) -> None:
        """Hash an op. `arguments` replace its own, where those hold sizes that do not matter."""
        target = getattr(op.target, "__module__", None), operators.raw_name(op.target)
        hashed = (op.args, op.kwargs) if arguments is None else arguments
        results = [*op.results, *op.results.values(), *op.layers, *op.parts.values()]
        self.add(target, hashed, op.context, op.guard, results)

    def add_ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.add_op(op)

    def digest(self) -> bytes:
        return self._hash.digest()
