"""Find a model's stacks of repeated layers in its recording."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from distill.blocks import LAYER_LISTS, is_block, likeness
from distill.graph import ModuleCall, Program, Value, values_in


@dataclass
class LayerStack:
    """The layers of a `ModuleList` or `Sequential` that hand a tensor from one to the next."""

    layers: list[nn.Module]
    # The positions of the layers that take and give one shape, and are built like most others.
    optional: list[int]

    @property
    def removable(self) -> list[nn.Module]:
        return [self.layers[position] for position in self.optional]


def _ends(calls: list[ModuleCall]) -> tuple[Value | None, Value | None]:
    """The first tensors that a layer took and returned, if it ran just once."""
    if len(calls) != 1:
        return None, None
    inputs, outputs = values_in(calls[0].input), values_in(calls[0].output)
    return next(iter(inputs), None), next(iter(outputs), None)


def _stack(
    layers: list[nn.Module], calls: Mapping[nn.Module, list[ModuleCall]]
) -> LayerStack | None:
    ends = [_ends(calls[layer] if layer._modules else []) for layer in layers]
    chained = any(a[1] and b[0] and a[1].storage == b[0].storage for a, b in pairwise(ends))
    fitting = {
        position: likeness(layers[position], shapes=False)
        for position, (taken, returned) in enumerate(ends)
        if taken and returned and taken.shape == returned.shape and is_block(layers[position])
    }
    if not (chained and fitting):
        return None
    usual = Counter(reversed(fitting.values())).most_common(1)[0][0]
    optional = [position for position, kind in fitting.items() if kind == usual]
    if sum(type(layer) is type(layers[optional[0]]) for layer in layers) < 2:
        return None
    return LayerStack(layers, optional)


def find_stacks(model: nn.Module, program: Program) -> dict[str, LayerStack]:
    """Each stack by its name in the model."""
    calls: dict[nn.Module, list[ModuleCall]] = defaultdict(list)
    for call in program.calls:
        if call.module is not None:
            calls[call.module].append(call)
    stacks = {
        name: stack
        for name, module in model.named_modules()
        if isinstance(module, LAYER_LISTS)
        if (stack := _stack(list(module._modules.values()), calls))
    }

    def inside(outer: str) -> list[str]:
        return [name for name in stacks if name != outer and name.startswith(outer and outer + ".")]

    # Of stacks in a stack, such as blocks in stages, the outer counts if most of it could go.
    for name in list(stacks):
        if name in stacks and inside(name):
            outer_wins = 2 * len(stacks[name].optional) > len(stacks[name].layers)
            for loser in inside(name) if outer_wins else [name]:
                del stacks[loser]
    return stacks
