"""Follow the order of each value's positions through a recorded run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import count

import torch
from torch import Tensor

from distill.graph import operators
from distill.graph.naming import axes, steps
from distill.graph.naming.evaluator import OpEvaluator, is_blank, is_repeatable
from distill.graph.naming.moves import OrderProbe, keeps_order
from distill.graph.naming.strides import producer
from distill.graph.ops import attention, recurrent
from distill.graph.program import Op, Program, SequenceSlice, Value, values_in
from distill.layout import Order

# After these, an axis that cannot be followed is still in there.
_HIDE_AXES = axes.RESHAPES | {"flatten", "unflatten", "einsum", "pack_padded_sequence"}
# These join on an axis of their own.
_JOINED_AXIS = {"vstack": 0, "row_stack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}
_JOINS = axes.JOINS | {"stack", *_JOINED_AXIS}
# The results of these are in the order of their first argument.
_FOLLOW_THE_FIRST = axes.PRODUCTS | attention.KERNELS | recurrent.RNN_KERNELS


def _resized(order: Order, axis: int, size: int) -> Order:
    """An order after a stride or a crop. A reversal stays one; any other becomes unknown."""
    if size == order.size:
        return order._replace(axis=axis)
    places = (tuple(range(size - 1, -1, -1)),) if order.is_reversed else None
    return order._replace(axis=axis, size=size, places=places)


def _located(order: Order, result: Value) -> Order:
    """Put a hidden order on the one axis of positions that has its size, if there is one."""
    taken = result.meaning.batch, result.meaning.features
    fitting = [x for x, size in enumerate(result.shape) if size == order.size and x not in taken]
    return order._replace(axis=fitting[0] if len(fitting) == 1 and len(result.shape) > 2 else None)


def _carried(op: Op, source: Value, result: Value) -> list[Order]:
    """The source's orders after an op that changes none."""
    orders, meaning = [], source.meaning
    for order in meaning.orders:
        if op.name in axes.PRODUCTS and order.axis == len(source.shape) - 1:
            continue
        axis = None if op.name == "einsum" else axes.follow(op, source, order.axis, result)
        if axis is not None:
            orders.append(_resized(order, axis, result.shape[axis]))
        elif op.name == "pad_packed_sequence" and len(result.shape) > 1:
            # It ends with the longest sample.
            axis = 1 - (result.meaning.batch or 0)
            places = order.places and tuple(row[: result.shape[axis]] for row in order.places)
            orders.append(order._replace(axis=axis, size=result.shape[axis], places=places))
        elif op.name in _HIDE_AXES:
            if order.axis is None or order.axis != meaning.batch:
                orders.append(_located(order, result))
        elif order.axis is None and len(result.shape) >= len(source.shape):
            orders.append(_located(order, result))
        elif not axes.is_pick(op) and len(result.shape) > 2 and order.size in result.shape[1:]:
            orders.append(_located(order, result))  # equal sizes hide which axis went
    return orders


def _unknown(orders: Iterable[Order], op: Op) -> list[Order]:
    return [order._replace(places=None, ops=(*order.ops, op.name)) for order in orders]


def _assign(value: Value, orders: Iterable[Order]) -> None:
    """Set a value's orders, less those that are the input's or lie on its features."""
    features = value.meaning.features
    value.meaning.orders = tuple(
        order
        for order in orders
        if order.size > 1 and not order.is_kept and (order.axis is None or order.axis != features)
    )


