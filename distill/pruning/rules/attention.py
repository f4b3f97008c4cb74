"""Rules for attention. Whole heads go, since the scores' scale depends on a head's width."""

from distill.graph import ATTENTION_PARTS, FUSED_ATTENTION, STOCK_ATTENTION, attention_arguments
from distill.pruning.channels import Axis, ChannelRole
from distill.pruning.tracking import KeptCount, LayerAxes, NoRule, Tracker


def _parts(t: Tracker, heads: Axis, widths: list[Axis]) -> None:
    """Set the axes of the query, key, value and map that a loss may tap."""
    for value, axis in zip(t.op.parts.values(), [*widths, heads], strict=False):
        axes = t.fixed(value.shape)
        axes[1 if len(axes) == 4 else 2] = axis
        t.set_axes(axes, value)


def fused(t: Tracker) -> None:
    arguments = attention_arguments(t.op.name, t.op.args, t.op.kwargs)
    query, key, value = (t.axes(arguments[name]) for name in ATTENTION_PARTS[:3])
    t.freeze([query[-2], key[-2], value[-2]], "attends over them")
    t.freeze([query[-1], key[-1]])
    shared = t.broadcast(key[:-2], value[:-2])
    if arguments.get("enable_gqa") and len(query[-3]) != len(shared[-1]):
        queries_per_key = t.channels.fresh(len(query[-3]) // len(shared[-1]))
        t.channels.mark(shared[-1], ChannelRole.PREFERRED)
        shared[-1] = t.channels.merge([shared[-1], queries_per_key])
    leading = t.broadcast(query[:-2], shared)
    if arguments.get("attn_mask") is not None:
        t.broadcast([*leading, query[-2], key[-2]], t.axes(arguments["attn_mask"]))
    for axis in leading:
        t.channels.mark(axis, ChannelRole.HEADS)
    t.set_axes([*leading, query[-2], value[-1]])
    t.add_cost(*leading, query[-2], key[-2], query[-1])
    t.add_cost(*leading, query[-2], key[-2], value[-1])
    if len(query) == 4:
        _parts(t, leading[1], [t.channels.merge([x[1], x[3]]) for x in (query, key, value)])


def stock(t: Tracker) -> None:
    """The rule for `nn.MultiheadAttention`, whose heads together must be as wide as its input."""
    arguments = attention_arguments(t.op.name, t.op.args, t.op.kwargs)
    if any(arguments.get(name) is not None for name in ("static_k", "static_v")):
        raise NoRule
    inputs = [arguments[name] for name in ATTENTION_PARTS[:3]]
    width, count = t.axes(inputs[0])[-1], int(arguments["num_heads"])
    heads = t.new_axis(arguments["num_heads"], count)
    t.channels.mark(heads, ChannelRole.HEADS)
    inner = t.channels.merge([heads, *t.fixed([len(width) // count])])
    stacked = t.channels.merge([*t.fixed([3]), inner])
    t.bind_size(arguments["embed_dim_to_check"], width)
    t.equate(KeptCount(inner), KeptCount(width), "needs its heads to fill its width")
    for data, letter in zip(inputs, "qkv", strict=True):
        packed = arguments["in_proj_weight"]
        weight = arguments[f"{letter}_proj_weight"] if packed is None else packed
        (*positions, taken), (rows, columns) = t.axes(data), t.axes(weight)
        t.freeze(positions, "attends over them")
        t.tie(rows, inner if packed is None else stacked)
        t.tie(columns, taken)
        t.sums_over(data, len(positions))
        t.facts.layers.append(LayerAxes(t.op.scope, inner, taken))
        t.add_cost(*positions, taken, inner)
    for name, axis in (("in_proj_bias", stacked), ("bias_k", inner), ("bias_v", inner)):
        if arguments[name] is not None:
            t.tie(t.axes(arguments[name])[-1], axis)
    made, columns = t.axes(arguments["out_proj_weight"])
    t.tie(columns, inner)
    t.sums_over(arguments["out_proj_weight"], 1)
    t.add_layer(arguments["out_proj_weight"], made, inner)
    if arguments["out_proj_bias"] is not None:
        t.tie(made, *t.axes(arguments["out_proj_bias"]))
    t.equate(KeptCount(made), KeptCount(width), "needs its output to be as wide as its input")
    positions, keys = t.axes(inputs[0])[:-1], t.axes(inputs[1])[0]
    t.add_cost(*positions, inner, made)
    t.add_cost(*positions, keys, inner, *t.fixed([2]))
    output, *weights = t.op.results
    t.set_axes([*positions, made], output)
    for name in ("attn_mask", "key_padding_mask"):
        t.freeze(t.axes(arguments[name]) if arguments.get(name) is not None else ())
    if len(getattr(arguments.get("attn_mask"), "shape", ())) == 3 or t.used.intersection(weights):
        t.freeze([heads], "has a mask for each head, or its weights are used")
    _parts(t, heads, [inner] * 3)


RULES = {FUSED_ATTENTION: fused, STOCK_ATTENTION: stock}
