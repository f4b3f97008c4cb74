"""Rules for the ops that only move, pick or join entries."""

from typing import Any

import torch

from distill import trees
from distill.graph import Value, values_in
from distill.store.separation.operands import SymbolicOp
from distill.store.separation.shapes import (
    BATCH,
    TOKENS,
    Axis,
    Shape,
    axis_of,
    broadcast,
    is_plain,
    require,
)


def reshape(call: SymbolicOp) -> list[Shape]:
    call.arguments = call.op.reads[0]
    return [call.sizes.regrouped(call.first, call.result_sizes)]


def permute(call: SymbolicOp) -> list[Shape]:
    """The rule for permutations, found by running the op on axes that all differ in size."""
    require(len(call.op.reads) == 1 and call.op.args)
    probe = torch.empty(list(range(2, len(call.first) + 2)), device="meta")
    moved = call.op.target(probe, *call.op.args[1:], **call.op.kwargs)
    return [tuple(call.first[size - 2] for size in moved.shape)]


def expand(call: SymbolicOp) -> list[Shape]:
    """The rule for `expand` and `repeat`. One copy for each sample gets the batch's symbol."""
    sizes, result = call.result_sizes, list[Axis]()
    source = ((),) * (len(sizes) - len(call.first)) + call.first
    was = [1] * (len(sizes) - len(call.first)) + list(call.op.reads[0].shape)
    has_batch = any(BATCH in axis for axis in source)
    like = call.shape(call.op.reads[1]) if call.op.name == "expand_as" else None
    for place, (axis, old, new) in enumerate(zip(source, was, sizes, strict=True)):
        if not axis and like is not None:
            result.append(like[place])
        elif not axis and new == call.sizes.batch and not has_batch and (new > 1 or not place):
            result.append((BATCH,))
            has_batch = True
        else:
            require(old == new or is_plain([axis]))
            result.append(axis if old == new else axis_of([new]))
    call.arguments = call.op.reads[0]
    return [tuple(result)]


def filled_like(call: SymbolicOp) -> list[Shape]:
    """The rule for `zeros_like` and its kind."""
    require(len(call.op.reads) == 1)
    return [call.first]


def new_filled(call: SymbolicOp) -> list[Shape]:
    """The rule for `new_zeros` and its kind. All entries are equal, so any guess is right."""
    require(len(call.op.reads) == 1)
    fill = call.op.argument(2, "fill_value") if call.op.name == "new_full" else None
    call.arguments = (repr(fill),)
    return [call.sizes.guess(call.result_sizes)]


def concatenate(call: SymbolicOp) -> list[Shape]:
    parts = [call.shape(x) for x in values_in(call.op.argument(0, "tensors")) if x.shape != (0,)]
    rank, dim = len(call.result_sizes), call.op.argument(1, "dim", 0)
    require(parts and type(dim) is int)
    dim %= rank
    if call.op.name == "stack":
        parts = [(*shape[:dim], (), *shape[dim:]) for shape in parts]
    elif len(parts) == 1:
        return parts
    require(len({(*shape[:dim], *shape[dim + 1 :]) for shape in parts}) == 1)
    require(is_plain(shape[dim] for shape in parts))
    return [(*parts[0][:dim], axis_of([call.result_sizes[dim]]), *parts[0][dim + 1 :])]


def drop_axis(call: SymbolicOp) -> list[Shape]:
    """The rule for `unbind` and `select`. Every sample has a first token."""
    (dim,) = call.axes(1, default=0)
    is_first_token = call.first[dim] == (TOKENS,) and call.op.argument(2, "index") == 0
    require(len(call.op.reads) == 1 and (is_first_token or is_plain([call.first[dim]])))
    return [call.first[:dim] + call.first[dim + 1 :]] * len(call.op.results)


def _sliced(call: SymbolicOp, axis: Axis, size: int, part: slice) -> tuple[Axis, Any]:
    """The axis after a slice, and the slice as the fingerprint takes it."""
    require(not values_in(part))
    start, stop, step = part.indices(size)
    is_prefix = (start, step) == (0, 1)
    if (
        is_plain([axis])
        and is_prefix
        and part.stop == call.sizes.tokens is not None
        and stop == part.stop
    ):
        return (TOKENS,), TOKENS  # the first rows of a table of positions
    if is_prefix and stop == size:
        return axis, slice(None)
    require(is_plain([axis]))
    return axis_of([len(range(start, stop, step))]), part


def _subscripted(call: SymbolicOp) -> tuple[Shape, list[Any]]:
    source, index = call.op.args[:2]
    parts = list(index) if type(index) is tuple else [index]
    lists = [part for part in parts if isinstance(part, Value | list)]
    require(len(lists) < 2 and not (lists and any(type(part) is int for part in parts)))
    used = sum(part is not None and part is not Ellipsis for part in parts)
    end = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[end : end + 1] = [slice(None)] * (len(source.shape) - used)
    axes, result, written = iter(zip(call.first, source.shape, strict=True)), list[Axis](), []
    for part in parts:
        axis, size = ((), 1) if part is None else next(axes)
        if part is None:
            result.append(())
        elif type(part) is slice:
            axis, part = _sliced(call, axis, size, part)
            result.append(axis)
        else:
            require(is_plain([axis]) or (axis == (TOKENS,) and type(part) is int and part == 0))
            if isinstance(part, Value):
                require(part.dtype in (torch.int32, torch.int64))
                result += call.shape(part)
            elif type(part) is not int:
                require(type(part) is list and all(type(x) is int for x in part))
                result.append(axis_of([len(part)]))
        written.append(part)
    return tuple(result), written


def getitem(call: SymbolicOp) -> list[Shape]:
    shape, index = _subscripted(call)
    call.arguments = call.op.args[0], index
    return [shape]


def setitem(call: SymbolicOp) -> list[Shape]:
    (shape, index), written = _subscripted(call), call.op.args[2]
    require(TOKENS not in index and all(is_plain(call.shape(x)) for x in values_in(index)))
    require(broadcast([shape, *map(call.shape, values_in(written))]) == shape)
    require(isinstance(written, Value) or trees.is_plain(written))
    call.arguments = call.op.args[0], index, written
    return []
