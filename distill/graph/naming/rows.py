"""Find the reshape that flattened a variable's batch and tokens into one axis."""

import math

from distill.graph.naming import axes
from distill.graph.naming.names import Variable
from distill.graph.naming.strides import earlier_axis, producer
from distill.graph.program import Value


def unflattened(variable: Variable) -> Value | None:
    """The value whose leading axes became the variable's first; None if that is a plain batch."""
    value = None if variable.steps else variable.value
    while value is not None and value.shape and (op := producer(value)) is not None:
        source, rows = op.reads[0] if op.reads else value, value.shape[0]
        if op.name in axes.RESHAPES | {"flatten"} and len(source.shape) > len(value.shape):
            merged = source.shape[: len(source.shape) - len(value.shape) + 1]
            if math.prod(merged) == rows and source.shape[len(merged) :] == value.shape[1:]:
                return source
        earlier = earlier_axis(op, value, 0)
        if earlier is None or earlier[1] != 0 or earlier[0].shape[0] != rows:
            return None
        value = earlier[0]
    return None


def batch_axis_of(value: Value) -> int | None:
    """The axis of a value's batch, 0 or 1; None if the ops do not tell."""
    if value.meaning.batch in (0, 1):
        return value.meaning.batch
    inputs = [] if value.body is None else value.body.inputs
    origin = value.meaning.origin
    if origin is None or origin >= len(inputs) or value.shape[0] == value.shape[1]:
        return None
    batch = inputs[origin].shape[inputs[origin].meaning.batch or 0]
    return value.shape.index(batch) if batch in value.shape[:2] else None
