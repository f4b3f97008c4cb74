"""Find a model's stacks of repeated layers in its recording."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from distill.graph import ModuleCall, Program, values_in


@dataclass
class Stack:
    """The layers of a `ModuleList` or `Sequential` that hand a tensor from one to the next."""

    layers: list[nn.Module]
    # The positions of the layers that take and give one shape, and are built like most others.
    optional: list[int]

    @property
    def removable(self) -> list[nn.Module]:
        return [self.layers[position] for position in self.optional]


def _stack(layers: list[nn.Module], calls: Mapping[Any, list[ModuleCall]]) -> Stack | None:
    ends = [
        [
            next(iter(values_in(side)), None)
            for side in (layer_calls[0].input, layer_calls[0].output)
        ]
        if len(layer_calls := calls[layer]) == 1 and layer._modules
        else [None, None]
        for layer in layers
    ]
    builds = [(type(x), tuple(name for name, _ in x.named_parameters())) for x in layers]
    chained = any(a[1] and b[0] and a[1].storage == b[0].storage for a, b in pairwise(ends))
    fitting = [
        i for i, (x, y) in enumerate(ends) if x and y and x.shape == y.shape and builds[i][1]
    ]
    if not (chained and fitting):
        return None
    usual = Counter(builds[i] for i in reversed(fitting)).most_common(1)[0][0]
    if sum(build[0] is usual[0] for build in builds) < 2:
        return None
    return Stack(layers, [i for i in fitting if builds[i] == usual])


def find_stacks(model: nn.Module, program: Program) -> dict[str, Stack]:
    """Each stack by its name in the model."""
    calls: dict[Any, list[ModuleCall]] = defaultdict(list)
    for call in program.calls:
        calls[call.module].append(call)
    stacks = {
        name: stack
        for name, module in model.named_modules()
        if isinstance(module, nn.Sequential | nn.ModuleList)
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
