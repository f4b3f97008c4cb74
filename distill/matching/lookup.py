"""Find the variables of a model that a pattern of names stands for."""

import re
from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from distill.blocks import has_weights
from distill.errors import ALL_VARIABLES, UnknownVariable, nearest
from distill.graph import OUTPUT, Names, in_order_of_modules, may_skip_layers, same_name_in_siblings
from distill.patterns import is_pattern, matches_by_part

Item = TypeVar("Item")


def matches(pattern: str, names: Names) -> list[str]:
    """The names that fit, in the order that they are made. A tuple is known by its first part."""
    known = list(names.variables().values())
    if not pattern.startswith(OUTPUT):  # `*` is for the layers, and the output would repeat one
        known = [x for x in known if x.call is None or x.call.key != OUTPUT]
    computed = [x.name for x in known if x.kind != "parameter"]
    for wanted in (pattern, pattern + "[0]"):
        if fitting := [name for name in computed if matches_by_part(wanted, name)]:
            return _with_skipped(wanted, fitting, names)
    return [x.name for x in known if x.kind == "parameter" and matches_by_part(pattern, x.name)]


def misses_layers(pattern: str, names: Names) -> bool:
    """Whether the pattern is about a module with weights that no run so far has reached."""
    stem = re.split(r"[/:@\[]", pattern)[0]
    return any(
        has_weights(module) and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        for key, module in names.modules.items()
        if not names.has_run(key) and matches_by_part(stem, key)
    )


def _with_skipped(pattern: str, fitting: list[str], names: Names) -> list[str]:
    """The fitting names with those of the layers that the example skipped, each in its place."""
    skipped = []
    if misses_layers(pattern, names) and may_skip_layers(names):
        alike = {x for name in fitting for x in same_name_in_siblings(name, names)}
        others = sorted(alike.difference(fitting))
        skipped = [name for name in others if matches_by_part(pattern, name) and names.has(name)]
    in_example = {call.key for call in names.program.calls}
    if not skipped and in_example.issuperset(map(names.key_of, fitting)):
        return fitting
    return in_order_of_modules(fitting + skipped, names)


def expand(name: str, names: Names) -> list[str]:
    """The names that a pattern stands for, or a plain name alone. No match is an error."""
    if not is_pattern(name):
        return [name]
    if fitting := matches(name, names):
        return fitting
    known = {x.name: x for x in names.variables().values() if x.kind in ("module", "op")}
    listed = ", ".join(str(known[near]) for near in nearest(name, known))
    raise UnknownVariable(
        f"{names.role} has no variable '{name}'.\nNearest: {listed}. {ALL_VARIABLES}"
    )


def by_depth(layers: Sequence[Item], count: int) -> list[Item]:
    """`count` of the layers, evenly spaced up to the last: 4 of 12 are 2, 5, 8 and 11."""
    return [layers[-(-(index + 1) * len(layers) // count) - 1] for index in range(count)]
