"""Describe a layer that a run skipped by the layers of the same structure beside it in a list."""

from collections.abc import Iterator
from dataclasses import replace

from distill.blocks import repeats_of
from distill.graph.naming.draws import may_draw_its_path
from distill.graph.naming.names import Names, Variable


def may_skip_layers(names: Names) -> bool:
    """Whether a layer that the example missed might run on another batch, or another draw."""
    has_branches = any(block.kind == "branch" for block in names.blocks.values())
    return has_branches or names.program.obstacle is not None or may_draw_its_path(names.program)


def same_name_in_siblings(name: str, names: Names) -> Iterator[str]:
    """The name in each sibling layer and its own: `layers.0.ffn`, `layers.1.ffn` and so on."""
    key = names.key_of(name) or ""
    parts = key.partition("/")[0].split(".") if name.startswith(key) else []
    for depth in range(len(parts), 0, -1):
        layer = ".".join(parts[:depth])
        if parts[depth - 1].isdigit() and layer in names.modules:
            yield from (x + name.removeprefix(layer) for x in repeats_of(layer, names.modules))


def described_by_sibling(name: str, names: Names) -> Variable | None:
    """A variable that no run has reached, with the shape and axes of a sibling's that one has."""
    for other in same_name_in_siblings(name, names):
        if names.has_run(names.key_of(other) or "") and (variable := names.variable(other)):
            return replace(variable, name=name)
    return None


def in_order_of_modules(variables: list[str], names: Names) -> list[str]:
    """Sort names as their modules are registered, for when no one run has made them all."""
    places = {key: place for place, key in enumerate(names.modules)}

    def place(name: str) -> int:
        return places.get((names.key_of(name) or "").partition("/")[0], -1)

    return sorted(dict.fromkeys(variables), key=place)
