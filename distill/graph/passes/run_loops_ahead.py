"""Send the copied calls of a loop's stock layers through `Ahead`."""

from torch import fx

from distill.graph.faster.ahead import KINDS, Ahead, looped_layers
from distill.graph.program import Program
from distill.graph.running.copy import Builder, invoke


def run_loops_ahead(builder: Builder, program: Program, ahead: Ahead) -> None:
    layers, graph = looped_layers(program), builder.graph
    for node in list(graph.nodes):
        kind, args = node.meta.get("name"), node.args
        if node.meta.get("scope") in layers and kind in KINDS.values() and node.meta["plain"]:
            with graph.inserting_before(node):
                lead: tuple[fx.Node, ...] = builder.attribute("ahead", ahead.op), kind
                if node.target is not invoke:
                    lead += (builder.attribute("kernel", node.target),)
            # An embedding's keywords only bear on its gradient.
            node.target, node.args, node.kwargs = invoke, (*lead, *args), {}
