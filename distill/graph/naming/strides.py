"""How many frames of the input make one position of a variable, from the ops in between."""

import re
from fractions import Fraction
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from distill.graph import operators
from distill.graph.naming import axes, steps
from distill.graph.program import Body, Op, Value
from distill.layout import Framing

_POOL = re.compile(r"(avg|max|lp)_pool([123])d(?:_with_indices)?")
_RESIZES = re.compile(r"adaptive_.*|interpolate")
_RESHAPES = axes.RESHAPES | {"flatten", "unflatten"}
# A slice that starts no later drops edge frames or class tokens. A later one is another stretch.
_LATEST_START = 8
_SAME = Fraction(1)

_producers: WeakKeyDictionary[Body, dict[int, int]] = WeakKeyDictionary()


def _made_at(value: Value) -> int:
    """The place in its body of the op that made a value; -1 for an input or a stored tensor."""
    body = value.body
    if body is None:
        return -1
    if body not in _producers:  # by numbers, since a value would keep its body alive
        ops = ((place, op) for place, op in enumerate(body.steps) if isinstance(op, Op))
        _producers[body] = {id(x): place for place, op in ops for x in (*op.results, *op.layers)}
    return _producers[body].get(id(value), -1)


def producer(value: Value) -> Op | None:
    """The op that made a value; for an inner layer of a stock RNN, that RNN."""
    place = _made_at(value)
    op = None if value.body is None or place < 0 else value.body.steps[place]
    return op if isinstance(op, Op) else None


def _on_axis(setting: Any, index: int) -> Any:
    """A layer's stride or the like on one axis, from one number or one for each last axis."""
    if isinstance(setting, tuple | list):
        return setting[index if len(setting) > 1 else 0] if setting else None
    return setting


def _convolution(op: Op, index: int) -> tuple[Fraction, int]:
    stride = _on_axis(op.argument(3, "stride", 1), index)
    if "transpose" in op.name:
        return Fraction(1, stride), 1
    padding = _on_axis(op.argument(4, "padding", 0), index)
    dilation = _on_axis(op.argument(5, "dilation", 1), index)
    span = dilation * (op.reads[1].shape[index] - 1) + 1
    if isinstance(padding, str):
        return Fraction(stride), 1 if padding == "same" else span
    return Fraction(stride), span - 2 * padding


def _pool(op: Op, kind: str, index: int) -> tuple[Fraction, int]:
    first = 2 if kind == "lp" else 1
    kernel = _on_axis(op.argument(first, "kernel_size"), index)
    stride = _on_axis(op.argument(first + 1, "stride"), index) or kernel
    padding = 0 if kind == "lp" else _on_axis(op.argument(3, "padding", 0), index)
    dilation = _on_axis(op.argument(4, "dilation", 1), index) if kind == "max" else 1
    rounds_up = op.argument(5 if kind == "max" else 4, "ceil_mode", False)
    needs = dilation * (kernel - 1) + 1 - 2 * padding
    return Fraction(stride), needs - (stride - 1) if rounds_up else needs


def _slice(op: Op, source: Value, axis: int) -> tuple[Fraction, int] | None:
    if op.name == "narrow":
        part: Any = slice(op.argument(2, "start"), None)
    else:
        part = dict(steps.indexed_axes(op, source)).get(axis, slice(None))
    if type(part) is not slice or not all(
        bound is None or type(bound) is int for bound in (part.start, part.stop, part.step)
    ):
        return None
    start, cut_off = part.start or 0, -min(part.stop or 0, 0)
    return (Fraction(part.step or 1), start + 1 + cut_off) if 0 <= start <= _LATEST_START else None


