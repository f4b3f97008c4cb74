"""Put one model's ops, with their guards, into a graph that has no Python to fall back on."""

import operator
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from torch import fx

from distill.errors import Unsupported
from distill.graph import hooks, modes
from distill.graph.arguments import Arguments
from distill.graph.model import Model
from distill.graph.passes.drop_dead_ops import Keep, drop_dead_ops
from distill.graph.running import guards
from distill.graph.running.copy import Builder, copy_program


def export_model(
    builder: Builder,
    model: Model,
    example: Arguments,
    arguments: fx.Node,
    wanted: Iterable[str],
    prefix: str,
) -> dict[str, Any]:
    """Record `model` on `example`, and apply its ops to what the node `arguments` gives."""
    with modes.frozen(model.module) if model.frozen else nullcontext():
        program = model.record(example, for_graph=True)
    hook = None if model.frozen else hooks.user_hook(model.module, backward=True)
    obstacle = guards.unguardable(example) or program.obstacle
    if obstacle or hook:
        reason = obstacle or f"there is a backward hook on {hook}"
        raise Unsupported(
            f"No graph can stand for {model.role}, because {reason}. "
            "Call merged itself, which runs such a model as its own Python."
        )
    model.names.learn(program)
    taps, stored = model.resolve(list(wanted))

    graph = builder.graph
    expected = builder.constant(guards.signature(example, strides=False))
    tensors = builder.call(guards.check_inputs, arguments, expected)
    inputs = [builder.call(operator.getitem, tensors, i) for i in range(len(program.body.inputs))]
    found = {name: builder.attribute(prefix + name, tensor) for name, tensor in stored.items()}
    if model.frozen:

        def own_copy(node: fx.Node) -> fx.Node:
            return graph.call_method("clone", (graph.call_method("detach", (node,)),))

        inputs = list(map(own_copy, inputs))
        found = {name: own_copy(node) for name, node in found.items()}
    plan = drop_dead_ops(program, taps, Keep.GUARDS if model.frozen else Keep.EVERYTHING)
    return found | copy_program(builder, program, plan, inputs, prefix, detach=model.frozen)
