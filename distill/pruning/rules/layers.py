"""Rules for convolutions, matrix products, embeddings and norms."""

import string
from collections.abc import Sequence

from distill.graph import Value
from distill.pruning.channels import Axis, ChannelRole
from distill.pruning.tracking import NoRule, Tracker

# From this many groups, whole groups go, so that each keeps the width that kernels are tuned to.
_MANY_GROUPS = 4


def _groups(t: Tracker, count: object) -> Axis:
    if not isinstance(count, int):
        raise NoRule
    axis = t.new_axis(count, int(count))
    if len(axis) >= _MANY_GROUPS:
        t.channels.mark(axis, ChannelRole.PREFERRED)
    return axis


def _with_bias(t: Tracker, made: Axis, bias: Value | None) -> Axis:
    return made if bias is None else t.broadcast([made], t.axes(bias)[-1:])[-1]


def convolution(t: Tracker) -> None:
    data, weight = t.argument(0, "input"), t.argument(1, "weight")
    axes, (first, second, *kernel) = t.axes(data), t.axes(weight)
    place = len(axes) - len(kernel) - 1
    t.freeze(kernel)
    t.freeze(axes[place + 1 :], "slides over them")
    groups = _groups(t, t.argument(6, "groups", default=1))
    # A weight's first axis spans all groups, and its second is one group wide.
    t.tie(first, t.channels.merge([groups, t.channels.fresh(len(first) // len(groups))]))
    whole = t.channels.merge([groups, second])
    transposed = "transpose" in t.op.name
    made, taken = (whole, first) if transposed else (first, whole)
    t.tie(axes[place], taken)
    positions = t.fixed(t.result.shape[place + 1 :])
    t.set_axes([*axes[:place], _with_bias(t, made, t.argument(2, "bias")), *positions])
    if len(groups) == 1 or len(second) > 1:  # or it is depthwise, and sums over nothing
        t.sums_over(data, place)
        t.add_layer(weight, made, taken)
    t.add_cost(
        *axes[:place], first, second, *kernel, *(axes[place + 1 :] if transposed else positions)
    )


def _contract(
    t: Tracker, operands: Sequence[Value], terms: Sequence[str], result: str
) -> list[Axis]:
    """The result's axes for any sum of products, with a letter for each axis as in `einsum`."""
    named: dict[str, list[Axis]] = {}
    for value, term in zip(operands, terms, strict=True):
        for letter, axis in zip(term, t.axes(value), strict=True):
            named.setdefault(letter, []).append(axis)
    axes = {letter: t.broadcast(*([axis] for axis in uses))[0] for letter, uses in named.items()}
    weights = [value in t.facts.constant for value in operands]
    for value, term, is_weight in zip(operands, terms, weights, strict=True):
        summed = [letter for letter in term if letter not in result]
        for letter in summed:
            t.sums_over(value, term.index(letter))
        if is_weight and summed and not all(weights):
            for letter in (x for x in term if x in result and len(named[x]) == 1):
                t.add_layer(value, axes[letter], axes[summed[0]], dense=True)
    for letter in result if not any(weights) else ():
        if len(named[letter]) > 1:
            t.channels.mark(axes[letter], ChannelRole.HEADS)
    t.add_cost(*axes.values())
    return [axes[letter] for letter in result]


def _matmul(t: Tracker, left: Value, right: Value) -> list[Axis]:
    ranks = len(t.axes(left)), len(t.axes(right))
    batch = string.ascii_uppercase[: max(*ranks, 2) - 2]
    rows, columns = "m" if ranks[0] > 1 else "", "n" if ranks[1] > 1 else ""
    terms = (batch + rows + "k")[-ranks[0] :], (batch + "k" + columns)[-ranks[1] :]
    return _contract(t, (left, right), terms, batch + rows + columns)


def matmul(t: Tracker) -> None:
    left, right, *_ = t.op.reads
    reflected = getattr(t.op.target, "__name__", "") == "__rmatmul__"
    t.set_axes(_matmul(t, *((right, left) if reflected else (left, right))))


def add_matmul(t: Tracker) -> None:
    product = _matmul(t, t.argument(1, "mat1", "batch1"), t.argument(2, "mat2", "batch2"))
    t.set_axes(t.broadcast(product, t.axes(t.argument(0, "input"))))


def linear(t: Tracker) -> None:
    data, weight = t.argument(0, "input"), t.argument(1, "weight")
    batch, made = string.ascii_uppercase[: len(t.axes(data)) - 1], "n" * (len(t.axes(weight)) - 1)
    axes = _contract(t, (data, weight), (batch + "k", made + "k"), batch + made)
    bias = t.argument(2, "bias")
    t.set_axes(axes if bias is None else t.broadcast(axes, t.axes(bias)))


def einsum(t: Tracker) -> None:
    if not isinstance(equation := t.argument(0), str):
        raise NoRule
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    operands, terms, widest = t.op.reads, [], 0
    for value, term in zip(operands, inputs.split(","), strict=True):
        hidden = len(value.shape) - len(term.replace("...", ""))
        terms.append(term.replace("...", string.digits[:hidden][::-1]))
        widest = max(widest, hidden)
    if not arrow:
        result = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    t.set_axes(_contract(t, operands, terms, result.replace("...", string.digits[:widest][::-1])))


def experts(t: Tracker) -> None:
    """The rule for `grouped_mm`, whose rows each go through one of several matrices."""
    rows, matrices, *rest = t.op.reads
    if (len(rows.shape), len(matrices.shape)) != (2, 3) or len(rest) > 1:
        raise NoRule
    t.freeze([t.axes(rows)[0], t.axes(matrices)[0]])
    t.set_axes(_contract(t, (rows, matrices), ("mk", "Ekn"), "mnE")[:2])


def embedding(t: Tracker) -> None:
    tables = [value for value in t.op.reads if value.dtype.is_floating_point]
    if t.op.kwargs.get("max_norm") is not None or len(tables[0].shape) != 2:
        raise NoRule
    rows, width = t.axes(tables[0])
    t.freeze([rows, *(axis for x in t.op.reads if x is not tables[0] for axis in t.axes(x))])
    t.set_axes([*t.fixed(t.result.shape[:-1]), width])
    t.add_layer(tables[0], width, None)


def per_channel(t: Tracker) -> None:
    """The rule for BatchNorm, InstanceNorm and PReLU, whose tensors have a number a channel."""
    axes = t.axes(t.input)
    place = min(1, len(axes) - 1)
    t.broadcast([axes[place]], *(t.axes(value) for value in t.op.reads[1:]))
    if t.input in t.facts.constant:  # a standardised weight
        t.mark_narrowed()
    elif t.op.name != "prelu":
        t.freeze(axes[:1] + axes[2:], "takes its statistics over them")
    t.set_axes(axes)


def group_norm(t: Tracker) -> None:
    per_channel(t)
    channels, groups = t.axes(t.input)[1], _groups(t, t.argument(1, "num_groups"))
    t.tie(channels, t.channels.merge([groups, t.channels.fresh(len(channels) // len(groups))]))
    t.mark_narrowed()


def layer_norm(t: Tracker) -> None:
    axes = t.broadcast(*map(t.axes, t.op.reads))
    shape = t.argument(1, "normalized_shape")
    sizes = [shape] if isinstance(shape, int) else shape
    for size, axis in zip(sizes[::-1], axes[::-1], strict=False):
        t.bind_size(size, axis)
    t.set_axes(axes)
    t.mark_narrowed()


def normalised(t: Tracker) -> None:
    """The rule for `normalize`, and for the weight of a layer under `weight_norm`."""
    t.set_axes(t.broadcast(*map(t.axes, t.op.reads)))
    t.mark_narrowed()


RULES = {
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": convolution,
    "matmul mm bmm mv dot vdot": matmul,
    "addmm baddbmm": add_matmul,
    "linear": linear,
    "grouped_mm": experts,
    "einsum": einsum,
    "embedding embedding_bag": embedding,
    "batch_norm instance_norm prelu": per_channel,
    "group_norm": group_norm,
    "layer_norm rms_norm": layer_norm,
    "normalize weight_norm": normalised,
}
