"""Prepare a frozen model's weights once: with BatchNorm folded in, cast, and laid out for speed.

Whatever depends on weights alone moves to a graph of its own, which runs again when they change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from distill import trees
from distill.graph import modes
from distill.graph.running.copy import GraphBuilder

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_LOWERED = (*_CONVOLUTIONS, "linear", "addmm", "matmul")


def folded(weight: Tensor, bias: Tensor | None, mean: Tensor, variance: Tensor, *rest: Any) -> Any:
    """A convolution's weight and bias with the BatchNorm after it folded in."""
    scale, shift, eps = rest
    return nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, eps, scale, shift)


def lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype is torch.float32 else tensor


def channels_last(weight: Tensor) -> Tensor:
    return torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)


def row_major(values: Any) -> Any:
    return trees.map_tensors(lambda x: x.contiguous() if x.ndim > 2 else x, values)


def cloned(value: Any) -> Any:
    return trees.map_tensors(Tensor.clone, value)


def _constants(builder: GraphBuilder) -> dict[fx.Node, None]:
    """The nodes that depend on weights alone, in the graph's order."""
    constants: dict[fx.Node, None] = {}
    for node in builder.graph.nodes:
        inputs = node.all_input_nodes
        is_pure = node.meta.get("pure") and inputs and all(x in constants for x in inputs)
        if node.op == "get_attr" or is_pure:
            constants[node] = None
    return constants


def _pure(builder: GraphBuilder, function: Callable[..., Any], *args: Any) -> fx.Node:
    node = builder.call(function, *args)
    node.meta["pure"] = True
    return node


def _fold_norms(builder: GraphBuilder) -> None:
    constants, graph = _constants(builder), builder.graph
    for norm in [x for x in graph.nodes if x.target is torch.nn.functional.batch_norm]:
        layer, *statistics = norm.args
        options = norm.kwargs
        if (
            layer.meta.get("name") in _CONVOLUTIONS
            and layer.meta["plain"]
            and len(layer.users) == 1
            and len(layer.args) > 2
            and None not in statistics
            and not options["training"]
            and all(x in constants for x in (*layer.all_input_nodes[1:], *norm.all_input_nodes[1:]))
        ):
            with graph.inserting_before(layer):
                parts = (
                    *layer.args[1:3],
                    *statistics,
                    options["weight"],
                    options["bias"],
                    options["eps"],
                )
                if any(isinstance(x, fx.Node) and x > layer for x in parts):
                    continue
                pair = _pure(builder, folded, *parts)
                weight, bias = (_pure(builder, _part, pair, index) for index in (0, 1))
            layer.args = (layer.args[0], weight, bias, *layer.args[3:])
            norm.replace_all_uses_with(layer)
            graph.erase_node(norm)


def _part(pair: tuple[Tensor, Tensor], index: int) -> Tensor:
    return pair[index].detach()


def _prepare(builder: GraphBuilder, device: str, lay_out: bool) -> bool:
    """Cast and lay out the weights of products. Returns whether any is now channels last."""
    constants, dtype, changed = _constants(builder), dict(modes.autocast_state()).get(device), False
    nodes = [x for x in builder.graph.nodes if x.meta.get("name") in _LOWERED and x.meta["plain"]]
    for node in nodes:
        with builder.graph.inserting_before(node):
            for place, weight in enumerate(node.args[:3]):
                if isinstance(weight, fx.Node) and weight in constants and node not in constants:
                    if lay_out and place == 1 and node.meta["name"] == "conv2d":
                        weight, changed = _pure(builder, channels_last, weight), True
                    node.update_arg(
                        place, _pure(builder, lowered, weight, dtype) if dtype else weight
                    )
    return changed


def fold_weights(
    builder: GraphBuilder, results: fx.Node, device: str, lay_out: bool
) -> tuple[Any, fx.GraphModule | None]:
    """Move all that depends on weights alone out of the builder's graph.

    Returns the new results, and a graph of the moved ops, whose values the builder's graph now
    takes as its last inputs.
    """
    graph, taps = builder.graph, results
    _fold_norms(builder)
    tapped = taps.all_input_nodes
    if _prepare(builder, device, lay_out):
        results = builder.call(row_major, results)
    constants = _constants(builder)
    for node in [x for x in tapped if x in constants]:  # its reader may change it
        with graph.inserting_before(taps):
            taps.replace_input_with(node, builder.call(cloned, node))
    computed = [node for node in constants if node.op != "get_attr"]
    needed = [node for node in computed if not constants.keys() >= node.users.keys()]
    if not needed:
        return results, None
    weights_builder, copies = GraphBuilder(), dict[fx.Node, fx.Node]()

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            is_held = node.op == "get_attr"
            copies[node] = (
                weights_builder.attribute(str(node.target), builder.held(node))
                if is_held
                else weights_builder.graph.node_copy(node, copy)
            )
        return copies[node]

    for node in computed:
        copy(node)
    place = next(node for node in graph.nodes if node.op != "placeholder")
    for index, node in enumerate(needed):
        with graph.inserting_before(place):
            node.replace_all_uses_with(
                graph.placeholder(f"prepared{index}"), lambda x: x not in constants
            )
    for node in reversed(computed):
        graph.erase_node(node)
    return results, weights_builder.finish([copies[node] for node in needed], "Weights")
