"""A model's repeated blocks, as its modules show them.

A block is a module that is made of other modules and has weights. It is repeated where it stands
in a series: in a list of layers, or among modules whose names differ only in a last number. What
only a run can tell, such as whether one block feeds the next, is left to the callers.
"""

from collections.abc import Hashable, Mapping

from torch import nn

LAYER_LISTS = (nn.ModuleList, nn.Sequential)
CONTAINERS = (*LAYER_LISTS, nn.ModuleDict)


def has_weights(module: nn.Module | None) -> bool:
    """Whether there is a module, with a parameter at any depth."""
    return module is not None and next(module.parameters(), None) is not None


def share_parameters(first: nn.Module, second: nn.Module) -> bool:
    """Whether some parameter is in both."""
    return not set(map(id, first.parameters())).isdisjoint(map(id, second.parameters()))


def is_block(module: nn.Module | None) -> bool:
    """Whether a module is made of other modules and has weights."""
    return module is not None and bool(module._modules) and has_weights(module)


def series_of(name: str) -> str | None:
    """A module's name less its number: `layers.` for `layers.3`, `conv` for `conv2`, else None."""
    series = name.rstrip("0123456789")
    return None if series == name else series


def likeness(module: nn.Module, *, shapes: bool = True) -> Hashable:
    """What a module shares with its repeats: its class, and its weights' names and shapes.

    Classes go by name, since a parametrization gives each module a class to itself.
    """
    weights = tuple(
        (name, weight.shape if shapes and not nn.parameter.is_lazy(weight) else None)
        for name, weight in module.named_parameters()
    )
    return type(module).__module__, type(module).__qualname__, weights


def repeats_of(name: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """The names of the modules in the series of `name` that are like it, itself among them."""
    if (series := series_of(name)) is None:
        return [name]
    wanted = likeness(modules[name])
    return [x for x in modules if series_of(x) == series and likeness(modules[x]) == wanted]


def outermost_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost blocks in the model's lists of layers. A list in a list is looked into."""
    blocks = []
    for child in model.children():
        if isinstance(model, LAYER_LISTS) and is_block(child) and not isinstance(child, CONTAINERS):
            blocks.append(child)
        else:
            blocks += outermost_blocks(child)
    return blocks
