"""Rules for ops that join tensors, or take them apart."""

from operator import floordiv, sub

import torch

from distill.graph import Formula, Size, Value
from distill.pruning.channels import Axis
from distill.pruning.tracking import KeptCount, NoRule, Tracker


def concatenate(t: Tracker) -> None:
    rank = len(t.result.shape)
    place = t.dim(1, default=0, rank=rank)
    # An empty vector may be joined to anything, as it is at the start of a cache.
    parts = [t.axes(x) for x in t.argument(0, "tensors") if len(x.shape) == rank]
    columns = [[axes[index] for axes in parts] for index in range(rank)]
    made = t.joined(columns[place])
    t.set_axes([made if index == place else t.tie(*column) for index, column in enumerate(columns)])


def stack(t: Tracker) -> None:
    place = t.dim(1, default=0, rank=len(t.result.shape))
    axes = t.broadcast(*map(t.axes, t.argument(0, "tensors")))
    t.set_axes([*axes[:place], *t.fixed([t.result.shape[place]]), *axes[place:]])


def _pieces(t: Tracker) -> tuple[Axis, list[Axis]]:
    """Set the axes of a split's results. Returns the axis that is cut, and its pieces."""
    axes, place = t.axes(t.input), t.dim(2, default=0)
    pieces, start = [], 0
    for result in t.op.results:
        pieces.append(axes[place][start : start + result.shape[place]])
        start += result.shape[place]
        t.set_axes([*axes[:place], pieces[-1], *axes[place + 1 :]], result)
    return axes[place], pieces


def chunk(t: Tracker) -> None:
    whole, pieces = _pieces(t)
    count = t.argument(1, "chunks", "sections", "indices")
    if isinstance(count, tuple | list):
        for end in count:
            _sliced(t, whole, slice(end))
        return
    if not isinstance(count, int) or (len(whole) % int(count) and t.op.name == "tensor_split"):
        raise NoRule
    t.balance([piece for piece in pieces if len(piece) == len(pieces[0])])
    if len(whole) % int(count):
        rounded_up = Formula(sub, 0, Formula(floordiv, KeptCount(whole), -int(count)))
        t.equate(rounded_up, KeptCount(pieces[0]), "would cut them elsewhere")
        t.freeze(pieces[-1:], "leaves a shorter last piece")


def split(t: Tracker) -> None:
    pieces = _pieces(t)[1]
    sizes = t.argument(1, "split_size", "split_size_or_sections", "split_sizes")
    if isinstance(sizes, tuple | list):
        for size, piece in zip(sizes, pieces, strict=True):
            t.bind_size(size, piece)
    else:
        t.bind_size(sizes, pieces[0])
        t.balance([piece for piece in pieces if len(piece) == len(pieces[0])])
        t.freeze((x for x in pieces if len(x) != len(pieces[0])), "leaves a shorter last piece")


def select(t: Tracker) -> None:
    """The rule for `select` and `unbind`."""
    axes = t.axes(t.input)
    t.freeze([axes.pop(t.dim(1, default=0))], "picks among them by number")
    t.set_axes(axes)


def _sliced(t: Tracker, axis: Axis, window: slice) -> Axis:
    bounds = window.start, window.stop
    if not all(x is None or isinstance(x, int) for x in (*bounds, window.step)):
        raise NoRule
    plain = slice(*(None if x is None else int(x) for x in (*bounds, window.step)))
    if plain.step not in (None, 1):
        t.freeze([axis], "takes them with a stride")
        return axis[plain]
    for bound, number in zip(bounds, (plain.start, plain.stop), strict=True):
        last = len(axis) if isinstance(bound, Size) else len(axis) - 1
        if number is not None and number < 0:
            t.bind_size(bound, axis[number:], sign=-1)
        elif number is not None and number <= last:
            t.bind_size(bound, axis[:number])
    return axis if plain.indices(len(axis)) == (0, len(axis), 1) else axis[plain]


def narrow(t: Tracker) -> None:
    axes, place = t.axes(t.input), t.dim(1)
    rest = _sliced(t, axes[place], slice(t.argument(2, "start"), None))
    axes[place] = rest[: t.result.shape[place]]
    t.bind_size(t.argument(3, "length"), axes[place])
    t.set_axes(axes)


def _consumed(item: object) -> int:
    """How many axes one entry of an index stands for."""
    if isinstance(item, Value) and item.dtype is torch.bool:
        return len(item.shape)
    return int(not (item is None or item is Ellipsis or isinstance(item, bool)))


def _indexed(t: Tracker) -> tuple[list[Axis], list[Axis]]:
    """The axes that are left, before and after those that tensors in the index make."""
    axes, index = t.axes(t.input), t.argument(1)
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
    hidden = len(axes) - sum(map(_consumed, items))
    left: list[Axis] = []
    places = set()
    is_for_its_shape = bool(t.op.results) and t.used.isdisjoint(t.op.results)
    for item in items:
        taken = [axes.pop(0) for _ in range(hidden if item is Ellipsis else _consumed(item))]
        if item is Ellipsis or item is None:
            left += taken if item is Ellipsis else t.fixed([1])
        elif isinstance(item, slice):
            left.append(_sliced(t, taken[0], item))
        elif type(item) is not int or item not in (0, -1) or not is_for_its_shape:
            t.freeze(taken + (t.axes(item) if isinstance(item, Value) else []), "picks among them")
            if isinstance(item, list | range) or (isinstance(item, Value) and item.shape):
                places.add(len(left))
            elif isinstance(item, bool) or not isinstance(item, int | Value):
                raise NoRule
    # Tensors that stand side by side make their axes there. Others make them at the front.
    place = places.pop() if len(places) == 1 else 0
    return left[:place], left[place:]


def get_item(t: Tracker) -> None:
    before, after = _indexed(t)
    shape = t.result.shape
    t.set_axes([*before, *t.fixed(shape[len(before) : len(shape) - len(after)]), *after])


def set_item(t: Tracker) -> None:
    before, after = _indexed(t)
    if isinstance(value := t.argument(2), Value):
        axes = t.axes(value)
        shared = min(len(axes), len(after))
        t.broadcast(after, axes[len(axes) - shared :])
        if len(axes) > shared:
            t.freeze(before + axes[: len(axes) - shared], "writes to some of them")


def gather(t: Tracker) -> None:
    """The rule for `gather`, `scatter` and the like, whose index has the axes of the tensors."""
    place, operands = t.dim(1), list(map(t.axes, t.op.reads))
    for axes in operands:
        if len(axes) == len(operands[0]):
            t.freeze([axes[place]], "picks among them")
            axes[place] = t.fixed([1])[0]
        else:
            t.freeze(axes)
    made = t.broadcast(*(axes for axes in operands if len(axes) == len(operands[0])))
    made[place] = t.fixed([t.result.shape[place]])[0]
    t.set_axes(made)


RULES = {
    "cat concat concatenate": concatenate,
    "stack": stack,
    "chunk unsafe_chunk tensor_split": chunk,
    "split split_with_sizes": split,
    "select unbind": select,
    "narrow": narrow,
    "getitem": get_item,
    "setitem": set_item,
    "gather scatter scatter_add scatter_reduce index_add": gather,
}
