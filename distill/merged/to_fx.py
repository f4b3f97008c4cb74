"""The whole merged program as one `torch.fx.GraphModule`."""

import keyword
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from distill.arguments import Arguments
from distill.errors import InputError
from distill.graph import (
    OUTPUT,
    GraphBuilder,
    check_inputs,
    export_model,
    input_spec,
    invoke,
    preserved_random_state,
)
from distill.merged.inputs import student_arguments
from distill.merged.members import MergedModels
from distill.merged.terms.term import Terms
from distill.routing import Inputs, Signature


def _route(feed: Callable[[Inputs], Arguments], like: Inputs, values: dict[str, Any]) -> Arguments:
    return feed(replace(like, values=dict(values)))


def build_graph(
    members: MergedModels,
    signature: Signature,
    terms: Terms,
    inputs: Inputs,
    names: Sequence[str],
    loss_inputs: Collection[str],
) -> fx.GraphModule:
    """The graph for calls like `inputs`. The losses read the variables `names`."""
    builder = GraphBuilder()
    order = [*inputs.positions, *inputs.values]
    nodes = {}
    for name in sorted(inputs.values, key=order.index):
        if not name.isidentifier() or keyword.iskeyword(name):  # it becomes Python source
            raise InputError(f"to_fx needs keywords that are Python names, and {name!r} is not.")
        nodes[name] = builder.graph.placeholder(name)
    values = {name: nodes[name] for name in inputs.values}
    expected = builder.constant(input_spec(inputs.values, strides=False))
    builder.call(check_inputs, values, expected)

    variables: dict[str, Any] = {}
    output = None
    for member, wanted in members.wanted([*names, OUTPUT]).items():
        if wanted:
            feed = member.feed or partial(student_arguments, signature)
            route = partial(_route, feed, replace(inputs, values={}))
            arguments = builder.call(invoke, builder.attribute("route", route), values)
            prefix = member.prefix or "student."
            with preserved_random_state():
                example = feed(inputs)
            exported = export_model(
                builder, member.model, example, arguments, wanted.values(), prefix
            )
            variables |= {name: exported[local_name] for name, local_name in wanted.items()}
            output = exported.get(OUTPUT)

    result = builder.call_module(
        "terms", terms, variables, {name: nodes.get(name) for name in loss_inputs}, output
    )
    graph = builder.finish(result, "Merged")
    graph.training = terms.training
    return graph
