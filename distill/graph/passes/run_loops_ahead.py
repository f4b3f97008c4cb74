"""Find the layers of a recording's loops, and send their copied calls through a `LoopFuser`."""

from collections import defaultdict
from itertools import pairwise

from torch import Tensor

from distill.graph.program import Op, Program, values_in
from distill.graph.running.copy import GraphBuilder, invoke
from distill.graph.speedups.loop_fuser import FUSIBLE_OPS, LoopFuser
from distill.graph.speedups.selection import Thresholds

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


def _sliced_calls(program: Program) -> list[Op]:
    """The calls of the looped layers whose inputs are known ahead."""
    ahead: list[Op] = []
    for calls in looped_layers(program).values():
        made = {value for op in ahead for value in op.results}
        # A first step often starts otherwise than the rest, and two may be too few to tell.
        inputs = [op.reads[0] for op in calls[1:]]
        if len({value.storage for value in inputs}) < 2 or made.issuperset(inputs):
            ahead += calls
    return ahead


def _is_quick(op: Op) -> bool:
    """Whether a step without gradients takes less time than checking it against a guess."""
    weights = [value.stored for value in op.reads if value.stored is not None]
    return (
        all(x.is_cpu for x in weights)
        and sum(map(Tensor.numel, weights)) < Thresholds.looped_weights
    )


def layers_worth_fusing(program: Program, frozen: bool) -> dict[str, str]:
    """The ops' names by module, if enough can run ahead to pay for watching all the loops' ops."""
    ahead = _sliced_calls(program)
    if frozen and all(map(_is_quick, ahead)):
        return {}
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


def chains_states(program: Program) -> bool:
    """Whether every looped cell was seen to take its own last state, unchanged."""
    cells = [calls for calls in looped_layers(program).values() if "cell" in calls[0].name]
    steps = [pair for calls in cells for pair in pairwise(calls)]
    undisturbed = _undisturbed(program) if steps else set()
    return bool(steps) and all(
        op in undisturbed and before.results.keys() <= set(op.reads) for before, op in steps
    )


def run_loops_ahead(builder: GraphBuilder, program: Program) -> None:
    """Rewrite the copied calls of looped layers to go through one `LoopFuser`."""
    layers, graph = layers_worth_fusing(program, frozen=True), builder.graph
    calls = {op for op in _undisturbed(program) if op.scope in layers}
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
