"""Rules for the ops that compute: pointwise, along some axes, and layers."""

from collections.abc import Callable, Sequence

import torch

from distill.graph import Value
from distill.store.separation.operands import PaddedEntries, SymbolicOp
from distill.store.separation.padding import KeyMask, is_set, is_very_negative, is_zero
from distill.store.separation.shapes import (
    TOKENS,
    Axis,
    Shape,
    across,
    axis_of,
    broadcast,
    is_plain,
    plain,
    require,
)

Rule = Callable[[SymbolicOp], Sequence[Shape | None]]


def _is_very_negative(fill: object) -> bool:
    return isinstance(fill, float) and bool(
        is_very_negative(torch.tensor(fill, dtype=torch.float64))
    )


def _padding_after(call: SymbolicOp) -> PaddedEntries:
    """Follow masks through the ops by which models apply them."""
    op, paddings = call.op, [call.padding(value) for value in call.op.reads]
    if op.name == "add" and not op.kwargs:
        added = (mask for value in op.reads for mask in call.masks(value, is_very_negative))
        return PaddedEntries(negative=(*added, *(mask for x in paddings for mask in x.negative)))
    if op.name == "mul":
        factors = (mask for value in op.reads for mask in call.masks(value, is_zero))
        zero_axis = next((x.zero_axis for x in paddings if x.zero_axis is not None), None)
        inherited = (mask for x in paddings for mask in x.zero)
        return PaddedEntries(zero=(*factors, *inherited), zero_axis=zero_axis)
    if op.name == "masked_fill":
        masks, fill = call.masks(call.op.argument(1, "mask"), is_set), call.op.argument(2, "value")
        if _is_very_negative(fill):
            return PaddedEntries(negative=(*masks, *paddings[0].negative))
        return PaddedEntries(zero=masks) if fill == 0 else PaddedEntries()
    return PaddedEntries()


def pointwise(call: SymbolicOp) -> list[Shape]:
    call.result_padding = _padding_after(call)
    return [broadcast(map(call.shape, call.op.reads))]


def converted(call: SymbolicOp) -> list[Shape]:
    """The rule for a cast, a copy, or dropout that is off. Other operands only give a type."""
    source, result = call.op.reads[0], next(iter(call.op.results))
    require(source.shape == result.shape)
    if source.dtype.is_floating_point == result.dtype.is_floating_point:
        call.result_padding = call.padding(source)
    return [call.first]


def _across(call: SymbolicOp, axes: Sequence[int]) -> list[Shape]:
    call.require_plain_rest()
    return [across(call.first, axes, result.shape) for result in call.op.results]


def along(position: int, default: int | None = None, name: str = "dim") -> Rule:
    """The rule for an op that keeps the rank, and works along the axes that an argument names."""
    return lambda call: _across(call, call.axes(position, name, default))


def on_last(count: int) -> Rule:
    return lambda call: _across(call, range(-count, 0))


def on_each_sample(call: SymbolicOp) -> list[Shape]:
    """The rule for an op that takes its first axis for the batch."""
    return _across(call, range(1, len(call.first)))


def convolution(call: SymbolicOp) -> list[Shape]:
    require(len(call.first) == len(call.op.reads[1].shape))  # else its first axis is no batch
    return on_each_sample(call)


def instance_norm(call: SymbolicOp) -> list[Shape]:
    require(
        call.op.argument(1, "running_mean") is None
        or not call.op.argument(5, "use_input_stats", True)
    )
    return on_each_sample(call)


def batch_norm(call: SymbolicOp) -> list[Shape]:
    is_functional = call.op.target is torch.nn.functional.batch_norm
    require(is_functional and not call.op.argument(5, "training"))
    return _across(call, [1])


def layer_norm(call: SymbolicOp) -> list[Shape]:
    normalized = call.op.argument(1, "normalized_shape")
    return _across(call, range(-(1 if type(normalized) is int else len(normalized)), 0))


def linear(call: SymbolicOp) -> list[Shape]:
    require(call.op.args and call.op.args[0] is call.op.reads[0])
    return _across(call, [-1])


def pad(call: SymbolicOp) -> list[Shape]:
    amounts = list(call.op.argument(1, "pad"))
    return _across(call, [-1 - place // 2 for place, amount in enumerate(amounts) if amount])


def embedding(call: SymbolicOp) -> list[Shape]:
    require(call.op.target is torch.nn.functional.embedding)
    call.require_plain_rest()
    return [(*call.first, axis_of(call.result_sizes[-1:]))]


def softmax(call: SymbolicOp) -> list[Shape]:
    (dim,) = call.axes(1)
    if call.first[dim] != (TOKENS,):
        return _across(call, [dim])
    call.conditions.append((call.padding(call.op.reads[0]).negative, call.first, dim, True))
    call.result_padding = PaddedEntries(zero_axis=dim - len(call.first))
    return [call.first]


def require_zero_padding(call: SymbolicOp, value: Value, axis: int) -> None:
    """Require zeros at the padding, so that a sum over this axis gets nothing from it."""
    shape, padding = call.shape(value), call.padding(value)
    if padding.zero_axis != axis - len(shape):
        masks: tuple[KeyMask, ...] = (*padding.zero, *call.masks(value, is_zero))
        call.conditions.append((masks, shape, axis, False))


def reduction(call: SymbolicOp) -> list[Shape]:
    require(len(call.op.reads) == 1 and type(call.op.argument(1, "dim")) is not bool)
    axes = call.axes(2 if "norm" in call.op.name else 1)
    for axis in axes:
        if call.op.name == "sum" and call.first[axis] == (TOKENS,) and len(axes) == 1:
            require_zero_padding(call, call.op.reads[0], axis)
        else:
            require(is_plain([call.first[axis]]))
    keeps_rank = len(call.result_sizes) == len(call.first)
    kept: list[Axis] = [
        () if place in axes else axis
        for place, axis in enumerate(call.first)
        if keeps_rank or place not in axes
    ]
    return [tuple(kept)] * len(call.op.results)


def extreme(call: SymbolicOp) -> list[Shape]:
    """The rule for `max` and `min`: of two tensors, or along an axis."""
    return pointwise(call) if len(call.op.reads) == 2 else reduction(call)


def cell(call: SymbolicOp) -> list[Shape]:
    states = 2 if call.op.name == "lstm_cell" else 1
    call.require_plain_rest(1 + states)
    shapes = [call.shape(value) for value in call.op.reads[: 1 + states]]
    require(all(len(x) == 2 and x[0] == call.first[0] and is_plain(x[1:]) for x in shapes))
    return shapes[1:]


def recurrent(call: SymbolicOp) -> list[Shape | None]:
    """The rule for a stock RNN. One that runs forwards sees no padding before a sample's end."""
    args = call.op.args
    require(len(args) == 9 and isinstance(args[3], bool))  # it is not packed
    count, (bidirectional, batch_first) = len(call.op.results), args[7:]
    call.require_plain_rest(count)
    samples, time = call.first[:2] if batch_first else call.first[1::-1]
    states = [call.shape(value) for value in call.op.reads[1:count]]
    require(all(x[1] == samples and is_plain(x[::2]) for x in states) and is_plain(call.first[2:]))
    require(is_plain([time]) or (time == (TOKENS,) and not bidirectional))
    output = (*call.first[:2], *plain(call.result_sizes[2:]))
    finals: list[Shape | None] = [x if is_plain([time]) else None for x in states]
    return [output, *finals, *[(samples, time, output[2])] * len(call.op.layers)]
