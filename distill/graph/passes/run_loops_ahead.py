"""Find the layers of a recording's loops, and send their copied calls through a `LoopFuser`."""

from collections import defaultdict

from distill.graph.program import Op, Program, values_in
from distill.graph.running.copy import GraphBuilder, invoke
from distill.graph.speedups.loop_fuser import FUSIBLE_OPS, LoopFuser

# Running a linear layer ahead saves about as much as watching this many ops costs.
_OPS_A_LAYER = 8


def looped_layers(program: Program) -> dict[str, list[Op]]:
    """The ops that could run ahead, by the key of the looped module that calls them."""
    looped = {call.key for call in program.calls if call.looped and call.module is not None}
    layers = defaultdict(list)
    for op in program.body.steps:
        if isinstance(op, Op) and op.name in FUSIBLE_OPS and op.scope in looped and not op.context:
            layers[op.scope].append(op)
    return {} if program.obstacle else layers


def layers_worth_fusing(program: Program) -> dict[str, str]:
    """The ops' names by module, if enough can run ahead to pay for a function mode over all."""
    ahead: list[Op] = []
    for calls in looped_layers(program).values():
        made = {value for op in ahead for value in op.results}
        # A first step often starts otherwise than the rest, and two may be too few to tell.
        inputs = [op.reads[0] for op in calls[1:]]
        if len({value.storage for value in inputs}) < 2 or made.issuperset(inputs):
            ahead += calls
    ops = (step for step in program.body.steps if isinstance(step, Op))
    looped = sum(bool(program.loops.over_steps(op.site)) for op in ops)
    pays = any("cell" in op.name for op in ahead) or _OPS_A_LAYER * len(ahead) >= looped
    return {op.scope: op.name for op in ahead} if pays else {}


def returns_inner_states(program: Program) -> bool:
    """Whether the output has a state that a cell goes on from, whose gradient users may ask for."""
    cells = (op for ops in looped_layers(program).values() for op in ops if "cell" in op.name)
    carried = {value for op in cells for value in op.reads}
    return not carried.isdisjoint(values_in(program.calls[-1].output))


def _undisturbed(program: Program) -> set[Op]:
    """The calls of the layers whose inputs, weights and results nothing writes once they begin."""
    ops = [step for step in program.body.steps if isinstance(step, Op)]
    places = {op: place for place, op in enumerate(ops)}
    last_write = {storage: places[op] for op in ops for storage in op.writes}
    if any(op.opaque for op in ops):
        return set()
    undisturbed = set()
    for calls in looped_layers(program).values():
        values = (value for op in calls for value in (*op.reads, *op.results))
        if all(last_write.get(value.storage, -1) < places[calls[0]] for value in values):
            undisturbed.update(calls)
    return undisturbed


def run_loops_ahead(builder: GraphBuilder, program: Program) -> None:
    """Rewrite the copied calls of looped layers to go through one `LoopFuser`."""
    calls, graph = _undisturbed(program), builder.graph
    nodes = [
        node for node in graph.nodes if builder.origins.get(node) in calls and node.meta["plain"]
    ]
    if not nodes:
        return
    with graph.inserting_before(nodes[0]):
        fuser = builder.call(invoke, builder.attribute("loop_fuser", LoopFuser))
    for node in nodes:
        op = builder.origins[node]
        args = node.args[1:] if node.target is invoke else node.args
        with graph.inserting_before(node):
            lead = fuser, op.name, builder.attribute("kernel", op.target)
        node.op, node.target, node.args = "call_method", "op", (*lead, *args)