class _OrderTracker:
    """Carries orders and steps from each op's arguments to its results."""

    def __init__(self, program: Program, inputs: Sequence[Tensor] | None) -> None:
        self.evaluator = OpEvaluator(program, inputs)
        self._loops, self._clock = program.loops, count(1)
        self._blanks: set[Value] = set()
        # What was cut out of a sequence outside any loop, and so is no step.
        self._pieces: dict[Value, SequenceSlice] = {}
        # For each axis of a tensor that is filled step by step: what was written at each index.
        self._filled: dict[Value, dict[int, dict[int, Value]]] = defaultdict(dict)

    def follow(self, op: Op) -> None:
        data = [x for x in op.reads if x.meaning.origin is not None and x not in self._blanks]
        if is_blank(op) or (op.reads and not data and not self._blanks.isdisjoint(op.reads)):
            self._blanks.update(op.results)
        elif op.name == "setitem":
            self._write(op, op.args[2])
        elif data and op.results:
            self._compute(op, data)
            view = producer(op.reads[0]) if op.writes and len(op.reads) == 2 else None
            if view is not None and view.name == "getitem" and axes.is_pick(view):
                self._write(view, op.reads[1])  # as in `out[:, t].copy_(state)`
        for body in op.bodies:
            for value in body.inputs:
                self._enter(op, value)
        self.evaluator.note(op)

    @staticmethod
    def _enter(op: Op, value: Value) -> None:
        """Describe a control-flow body's input: an operand, or a slice of one along axis 0."""
        for operand in op.reads:
            if operand.shape == value.shape:
                value.meaning.orders = operand.meaning.orders
            elif operand.shape[1:] == value.shape:
                value.meaning.step = SequenceSlice(operand, 0, 0, is_scanned=True)

    def settle(self, values: Iterable[Value]) -> None:
        """Give the tensors that were filled step by step the order of what they now hold."""
        for target in [value for value in values if value in self._filled]:
            for axis, written in self._filled[target].items():
                read = steps.advancing([written[index] for index in sorted(written)])
                if read:
                    order = steps.order_of(read, [x.index for x in read], axis, "setitem")
                    self._replace(target, axis, order and _resized(order, axis, target.shape[axis]))

    def finish(self) -> None:
        self.settle(list(self._filled))

    @staticmethod
    def _replace(value: Value, axis: int | None, order: Order | None) -> None:
        others = [x for x in value.meaning.orders if x.axis != axis]
        _assign(value, others if order is None else [*others, order])

    def _compute(self, op: Op, data: list[Value]) -> None:
        if self._filled:
            self.settle(data)
        step = self._last_read(data)
        is_ordered = any(value.meaning.orders for value in data)
        for result, path in op.results.items():
            result.meaning.step, result.meaning.orders = step, ()
            if is_ordered and not (op.name in recurrent.RNN_KERNELS and path != (0,)):
                _assign(result, self._inherited(op, data, result))
        if op.name in _JOINS:
            self._join(op)
        elif not keeps_order(op):
            self._probe(op)
        elif (op.name in steps.CUTS or op.name in steps.PICKS) and len(op.reads[0].shape) > 1:
            self._pick(op, op.reads[0])
        if op.layers or op.parts:
            self._describe_fused(op)

    def _last_read(self, data: list[Value]) -> SequenceSlice | None:
        """Of the steps that went into an op, the one whose first use came last."""
        read = [value.meaning.step for value in data if value.meaning.step is not None]
        for step in read:
            if not step.first_use:
                outer = step.within.first_use if step.within else ()
                step.first_use = (*outer, next(self._clock))
        return max(read, key=lambda step: step.first_use, default=None)

    @staticmethod
    def _inherited(op: Op, data: list[Value], result: Value) -> list[Order]:
        """The orders that a result takes over from the op's arguments."""
        if op.name in _FOLLOW_THE_FIRST:
            return _carried(op, data[0], result)
        if op.name in _JOINS:
            peers = data
        else:
            peers = [x for x in data if x.shape == result.shape and x.dtype is result.dtype]
        if op.name == "copy":
            peers = data[-1:]
        elif peers is not data and not (operators.is_pointwise(op.name) or op.name == "where"):
            peers = data[:1]
        peers = peers or [max(data, key=lambda value: value.shape.numel())]
        options = [_carried(op, peer, result) for peer in peers]
        # What is added to, or set beside, a sequence in the input's order is in that order.
        orders = []
        for order in options[0]:
            same_axis = [[x for x in option if x.axis == order.axis] for option in options]
            if all(same_axis):
                agree = all(alike[0].places == order.places for alike in same_axis)
                orders += [order] if agree else _unknown([order], op)
        if op.name == "where" and len(options) > 1 and options[0] != options[-1]:  # takes either
            return _unknown(options[0] or options[-1], op)
        is_opaque = not is_repeatable(op) and not op.bodies and not keeps_order(op)
        return _unknown(orders, op) if is_opaque or op.name == "pad_sequence" else orders

    def _probe(self, op: Op) -> None:
        """Find the orders after an op that may move positions, by running it."""
        probe = OrderProbe.of(op, self.evaluator)
        moves = [] if probe is None else probe.moves()
        if probe is None or not moves:
            return
        source, orders = probe.source, []
        for axis, outcome in moves:
            if isinstance(outcome, int):
                self._note_step(op, source, probe.result, axis, outcome)
            elif not _only_regroups(source, axis, outcome):
                orders.append(outcome)
        hidden = [order for order in source.meaning.orders if order.axis is None]
        if hidden:  # any of the axes may be the hidden one
            orders = _unknown([x for x in orders if not x.is_kept] + hidden, op)
        _assign(probe.result, orders)

    def _pick(self, op: Op, source: Value) -> None:
        if op.name in steps.PICKS:
            if (picked := steps.picked(op, source)) is not None:
                self._note_step(op, source, next(iter(op.results)), *picked)
        elif (pieces := steps.cut(op, source)) is not None:
            for result, start in zip(op.results, pieces[1], strict=True):
                self._note_step(op, source, result, pieces[0], start)

    def _note_step(self, op: Op, source: Value, result: Value, axis: int, index: int) -> None:
        if axis == source.meaning.features:
            return
        step = SequenceSlice(source, axis, index, within=source.meaning.step)
        if op.name in steps.CUTS or self._loops.over_steps(op.site):
            result.meaning.step = step
        if len(result.shape) == len(source.shape):
            self._pieces[result] = step

    def _join(self, op: Op) -> None:
        """Give steps or pieces that are put together the order of the list that held them."""
        parts, result = values_in(op.argument(0, "tensors")), next(iter(op.results))
        dim = op.argument(1, "dim", _JOINED_AXIS.get(op.name, 0))
        if type(dim) is not int or (axis := dim % len(result.shape)) == result.meaning.features:
            return
        pieces = [self._pieces[part] for part in parts if part in self._pieces]
        is_recut = op.name != "stack" and len(pieces) == len(parts)
        if is_recut and len({(piece.source, piece.axis) for piece in pieces}) == 1:
            read: Sequence[SequenceSlice] = pieces if pieces[0].axis == axis else ()
        else:
            read = steps.advancing(parts)
        if len(read) < 2:
            return
        widths = [1 if op.name == "stack" else part.shape[axis] for part in parts[-len(read) :]]
        if not is_recut and len(parts) == 2 and max(widths) > 1:
            return  # a step and a state, side by side
        indices = [x.index + n for x, width in zip(read, widths, strict=True) for n in range(width)]
        order = steps.order_of(read, indices, axis, op.name)
        self._replace(result, axis, order and _resized(order, axis, result.shape[axis]))
        result.meaning.step = read[0].within

    def _write(self, op: Op, written: object) -> None:
        """Note a write into a tensor. `op` is the indexing of that tensor."""
        target = op.reads[0]
        if not isinstance(written, Value) or None in (x.meaning.origin for x in (target, written)):
            return
        self._blanks.discard(target)
        self.settle([written])
        if not keeps_order(op):
            self._probe(op)
            return
        picked = steps.picked(op, target)
        if picked is not None and self._last_read([written]) is not None:
            self._filled[target].setdefault(picked[0], {})[picked[1]] = written
        if picked is None and written.shape == target.shape:
            target.meaning.orders = ()
        # The written axes are the target's that no integer indexes.
        dropped = [axis for axis, part in steps.indexed_axes(op, target) if type(part) is int]
        remaining = [axis for axis in range(len(target.shape)) if axis not in dropped]
        for order in written.meaning.orders:
            axis = None if order.axis is None else remaining[order.axis - len(written.shape)]
            if picked is not None and picked[0] != written.meaning.features:
                (order,) = _unknown([order], op)  # it fills only a part
            size = order.size if axis is None else target.shape[axis]
            self._replace(target, axis, order._replace(axis=axis, size=size))

    def _describe_fused(self, op: Op) -> None:
        """Give the variables inside a fused op the order of what that op reads."""
        meaning = next(iter(op.results)).meaning
        in_time = [x for x in meaning.orders if x.axis is None or x.axis != meaning.batch]
        for layer in op.layers:
            _assign(layer, [_resized(order, 1, layer.shape[1]) for order in in_time[:1]])
        for name, operand in zip(("query", "key", "value"), op.reads, strict=False):
            if name in op.parts:
                orders = (x for x in operand.meaning.orders if x.axis != len(operand.shape) - 1)
                _assign(op.parts[name], [_located(x, op.parts[name]) for x in orders])


def _only_regroups(source: Value, axis: int, order: Order) -> bool:
    """Whether a move sorts a batch, routes tokens to experts or drops padding. Those are undone."""
    if not order.data_dependent_moves:
        return False
    if len(source.shape) == 2 and axis == 0:
        return order.is_arbitrary or order._replace(data_dependent_moves=0).is_kept
    return axis == source.meaning.batch


def follow_orders(program: Program, inputs: Sequence[Tensor] | None = None) -> None:
    """Fill in each meaning's `orders` and `step`.

    Without the run's `inputs`, an order that depends on their contents is not known.
    """
    tracker = _OrderTracker(program, inputs)
    with torch.device("cpu") if torch.get_default_device().type != "cpu" else nullcontext():
        for op in program.body.walk():
            if isinstance(op, Op):
                tracker.follow(op)
    tracker.finish()
