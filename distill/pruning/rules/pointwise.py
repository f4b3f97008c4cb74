"""Rules for ops that treat each channel apart, reduce over axes, or work on positions alone."""

from collections.abc import Callable
from typing import Any

from distill.graph import Value
from distill.pruning.channels import ChannelRole
from distill.pruning.tracking import NoRule, Tracker


def pointwise(t: Tracker) -> None:
    t.set_axes(t.broadcast(*map(t.axes, t.op.reads)))


def add(t: Tracker) -> None:
    pointwise(t)
    summands = [x for x in set(t.op.reads) if x not in t.facts.constant]
    if len(summands) == 2 and summands[0].shape == summands[1].shape:
        for axis in t.axes(t.result):
            t.channels.mark(axis, ChannelRole.RESIDUAL)


def where(t: Tracker) -> None:
    if len(t.op.args) + len(t.op.kwargs) == 1:
        raise NoRule
    pointwise(t)


def like_input(t: Tracker) -> None:
    """The rule for casts and copies, where any other tensor only lends its type or device."""
    t.set_axes(t.axes(t.input))


def _places(t: Tracker, dims: Any) -> list[int]:
    """The axes that a `dim` argument names. None names all."""
    rank = len(t.input.shape)
    listed = list(dims) if isinstance(dims, tuple | list) else [] if dims is None else [dims]
    if not all(isinstance(dim, int) for dim in listed):
        raise NoRule
    return [int(dim) % rank for dim in listed if rank] or list(range(rank))


def reduction(t: Tracker) -> None:
    dims = t.argument(2 if "norm" in t.op.name else 1, "dim", "axis")
    if isinstance(dims, Value):  # `torch.max(a, b)`
        return pointwise(t)
    axes, places = t.axes(t.input), _places(t, None if isinstance(dims, bool) else dims)
    if any(not x.dtype.is_floating_point and x in t.used for x in list(t.op.results)[1:]):
        t.freeze((axes[place] for place in places), "gives their index")
    if len(t.result.shape) == len(axes):
        t.set_axes([t.fixed([1])[0] if place in places else x for place, x in enumerate(axes)])
    else:
        t.set_axes([axis for place, axis in enumerate(axes) if place not in places])
    t.mark_narrowed()
    return None


def along(index: int, default: int | None = None) -> Callable[[Tracker], None]:
    """A rule for an op that mixes or reorders the axes named by its argument at `index`."""

    def rule(t: Tracker) -> None:
        axes = t.axes(t.input)
        dims = t.argument(index, "dim", "dims", "axis", default=default)
        places = _places(t, t.op.args[1:] if t.op.name == "flip" and type(dims) is int else dims)
        t.freeze((axes[place] for place in places), "works across them")
        t.freeze((axis for value in t.op.reads[1:] for axis in t.axes(value)), "indexes by them")
        sizes = t.result.shape
        if len(sizes) == len(axes):
            t.set_axes([t.fixed([sizes[i]])[0] if i in places else x for i, x in enumerate(axes)])
        else:
            t.set_axes([axis for place, axis in enumerate(axes) if place not in places])

    return rule


def _keep_leading(t: Tracker, count: int) -> None:
    axes = t.axes(t.input)
    t.freeze(axes[count:], "works across them")
    t.freeze(axis for value in t.op.reads[1:] for axis in t.axes(value))
    t.set_axes(axes[:count] + t.fixed(t.result.shape[count:]))


def pooling(t: Tracker) -> None:
    positions = next(int(letter) for letter in t.op.name if letter.isdigit())
    _keep_leading(t, len(t.input.shape) - positions)


def resampling(t: Tracker) -> None:
    _keep_leading(t, 2)


def triangle(t: Tracker) -> None:
    _keep_leading(t, len(t.input.shape) - 2)


def regions(t: Tracker) -> None:
    """The rule for torchvision's `roi_align` and `roi_pool`."""
    batch, channels, *rest = t.axes(t.input)
    t.freeze([batch, *rest, *t.axes(t.op.reads[1])])
    count, _, *positions = t.fixed(t.result.shape)
    t.set_axes([count, channels, *positions])


def pad(t: Tracker) -> None:
    axes, widths = t.axes(t.input), t.argument(1, "pad")
    for place in range(1, len(widths) // 2 + 1):
        if any(not isinstance(x, int) or int(x) for x in widths[2 * place - 2 : 2 * place]):
            t.freeze([axes[-place]], "pads them")
            axes[-place] = t.fixed([t.result.shape[-place]])[0]
    t.set_axes(axes)


def glu(t: Tracker) -> None:
    axes, place = t.axes(t.input), t.dim(1, default=-1)
    half = len(axes[place]) // 2
    axes[place] = t.tie(axes[place][:half], axes[place][half:])
    t.set_axes(axes)


_POOLS = " ".join(
    f"{kind}{rank}d{suffix}"
    for kind in "max_pool avg_pool adaptive_max_pool adaptive_avg_pool lp_pool max_unpool".split()
    for rank in (1, 2, 3)
    for suffix in ("", "_with_indices")
)
RULES = {
    """relu relu6 leaky_relu rrelu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh
    hardshrink softshrink tanhshrink softplus softsign logsigmoid log_sigmoid threshold and or xor
    invert floordiv floor_divide mod multiply divide subtract masked_fill copy fill zero
    bernoulli normal uniform clip""": pointwise,
    "add": add,
    "where": where,
    """to type type_as float double half bfloat16 long int bool cpu cuda contiguous clone detach
    data requires_grad zeros_like ones_like full_like empty_like rand_like randn_like dropout
    dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout""": like_input,
    """sum nansum mean nanmean prod var std var_mean std_mean max min amax amin logsumexp all any
    norm linalg_norm linalg_vector_norm""": reduction,
    "cumsum cumprod softmax log_softmax softmin safe_softmax flip argmax argmin": along(1),
    "index_select": along(1),
    "sort argsort": along(1, -1),
    "topk": along(2, -1),
    "roll": along(2),
    _POOLS: pooling,
    "interpolate upsample grid_sample": resampling,
    "tril triu": triangle,
    "roi_align roi_pool": regions,
    "pad": pad,
    "glu": glu,
}
