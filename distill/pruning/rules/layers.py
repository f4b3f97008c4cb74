"""Convolutions, matrix products, embeddings and norms."""

import string
from collections.abc import Sequence

from distill.graph import Value
from distill.pruning.channels import Axis, Role
from distill.pruning.tracking import NoRule, Tracking

# From this many groups, whole groups go, so that each keeps the width that kernels are tuned to.
_MANY_GROUPS = 4


def _groups(t: Tracking, given: object) -> Axis:
    if not isinstance(given, int):
        raise NoRule
    axis = t.made(given, int(given))
    if len(axis) >= _MANY_GROUPS:
        t.channels.mark(axis, Role.PREFERRED)
    return axis


def _with_bias(t: Tracking, made: Axis, bias: Value | None) -> Axis:
    return made if bias is None else t.broadcast([made], t.axes(bias)[-1:])[-1]


def convolution(t: Tracking) -> None:
    data, weight = t.argument(0, "input"), t.argument(1, "weight")
    given, (first, second, *kernel) = t.axes(data), t.axes(weight)
    place = len(given) - len(kernel) - 1
    t.freeze(kernel)
    t.freeze(given[place + 1 :], "slides over them")
    groups = _groups(t, t.argument(6, "groups", default=1))
    # A weight's first axis spans all groups, and its second is one group wide.
    t.tie(first, t.channels.merge([groups, t.channels.fresh(len(first) // len(groups))]))
    whole = t.channels.merge([groups, second])
    transposed = "transpose" in t.op.name
    made, taken = (whole, first) if transposed else (first, whole)
    t.tie(given[place], taken)
    positions = t.fixed(t.result.shape[place + 1 :])
    t.give([*given[:place], _with_bias(t, made, t.argument(2, "bias")), *positions])
    if len(groups) == 1 or len(second) > 1:  # or it is depthwise, and sums over nothing
        t.sums_over(data, place)
        t.layer(weight, made, taken)
    t.cost(
        *given[:place], first, second, *kernel, *(given[place + 1 :] if transposed else positions)
    )


def _contract(
    t: Tracking, operands: Sequence[Value], terms: Sequence[str], result: str
) -> list[Axis]:
    """Any sum of products, with a letter for each axis as in `einsum`."""
    named: dict[str, list[Axis]] = {}
    for value, term in zip(operands, terms, strict=True):
        for letter, axis in zip(term, t.axes(value), strict=True):
            named.setdefault(letter, []).append(axis)
    axes = {letter: t.broadcast(*([axis] for axis in own))[0] for letter, own in named.items()}
    weights = [value in t.found.constant for value in operands]
    for value, term, is_weight in zip(operands, terms, weights, strict=True):
        summed = [letter for letter in term if letter not in result]
        for letter in summed:
            t.sums_over(value, term.index(letter))
        if is_weight and summed and not all(weights):
            for letter in (x for x in term if x in result and len(named[x]) == 1):
                t.layer(value, axes[letter], axes[summed[0]], dense=True)
    for letter in result if not any(weights) else ():
        if len(named[letter]) > 1:
            t.channels.mark(axes[letter], Role.HEADS)
    t.cost(*axes.values())
    return [axes[letter] for letter in result]


def _matmul(t: Tracking, left: Value, right: Value) -> list[Axis]:
    ranks = len(t.axes(left)), len(t.axes(right))
    batch = string.ascii_uppercase[: max(*ranks, 2) - 2]
    rows, columns = "m" * (ranks[0] > 1), "n" * (ranks[1] > 1)
    terms = (batch + rows + "k")[-ranks[0] :], (batch + "k" + columns)[-ranks[1] :]
    return _contract(t, (left, right), terms, batch + rows + columns)


def matmul(t: Tracking) -> None:
    left, right, *_ = t.op.reads
    reflected = getattr(t.op.target, "__name__", "") == "__rmatmul__"
    t.give(_matmul(t, *((right, left) if reflected else (left, right))))


def add_matmul(t: Tracking) -> None:
    product = _matmul(t, t.argument(1, "mat1", "batch1"), t.argument(2, "mat2", "batch2"))
    t.give(t.broadcast(product, t.axes(t.argument(0, "input"))))


def linear(t: Tracking) -> None:
    data, weight = t.argument(0, "input"), t.argument(1, "weight")
    batch, made = string.ascii_uppercase[: len(t.axes(data)) - 1], "n" * (len(t.axes(weight)) - 1)
    axes = _contract(t, (data, weight), (batch + "k", made + "k"), batch + made)
    bias = t.argument(2, "bias")
    t.give(axes if bias is None else t.broadcast(axes, t.axes(bias)))


def einsum(t: Tracking) -> None:
    if not isinstance(equation := t.argument(0), str):
        raise NoRule
    given, arrow, result = equation.replace(" ", "").partition("->")
    operands, terms, widest = t.op.reads, [], 0
    for value, term in zip(operands, given.split(","), strict=True):
        hidden = len(value.shape) - len(term.replace("...", ""))
        terms.append(term.replace("...", string.digits[:hidden][::-1]))
        widest = max(widest, hidden)
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    t.give(_contract(t, operands, terms, result.replace("...", string.digits[:widest][::-1])))


def experts(t: Tracking) -> None:
    """Rows that each go through one of several matrices."""
    rows, matrices, *rest = t.op.reads
    if (len(rows.shape), len(matrices.shape)) != (2, 3) or len(rest) > 1:
        raise NoRule
    t.freeze([t.axes(rows)[0], t.axes(matrices)[0]])
    t.give(_contract(t, (rows, matrices), ("mk", "Ekn"), "mnE")[:2])


def embedding(t: Tracking) -> None:
    tables = [value for value in t.op.reads if value.dtype.is_floating_point]
    if t.op.kwargs.get("max_norm") is not None or len(tables[0].shape) != 2:
        raise NoRule
    rows, width = t.axes(tables[0])
    t.freeze([rows, *(axis for x in t.op.reads if x is not tables[0] for axis in t.axes(x))])
    t.give([*t.fixed(t.result.shape[:-1]), width])
    t.layer(tables[0], width, None)


def per_channel(t: Tracking) -> None:
    """BatchNorm, InstanceNorm and PReLU: every other tensor has one number for each channel."""
    axes = t.axes(t.input)
    place = min(1, len(axes) - 1)
    t.broadcast([axes[place]], *(t.axes(value) for value in t.op.reads[1:]))
    if t.input in t.found.constant:  # a standardised weight
        t.narrow()
    elif t.op.name != "prelu":
        t.freeze(axes[:1] + axes[2:], "takes its statistics over them")
    t.give(axes)


def group_norm(t: Tracking) -> None:
    per_channel(t)
    channels, groups = t.axes(t.input)[1], _groups(t, t.argument(1, "num_groups"))
    t.tie(channels, t.channels.merge([groups, t.channels.fresh(len(channels) // len(groups))]))
    t.narrow()


def layer_norm(t: Tracking) -> None:
    axes = t.broadcast(*map(t.axes, t.op.reads))
    shape = t.argument(1, "normalized_shape")
    for given, axis in zip(
        [shape] if isinstance(shape, int) else shape[::-1], axes[::-1], strict=False
    ):
        t.size(given, axis)
    t.give(axes)
    t.narrow()


def normalised(t: Tracking) -> None:
    """`normalize`, and the weight of a layer under `weight_norm`."""
    t.give(t.broadcast(*map(t.axes, t.op.reads)))
    t.narrow()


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
