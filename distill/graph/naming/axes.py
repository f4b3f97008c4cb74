"""Follow one axis from an op's argument to its result.

Shapes alone cannot tell `[batch, channels, time]` from `[batch, time, features]`, and an
adapter on the wrong axis would train without complaint.
"""

import re
from itertools import islice
from numbers import Integral
from types import EllipsisType
from typing import Any

from torch import nn

from distill.graph.program import Op, Value

CONVOLUTION = re.compile(r"conv(?:_transpose)?([123])d")
PRODUCTS = frozenset({"matmul", "bmm", "mm", "einsum", "baddbmm", "addmm", "tensordot"})
RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as"})
JOINS = frozenset({"cat", "concat", "concatenate"})
_FEATURES_LAST = ("linear", "embedding", "lstm", "gru", "rnn_", "multi_head_attention")
_CHANNELS_FIRST = frozenset({"batch_norm", "group_norm", "instance_norm"})
PERMUTES = frozenset("permute transpose swapaxes swapdims movedim moveaxis t T mT".split())


def _permutation(op: Op, rank: int) -> list[int]:
    """The source axis of each result axis, or nothing if the arguments are unusual."""
    dims = [*op.args[1:], *op.kwargs.values()]
    if op.name == "permute" and len(dims) == 1 and isinstance(dims[0], (tuple, list)):
        dims = list(dims[0])
    if not all(isinstance(axis, int) for axis in dims):
        return []
    axes, order = [axis % rank for axis in dims], list(range(rank))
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


def index_of(op: Op) -> tuple[Any, ...]:
    """The parts of the subscript in `x[...]`."""
    return op.args[1] if type(op.args[1]) is tuple else op.args[1:2]


def has_tensor_index(op: Op) -> bool:
    """Whether `x[...]` takes tensors, arrays or lists, and not only numbers and slices."""
    index = index_of(op)
    return not all(isinstance(part, Integral | slice | EllipsisType | None) for part in index)


def is_pick(op: Op) -> bool:
    """Whether it is `unbind`, `select` or plain indexing."""
    if op.name == "getitem":
        return not has_tensor_index(op)
    return op.name in ("select", "unbind") and type(op.argument(1, "dim", 0)) is int


def _after_pick(op: Op, source: Value, axis: int) -> int | None:
    """Where an axis is after a pick; None if that takes it away."""
    rank = len(source.shape)
    if op.name != "getitem":
        taken = op.argument(1, "dim", 0) % rank
        return None if axis == taken else axis - int(axis > taken)
    index = index_of(op)
    spanned = rank - sum(part is not None and part is not Ellipsis for part in index)
    source_axes, result_axes = iter(range(rank)), list[int | None]()
    for part in index:
        if part is None:
            result_axes.append(None)
        elif part is Ellipsis:
            result_axes += islice(source_axes, spanned)
        elif type(part) is slice:
            result_axes.append(next(source_axes, None))
        else:
            next(source_axes, None)
    result_axes += source_axes
    return result_axes.index(axis) if axis in result_axes else None


def follow(op: Op, source: Value, axis: int | None, result: Value) -> int | None:
    """Where `axis` of `source` is in `result`; None if it is gone or that is not sure."""
    rank = len(result.shape)
    if axis is None or not rank:
        return None
    if op.name in PERMUTES:
        order = _permutation(op, rank)
        return order.index(axis) if axis in order else None
    if is_pick(op) and source is op.reads[0]:
        return _after_pick(op, source, axis)
    if op.name == "rot90" and op.argument(1, "k", 1) % 2:
        first, second = (int(dim) % rank for dim in op.argument(2, "dims", (0, 1)))
        return {first: second, second: first}.get(axis, axis)
    if op.name in ("stack", "unsqueeze") and type(new := op.argument(1, "dim", 0)) is int:
        return axis + (new % rank <= axis)
    if rank == len(source.shape) and op.name not in RESHAPES:
        return axis
    tail = len(source.shape) - axis
    kept_from_front = result.shape[: axis + 1] == source.shape[: axis + 1]
    kept_from_back = result.shape[-tail:] == source.shape[axis:]
    if kept_from_front == kept_from_back:
        return axis if kept_from_front and axis == rank - tail else None
    return axis if kept_from_front else rank - tail


def is_fixed(value: Value) -> bool:
    """Whether it is a buffer, or is made from buffers and numbers alone."""
    if value.stored is None:
        return value.meaning.fixed
    return not isinstance(value.stored, nn.Parameter)


def _by_fixed_square(op: Op) -> bool:
    """Whether it is a product with a constant matrix, which may as well run over positions."""
    if len(op.reads) != 2 or not (op.name == "linear" or op.name in PRODUCTS):
        return False
    matrix = op.reads[1]
    is_square = len(matrix.shape) > 1 and matrix.shape[-1] == matrix.shape[-2]
    return is_square and is_fixed(matrix)


def feature_axis(op: Op, result: Value) -> int | None:
    """The axis of a result's channels or features; None if the op does not tell."""
    rank = len(result.shape)
    if _by_fixed_square(op):
        keeps_axes = op.name not in ("einsum", "tensordot")
        return follow(op, op.reads[0], op.reads[0].meaning.features, result) if keeps_axes else None
    if convolution := CONVOLUTION.fullmatch(op.name):
        return rank - 1 - int(convolution[1])
    if op.name.startswith(_FEATURES_LAST):
        return rank - 1
    if op.name in PRODUCTS:
        by_weights = op.name != "einsum" and op.reads[-1].meaning.origin is None
        return rank - 1 if by_weights and rank > 1 else None
    source = next((value for value in op.reads if value.meaning.features is not None), None)
    if source is not None:
        return follow(op, source, source.meaning.features, result)
    if op.name in ("layer_norm", "rms_norm") and op.argument(1, "normalized_shape") in (
        (result.shape[-1],),
        [result.shape[-1]],
    ):
        return rank - 1
    return 1 if op.name in _CHANNELS_FIRST else None
