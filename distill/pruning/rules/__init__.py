"""A rule for each kind of op: how the channels of its arguments become those of its results.

A rule is a function of `t`, the `Tracker` at its op. It raises `NoRule` for a use that it does not
cover, and all of that op's channels are then frozen.
"""

from collections.abc import Callable, Iterable

from distill.graph import Body, Op, Value, is_pointwise, is_stock, reads_a_size, values_in
from distill.pruning.rules import attention, indexing, layers, pointwise, recurrent, shapes
from distill.pruning.tracking import NoRule, Tracker

Rule = Callable[[Tracker], None]


def _control(t: Tracker) -> None:
    """The rule for `cond`, `while_loop`, `scan` and `map`: trips and branches share channels."""
    op, bodies = t.op, t.op.bodies
    groups = [[t.axes(x) for x in group] for group in op.args[op.args.index(bodies[-1]) + 1 :]]
    mapped = {"scan": 1, "map": 0}.get(op.name)
    if mapped is not None:
        t.freeze(axes[0] for axes in groups[mapped])
        groups[mapped] = [axes[1:] for axes in groups[mapped]]
    operands = [axes for group in groups for axes in group]
    carried = groups[0] if op.name in ("while_loop", "scan") else []
    for body in bodies:
        if body.outputs is None or len(body.inputs) != len(operands):
            raise NoRule
        t.facts.axes.update(zip(body.inputs, operands, strict=True))
        follow(t, body)
    t.begin(op)
    returning = bodies[1:] if op.name == "while_loop" else bodies  # the first is its condition
    for index, result in enumerate(op.results):
        ends = [t.axes((body.outputs or [])[index]) for body in returning]
        axes = [t.tie(*column) for column in zip(*ends, *carried[index : index + 1], strict=True)]
        t.set_axes(t.fixed(result.shape[: len(result.shape) - len(axes)]) + axes, result)


_RULES: dict[str, Rule] = {
    name: rule
    for table in (
        attention.RULES,
        indexing.RULES,
        layers.RULES,
        pointwise.RULES,
        recurrent.RULES,
        shapes.RULES,
        {"cond while_loop scan map": _control},
    )
    for names, rule in table.items()
    for name in names.split()
}


def _follow(t: Tracker, op: Op) -> None:
    t.begin(op)
    rule = _RULES.get(op.name) or (pointwise.pointwise if is_pointwise(op.name) else None)
    try:
        if rule is None or not is_stock(op.target):
            raise NoRule
        rule(t)
    except NoRule:
        t.op = op
        t.give_up()
        for step in (x for body in op.bodies for x in body.walk() if isinstance(x, Op)):
            t.freeze((axis for value in step.reads for axis in t.axes(value)), "has no rule")
    t.end()


def follow(t: Tracker, body: Body) -> None:
    """Apply each op's rule, in order."""
    for step in body.steps:
        if isinstance(step, Op) and not reads_a_size(step.target):
            _follow(t, step)


def used_values(body: Body, results: Iterable[Value]) -> set[Value]:
    """The values that reach the `results`, a write, or the model's Python."""
    used = set(results)
    for op in reversed([step for step in body.steps if isinstance(step, Op)]):
        matters = op.writes or not op.results or not used.isdisjoint(op.results)
        if matters and not reads_a_size(op.target):
            used.update(op.reads)
            for inner in op.bodies:
                used |= used_values(inner, values_in(inner.outputs))
    return used
