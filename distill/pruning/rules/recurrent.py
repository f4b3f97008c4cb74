"""Rules for stock RNNs and their cells. A unit goes from all of its gates at once."""

from collections.abc import Sequence

from distill.graph import Value, values_in
from distill.pruning.channels import Axis, ChannelRole
from distill.pruning.tracking import KeptCount, LayerAxes, Tracker


def _cell(
    t: Tracker, weights: Sequence[Value], taken: Axis, steps: Sequence[Axis]
) -> tuple[Axis, Axis]:
    """Follow one layer in one direction. Returns the axes of what it hands on, and its units."""
    first, second, *rest = weights
    (gates, columns), (_, state) = t.axes(first), t.axes(second)
    projection = next((x for x in rest if len(x.shape) == 2), None)
    units = state if projection is None else t.axes(projection)[1]
    t.tie(columns, taken)
    stacked = t.channels.merge([*t.fixed([len(gates) // len(units)]), units])
    t.tie(stacked, *(t.axes(x)[0] for x in weights if x is not projection))
    for weight in (x for x in weights if len(x.shape) == 2):
        t.sums_over(weight, 1)
        t.add_cost(*steps, *t.axes(weight))
    name = t.name_of(first).replace("weight_ih_", "").removesuffix(".weight_ih")
    t.facts.layers.append(LayerAxes(name, units, taken))
    if projection is not None:
        t.add_layer(projection, t.tie(state, t.axes(projection)[0]), units)
    t.channels.mark(units, ChannelRole.RECURRENT)
    t.channels.mark(state, ChannelRole.RECURRENT)
    return state, units


def cell(t: Tracker) -> None:
    (*batch, taken), states = t.axes(t.input), values_in(t.argument(1))
    t.sums_over(t.input, len(batch))
    units = _cell(t, values_in(t.op.args[2:]), taken, batch)[1]
    t.set_axes(t.broadcast([*batch, units], *map(t.axes, states)))


def layers(t: Tracker) -> None:
    packed = not isinstance(t.op.args[3], bool)
    start, weights, _, count, _, _, both_ways = t.op.args[2:9] if packed else t.op.args[1:8]
    *steps, taken = t.axes(t.input)
    t.freeze(steps, "runs over them")
    t.sums_over(t.input, len(steps))
    directions = 2 if both_ways else 1
    per_cell = len(weights) // (int(count) * directions)
    cells = []
    for index in range(int(count)):
        for direction in range(directions):
            first = (index * directions + direction) * per_cell
            cells.append(_cell(t, weights[first : first + per_cell], taken, steps))
        taken = t.joined([state for state, _ in cells[-directions:]])
        if t.op.layers:
            t.set_axes([*t.fixed(t.op.layers[index].shape[:2]), taken], t.op.layers[index])
    output, *finals = t.op.results
    t.set_axes([*steps, taken], output)
    for part, (initial, final) in enumerate(zip(values_in(start), finals, strict=True)):
        *leading, width = t.axes(initial)
        t.freeze(leading)
        state_axes = [cell[part] for cell in cells]
        # All layers share the axis of a state that is given or read. Otherwise each may keep
        # other units, as long as they keep as many.
        if final in t.used or initial not in t.zeros:
            t.tie(width, *state_axes)
        for axis in state_axes:
            t.equate(KeptCount(axis), KeptCount(width), "needs layers of one width")
        t.set_axes([*leading, t.tie(width, state_axes[0])], final)


def packing(t: Tracker) -> None:
    """The rule for packing, which makes one axis of the batch and the steps, and for padding."""
    axes, data = t.axes(t.input), t.result
    features = len(axes) - (2 if t.op.name == "pack_padded_sequence" else 1)
    t.freeze(axes[: len(axes) - features])
    t.set_axes(
        t.fixed(data.shape[: len(data.shape) - features]) + axes[len(axes) - features :], data
    )


RULES = {
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": cell,
    "lstm gru rnn_tanh rnn_relu": layers,
    "pack_padded_sequence pad_packed_sequence": packing,
}
