"""Follow the axis of channels or features from op to op.

Shapes alone cannot tell `[batch, channels, time]` from `[batch, time, features]`, and an
adapter on the wrong axis would train without complaint.
"""

import re

from distill.graph.program import Op, Value

_CONVOLUTION = re.compile(r"conv(?:_transpose)?([123])d")
_FEATURES_LAST = ("linear", "embedding", "lstm", "gru", "rnn_", "multi_head_attention")
_MIXES_AXES = frozenset({"matmul", "bmm", "mm", "einsum", "baddbmm", "addmm", "tensordot"})
_RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as"})
_PERMUTES = frozenset({"permute", "transpose", "swapaxes", "movedim", "moveaxis", "t", "T", "mT"})


def _permutation(op: Op, rank: int) -> list[int]:
    """The source axis of each result axis, or nothing if the arguments are unusual."""
    given = [*op.args[1:], *op.kwargs.values()]
    if op.name == "permute" and len(given) == 1 and isinstance(given[0], (tuple, list)):
        given = list(given[0])
    if not all(isinstance(axis, int) for axis in given):
        return []
    axes, order = [axis % rank for axis in given], list(range(rank))
    if op.name == "permute":
        return axes
    if op.name in ("t", "T"):
        return order[::-1]
    first, second = axes or (rank - 2, rank - 1)
    if op.name.startswith("move"):
        order.insert(second, order.pop(first))
    else:
        order[first], order[second] = second, first
    return order


def feature_axis(op: Op, result: Value) -> int | None:
    rank = len(result.shape)
    if convolution := _CONVOLUTION.fullmatch(op.name):
        return rank - 1 - int(convolution[1])
    if op.name.startswith(_FEATURES_LAST):
        return rank - 1
    source = next((value for value in op.reads if value.axis is not None), None)
    if source is None or source.axis is None or op.name in _MIXES_AXES:
        return None
    axis = source.axis
    if op.name in _PERMUTES:
        order = _permutation(op, rank)
        return order.index(axis) if axis in order else None
    if rank == len(source.shape) and op.name not in _RESHAPES:
        return axis
    tail = len(source.shape) - axis
    kept_from_front = result.shape[: axis + 1] == source.shape[: axis + 1]
    kept_from_back = result.shape[-tail:] == source.shape[axis:]
    if kept_from_front == kept_from_back:
        return axis if kept_from_front and axis == rank - tail else None
    return axis if kept_from_front else rank - tail