def _window(op: Op, source: Value, axis: int, size: int) -> tuple[Fraction, int] | None:
    """An op's stride on an axis, and how many frames it needs to give one. None if unknown."""
    length, index = source.shape[axis], axis - len(source.shape)
    if (match := axes.CONVOLUTION.fullmatch(op.name)) and -index <= int(match[1]):
        return _convolution(op, index)
    if (match := _POOL.fullmatch(op.name)) and -index <= int(match[2]):
        return _pool(op, match[1], index)
    if op.name == "getitem" or (op.name == "narrow" and size != length):
        return _slice(op, source, axis)
    if op.name == "unfold" and len(op.args) == 4 and op.args[1] in (axis, index):
        return Fraction(op.args[3]), op.args[2]
    if op.name == "stft":
        width = op.argument(1, "n_fft")
        hop = op.argument(2, "hop_length") or width // 4
        return Fraction(hop), 0 if op.argument(5, "center", True) else width
    if op.name == "interpolate" and axis > 1 and (factor := op.kwargs.get("scale_factor")):
        return 1 / Fraction(_on_axis(factor, index)).limit_denominator(64), 1
    if size == length:
        return _SAME, 1
    if op.name == "repeat_interleave" and len(op.reads) == 1:
        return Fraction(length, size), 1
    if op.name in _RESHAPES and length % size == 0:  # frames are stacked
        return Fraction(length, size), length // size
    is_padded = op.name in axes.JOINS and sum(x.shape[axis] == length for x in op.reads) == 1
    if op.name == "pad":
        return _SAME, 1 - (size - length)
    return (_SAME, 1) if is_padded and size - length <= _LATEST_START else None


def earlier_axis(op: Op, result: Value, axis: int) -> tuple[Value, int] | None:
    """The value and the axis that an axis of an op's result comes from."""
    data = [x for x in op.reads if x.meaning.origin is not None and x.dtype is result.dtype]
    data = data or [x for x in op.reads if x.meaning.origin is not None]
    if not data or op.name == "einsum":
        return None
    if result in op.layers:
        output = next(iter(op.results))
        return (data[0], 1 - (output.meaning.batch or 0)) if len(output.shape) == 3 else None
    source = next((x for x in data if x.shape == result.shape), data[0])
    if op.name in axes.JOINS or operators.is_pointwise(op.name):
        # Of a residual sum, the shortcut has fewer ops to follow.
        source = max(data, key=lambda x: (x.shape.numel(), -_made_at(x)))
    if op.name == "stft":
        return (source, len(source.shape) - 1) if axis == len(source.shape) else None
    for candidate in range(len(source.shape)):
        if axes.follow(op, source, candidate, result) == axis:
            return source, candidate
    # Stacked frames and windows keep all the axes before theirs.
    keeps_front = axis < len(source.shape) and source.shape[:axis] == result.shape[:axis]
    return (source, axis) if keeps_front and op.name in _RESHAPES | {"unfold"} else None


def _of_axis(value: Value, axis: int, stride: Fraction, needs: Fraction) -> Framing | None:
    """Follow an axis back to the input. `stride` and `needs` are those of the later ops."""
    while (op := producer(value)) is not None:
        earlier = earlier_axis(op, value, axis)
        if earlier is None or (op.name == "linear" and axis == len(value.shape) - 1):
            return None
        source, source_axis = earlier
        if _RESIZES.fullmatch(op.name) and axis > 1 and not op.kwargs.get("scale_factor"):
            return Framing(None)
        window = _window(op, source, source_axis, value.shape[axis])
        if window is None:
            return None
        if window != (_SAME, 1):
            stride, needs = stride * window[0], (needs - 1) * window[0] + window[1]
        value, axis = source, source_axis
    is_input = value.body is not None and value.body.parent is None and value in value.body.inputs
    return Framing(stride, max(int(needs), 1), value.shape[axis]) if is_input else None


def framing_of(values: list[Value], axis: int, stacked: bool) -> Framing | None:
    """The rate of an axis of one value, or of a loop's steps stacked on axis 1; or None."""
    if not stacked or axis != 1:
        return _of_axis(values[0], axis - 1 if stacked else axis, _SAME, _SAME)
    read = steps.advancing(values)
    gaps = {abs(later.index - earlier.index) for earlier, later in pairwise(read)}
    if len(gaps) != 1 or len(read) != len(values):
        return None
    return _of_axis(read[0].source, read[0].axis, Fraction(gaps.pop()), _SAME)
