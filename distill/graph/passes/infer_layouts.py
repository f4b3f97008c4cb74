"""Work out from the ops what each value's axes mean: batch, features, and patches."""

from collections.abc import Sequence
from dataclasses import replace

from distill.graph.naming import axes
from distill.graph.naming.steps import order_of_trips
from distill.graph.ops import attention, recurrent
from distill.graph.program import Body, Meaning, Op, Program, TokenLayout, Value, values_in
from distill.layout import ATTENTION, UNKNOWN, Layout

_UNPACKS = recurrent.RNN_KERNELS | {"pad_packed_sequence"}


class _LayoutInference:
    """One pass that fills in every value's `meaning`, for one guess at the batch axis."""

    def __init__(self, program: Program, batch: int) -> None:
        # An RNN or attention layer took its batch from another axis than the inputs' seemed to be.
        self.contradicted = False
        self._tokens: dict[int, TokenLayout] = {}
        # The feature axis that maps of each shape have had, for one that a reshape has hidden.
        self._features: dict[tuple[int, ...], int] = {}
        for index, value in enumerate(program.body.inputs):
            rank = len(value.shape)
            value.meaning = Meaning(origin=index, batch=batch if rank in (2, 3) else 0)
        self._body(program.body)

    def _body(self, body: Body) -> None:
        for op in body.steps:
            if not isinstance(op, Op):
                continue
            data = [value for value in op.reads if value.meaning.origin is not None]
            for inner in op.bodies:
                for value in inner.inputs:
                    operand = next((x.meaning for x in op.reads if x.shape == value.shape), None)
                    origin = data[0].meaning.origin if data else None
                    value.meaning = Meaning(origin, features=operand.features if operand else None)
                self._body(inner)
            if op.name == "setitem" and data and op.reads[0].stored is None:
                target = op.reads[0]
                if target.meaning.origin is None:  # the inputs reach it from now on
                    target.meaning = replace(target.meaning, origin=data[-1].meaning.origin)
            for result, path in op.results.items():
                result.meaning = Meaning(features=axes.feature_axis(op, result))
                if data:
                    self._describe(op, data, result, path)
                else:
                    result.meaning.fixed = all(map(axes.is_fixed, op.reads))
            self._describe_parts(op, data)

    def _describe(self, op: Op, data: list[Value], result: Value, path: tuple[int, ...]) -> None:
        meaning, rank = result.meaning, len(result.shape)
        source = next((x for x in data if x.shape[:-1] == result.shape[:-1]), data[0])
        meaning.origin = source.meaning.origin
        meaning.batch = self._batch(op, source, result, path)
        meaning.stepwise = rank == 3 and (
            (op.name in recurrent.RNN_KERNELS and path == (0,))
            or (source.meaning.stepwise and len(source.shape) == 3 and op.name not in axes.PRODUCTS)
        )
        if rank > 3 and result.shape.count(result.shape[meaning.features or 1]) == 1:
            if meaning.features is not None:
                self._features[result.shape] = meaning.features
            elif op.name in axes.RESHAPES:  # a channel shuffle
                meaning.features = self._features.get(result.shape)
        if op.name == "pack_padded_sequence":
            meaning.padded = data[0].shape[int(bool(op.argument(2, "batch_first")))]
        elif op.name in _UNPACKS or source.shape[:-1] == result.shape[:-1]:
            meaning.padded = (
                None if op.name in recurrent.RNN_KERNELS and path != (0,) else source.meaning.padded
            )
        if rank == 4:
            compares = op.name in axes.PRODUCTS and len(data) > 1
            same = [x.meaning for x in data if x.shape == result.shape]
            meaning.scores = compares or any(x.scores for x in same)
            passes_on = op.name in ("dropout", "to", "type_as", "float", "clone")
            meaning.attention = (op.name == "softmax" and meaning.scores) or (
                passes_on and source.meaning.attention
            )
        if rank == 3:
            self._note_tokens(op, source, result)
            axis = 1 - (meaning.batch or 0) if meaning.features in (2, None) else 2
            if meaning.batch != 2 and not meaning.stepwise:
                meaning.tokens = self._tokens.get(result.shape[axis])

    def _batch(self, op: Op, source: Value, result: Value, path: tuple[int, ...]) -> int | None:
        rank, known = len(result.shape), source.meaning.batch
        if op.name in recurrent.RNN_KERNELS and rank == 3:
            if path != (0,):
                return 1
            layer_batch = 0 if op.args[8] is True else 1
        elif op.name == attention.STOCK_ATTENTION and rank == 3 and path == (0,):
            layer_batch = 1
        elif op.name == "pad_packed_sequence":
            return int(not op.argument(2, "batch_first")) if rank > 1 else 0
        elif op.name == "embedding":
            return known
        else:
            return axes.follow(op, source, known, result)
        self.contradicted |= known == 1 - layer_batch
        return layer_batch

    def _note_tokens(self, op: Op, source: Value, result: Value) -> None:
        """Learn that a length stands for a flattened map, or has learned tokens at its ends."""
        shape, channels = source.shape, source.meaning.features
        if len(shape) == 4 and channels in (1, 3) and (op.name in axes.RESHAPES | {"flatten"}):
            rows, columns = shape[2:] if channels == 1 else shape[1:3]
            flat = (shape[1], rows * columns) if channels == 1 else (rows * columns, shape[3])
            if result.shape[1:] == flat and min(rows, columns) > 1:
                self._tokens[rows * columns] = TokenLayout(before=0, after=0, grid=(rows, columns))
                result.meaning.features = min(channels, 2)
        if op.name in axes.JOINS and type(dim := op.argument(1, "dim", 0)) is int:
            parts = values_in(op.argument(0, "tensors"))
            from_inputs = [i for i, part in enumerate(parts) if part.meaning.origin is not None]
            if len(from_inputs) == 1 and dim % 3 != 2 and dim % 3 != result.meaning.features:
                sizes = [part.shape[dim] if len(part.shape) == 3 else 0 for part in parts]
                inner = self._tokens.get(
                    sizes[from_inputs[0]], TokenLayout(before=0, after=0, grid=None)
                )
                before, after = sum(sizes[: from_inputs[0]]), sum(sizes[from_inputs[0] + 1 :])
                self._tokens[sum(sizes)] = TokenLayout(
                    inner.before + before, inner.after + after, inner.grid
                )

    def _describe_parts(self, op: Op, data: list[Value]) -> None:
        origin = data[0].meaning.origin if data else None
        for value in op.layers:
            padded = data[0].meaning.padded if data else None
            value.meaning = Meaning(origin, batch=0, features=2, stepwise=True, padded=padded)
        for part, value in op.parts.items():
            is_map = part == attention.ATTENTION_MAP
            features = None if is_map else 2
            value.meaning = Meaning(origin, batch=0, features=features, attention=is_map)
            value.meaning.tokens = self._tokens.get(value.shape[-2])


