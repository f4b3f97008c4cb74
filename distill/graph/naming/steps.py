"""Which part of a sequence each trip of a loop reads."""

from collections.abc import Sequence

from distill.graph.naming import axes
from distill.graph.program import Op, SequenceSlice, Value
from distill.layout import Order

CUTS = frozenset({"unbind", "split", "chunk", "tensor_split"})
PICKS = frozenset({"getitem", "select", "narrow"})


def indexed_axes(op: Op, source: Value) -> list[tuple[int, object]]:
    """Each part of the index in `source[...]`, with the axis that it is for."""
    parts = [part for part in axes.index_of(op) if part is not None]
    pairs, skipped = [], 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            skipped = len(source.shape) - len(parts)
        else:
            pairs.append((place + skipped, part))
    return pairs


def picked(op: Op, source: Value) -> tuple[int, int] | None:
    """The axis on which an op picks a step or a stretch, and the index at which that starts."""
    if op.name in ("select", "narrow"):
        name = "index" if op.name == "select" else "start"
        pairs = [(op.argument(1, "dim"), op.argument(2, name))]
    else:
        pairs = indexed_axes(op, source)
    for axis, index in pairs:
        if type(index) is slice and (index.start, index.stop) != (None, None):
            index = index.start or 0
        if type(axis) is int and type(index) is int and source.shape[axis]:
            return axis % len(source.shape), index % source.shape[axis]
    return None


def cut(op: Op, source: Value) -> tuple[int, list[int]] | None:
    """The axis that an op cuts into pieces, and the index at which each starts."""
    dim = op.argument(1 if op.name == "unbind" else 2, "dim", 0)
    if type(dim) is not int:
        return None
    starts = [0]
    for piece in op.results:
        starts.append(starts[-1] + (1 if op.name == "unbind" else piece.shape[dim]))
    return dim % len(source.shape), starts[:-1]


def _outermost_first(step: SequenceSlice | None) -> list[SequenceSlice]:
    chain = []
    while step is not None:
        chain.append(step)
        step = step.within
    return chain[::-1]


def advancing(values: Sequence[Value]) -> Sequence[SequenceSlice]:
    """The steps that tell the values apart. Those that all of them share are passed over."""
    chains = [_outermost_first(x.meaning.step) for x in values if x.meaning.step is not None]
    for level in zip(*chains, strict=False):
        level = tuple(step for step in level if step.axis == level[-1].axis)
        if len({step.index for step in level}) > 1:
            return level
    return ()


def order_of(
    steps: Sequence[SequenceSlice], indices: Sequence[int], axis: int, op: str
) -> Order | None:
    """The order of a sequence that holds these indices of what the steps were picked from."""
    source = steps[-1].source
    before = next((x for x in source.meaning.orders if x.axis in (None, steps[-1].axis)), None)
    order = Order(axis, len(indices), (tuple(indices),))
    if len(set(indices)) < len(indices) and not order.is_reversed:  # it makes several passes
        if before is None:
            return None
        order = order._replace(places=None)
    if before is not None:
        places = None
        is_known = before.axis is not None and order.places
        if before.places and is_known and max(indices) < before.size:
            places = tuple(tuple(row[index] for index in indices) for row in before.places)
        order = before._replace(axis=axis, size=len(indices), places=places)
    return None if order.is_kept else order._replace(ops=(*order.ops, op))


def order_of_trips(values: Sequence[Value]) -> Order | None:
    """The order of a loop's values, stacked on axis 1 as they were made."""
    if read := advancing(values):
        return order_of(read, [step.index for step in read], 1, "a loop")
    step = values[0].meaning.step
    if step is None or not step.is_scanned:
        return None
    return order_of([step], range(step.source.shape[0]), 1, "a loop")
