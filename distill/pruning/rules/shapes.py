"""Rules for ops that make tensors, or rearrange their axes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul

import torch

from distill import trees
from distill.graph import Size
from distill.pruning.channels import Axis
from distill.pruning.tracking import NoRule, Tracker


def _factors(t: Tracker, axes: Sequence[Axis], cuts: Sequence[int]) -> dict[int, Axis]:
    """The axes split at `cuts`, each factor by the number of elements up to its end."""
    factors: dict[int, Axis] = {}
    for axis, end in zip(axes, accumulate(map(len, axes), mul), strict=True):
        inside = [cut for cut in cuts if end // len(axis) <= cut <= end]
        sizes = [high // low for low, high in pairwise(inside)]
        factors.update(zip(inside[1:], t.channels.split(axis, sizes), strict=True) if sizes else ())
    return factors


def regrouped(t: Tracker, axes: Sequence[Axis], shape: Sequence[int]) -> list[Axis]:
    """The axes after a reshape."""
    before, after = list(accumulate(map(len, axes), mul)), list(accumulate(shape, mul))
    if 0 in after or (before[-1:] != after[-1:] and before and after):
        raise NoRule
    shared = sorted({1, *set(before).intersection(after)})
    made = t.fixed(shape)
    # Between two places where both shapes have a boundary, they hold the same elements.
    for low, high in pairwise(shared):
        old = [x for x, end in zip(axes, before, strict=True) if low < end <= high and len(x) > 1]
        new = [i for i, end in enumerate(after) if low < end <= high and shape[i] > 1]
        cuts = sorted(
            {end // low for end in (low, *before, *after) if low <= end <= high and not end % low}
        )
        if any(later % earlier for earlier, later in pairwise(cuts)):
            t.freeze(old, "mixes them with other axes")
            continue
        factors = _factors(t, old, cuts)
        for index in new:
            end = after[index] // low
            inside = [x for cut, x in factors.items() if end // shape[index] < cut <= end]
            made[index] = t.channels.merge(inside)
    return made


def reshape(t: Tracker) -> None:
    name, sizes = t.op.name, t.varargs(1, "shape", "size")
    if name == "view" and t.result.dtype != t.input.dtype:
        raise NoRule
    axes = regrouped(t, t.axes(t.input), t.result.shape)
    if name in ("view", "reshape"):
        for size, axis in zip(sizes, axes, strict=False):
            t.bind_size(size, axis)
    elif name == "unflatten":
        for size, axis in zip(t.argument(2, "sizes"), axes[t.dim(1) :], strict=False):
            t.bind_size(size, axis)
    elif name.endswith("_as"):
        t.broadcast(axes, t.axes(t.op.reads[-1]))
    t.set_axes(axes)


def permute(t: Tracker) -> None:
    """The rule for any transpose. The op shows its order on a tensor of sizes 2, 3, 4 and so on."""
    axes = t.axes(t.input)
    probe = torch.empty([place + 2 for place in range(len(axes))], device="meta")
    args, kwargs = trees.abstract(lambda x: probe if x is t.input else x, (t.op.args, t.op.kwargs))
    t.set_axes([axes[size - 2] for size in t.op.target(*args, **kwargs).shape])


def factory(t: Tracker) -> None:
    sizes = t.varargs(1 if t.op.name.startswith("new_") else 0, "size")
    if len(sizes) < len(t.result.shape):
        raise NoRule
    t.set_axes(
        [t.new_axis(argument, size) for argument, size in zip(sizes, t.result.shape, strict=False)]
    )
    if "zeros" in t.op.name:
        t.zeros.add(t.result)


def expand(t: Tracker) -> None:
    axes, shape = t.axes(t.input), t.result.shape
    if t.op.name == "expand_as":
        return t.set_axes(t.broadcast(axes, t.axes(t.op.reads[-1])))
    axes = t.fixed([1] * (len(shape) - len(axes))) + axes
    axes = [x if len(x) == n else t.channels.fresh(n) for x, n in zip(axes, shape, strict=True)]
    for size, axis in zip(t.varargs(1, "size"), axes, strict=False):
        t.bind_size(size, axis)
    return t.set_axes(axes)


def repeat(t: Tracker) -> None:
    rank = len(t.result.shape)
    counts, axes = t.varargs(1, "repeats", "dims"), t.axes(t.input)
    if not all(isinstance(count, int) for count in counts):
        raise NoRule
    counts, axes = [1] * (rank - len(counts)) + counts, t.fixed([1] * (rank - len(axes))) + axes
    t.set_axes(
        [_repeated(t, axis, count, tiled=True) for axis, count in zip(axes, counts, strict=True)]
    )


def _repeated(t: Tracker, axis: Axis, count: int, tiled: bool) -> Axis:
    if not isinstance(count, Size) and count == 1:
        return axis
    copies = t.new_axis(count, int(count))
    return t.channels.merge([copies, axis] if tiled else [axis, copies])


def repeat_interleave(t: Tracker) -> None:
    axes, count, place = t.axes(t.input), t.argument(1, "repeats"), t.dim(2)
    if not isinstance(count, int):
        raise NoRule
    axes[place] = _repeated(t, axes[place], count, tiled=False)
    t.set_axes(axes)


def shuffle(t: Tracker) -> None:
    """The rule for ops that trade channels for positions, or reorder them."""
    axes, shape, name = t.axes(t.input), t.result.shape, t.op.name
    place = 1 if name == "channel_shuffle" else len(axes) - 3
    if name == "unfold" and isinstance(t.op.target, type(torch.Tensor.unfold)):
        raise NoRule  # the method, which is another op than the function
    t.freeze(axes[place + 1 :], "works across them")
    old, new = len(axes[place]), shape[place]
    if name == "channel_shuffle":
        groups = int(t.argument(1, "groups"))
        factors = t.channels.split(axes[place], [groups, old // groups])
        t.freeze(factors[:1])
        made = t.channels.merge(factors[::-1])
    elif new < old:
        made, block = t.channels.split(axes[place], [new, old // new])
        t.freeze([block])
    else:
        made = t.channels.merge([axes[place], *t.fixed([new // old])])
    t.set_axes([*axes[:place], made, *t.fixed(shape[place + 1 :])])


RULES = {
    "view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze": reshape,
    "permute transpose swapaxes swapdims movedim moveaxis t T mT": permute,
    "zeros ones empty full rand randn new_zeros new_ones new_empty new_full": factory,
    "expand expand_as broadcast_to": expand,
    "repeat tile": repeat,
    "repeat_interleave": repeat_interleave,
    "pixel_shuffle pixel_unshuffle channel_shuffle unfold": shuffle,
}