def infer_layouts(program: Program) -> int:
    """Fill in every value's `meaning`. Returns the axis on which the inputs have their batch."""
    if not _LayoutInference(program, batch=0).contradicted:
        return 0
    if not _LayoutInference(program, batch=1).contradicted:
        return 1
    _LayoutInference(program, batch=0)
    return 0


def layout_of(steps: Sequence[Value], stacked: bool) -> Layout:
    """The layout of one value, or of the steps of a loop stacked on axis 1."""
    meaning, rank = steps[0].meaning, len(steps[0].shape)
    before, after, grid = meaning.tokens or (0, 0, None)
    if meaning.attention and not stacked:
        return Layout(ATTENTION, before, after, grid)
    batch = 1 if rank == 3 and meaning.batch == 1 != meaning.features and not stacked else 0
    letters = ["b" if axis == batch else UNKNOWN for axis in range(rank)]
    features = meaning.features if rank > 2 and meaning.features != batch else None
    features = 1 if rank == 2 and meaning.features else features
    # In a map, an order that is not known is mostly that of shifted windows, which are put back.
    orders = [
        order
        for order in meaning.orders
        if order.axis is None or order.axis not in (batch, features)
        if rank == 3 or (rank > 3 and order.places is not None and order.axis is not None)
    ]
    # The first axis of positions is the one that an adapter can reverse.
    first = next((axis for axis in range(rank) if axis not in (batch, features)), None)
    reversal = next((x for x in orders if x.axis == first and x.is_reversed), None)
    if stacked:
        letters.insert(1, "s")
        features, trips = features and features + 1, order_of_trips(steps)
        orders += [] if trips is None else [trips]
        reversal = trips if trips is not None and trips.is_reversed else None
    elif meaning.stepwise and features is not None:
        letters[3 - batch - features] = "s"
    padded = None if stacked else meaning.padded
    shuffled = tuple(order for order in orders if order is not reversal)
    layout = Layout("".join(letters), before, after, grid, reversal is not None, padded, shuffled)
    return layout if features is None else layout.with_features(features)
