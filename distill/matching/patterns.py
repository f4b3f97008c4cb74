"""Names with `*`, which stands for any run of characters within one part of a name."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from distill.errors import ALL_VARIABLES, UnknownVariable, nearest
from distill.graph import OUTPUT, Names, in_order_of_modules, may_skip_layers, same_name_in_siblings

Item = TypeVar("Item")
_SEPARATORS = r"./:@\[\]"


def is_pattern(name: str) -> bool:
    return "*" in name


def _fits(pattern: str, name: str) -> bool:
    """Part by part, since one expression with many stars could take exponential time."""
    wanted, parts = (re.split(f"([{_SEPARATORS}])", text) for text in (pattern, name))
    return len(wanted) == len(parts) and all(map(fnmatchcase, parts, map(_plain, wanted)))


def _plain(part: str) -> str:
    return re.sub(r"([?\[])", r"[\1]", part)


def matches(pattern: str, names: Names) -> list[str]:
    """In the order that they are made. Layers that return tuples are known by their first part."""
    known = names.variables()
    if not pattern.startswith(OUTPUT):  # `*` is for the layers, and the output would repeat one
        known = {name: x for name, x in known.items() if x.call is None or x.call.key != OUTPUT}
    kinds = ("module", "op", "input"), ("parameter",)
    for wanted, kind in ((pattern, kinds[0]), (pattern + "[0]", kinds[0]), (pattern, kinds[1])):
        if fitting := [name for name, x in known.items() if x.kind in kind and _fits(wanted, name)]:
            return fitting if kind == kinds[1] else _with_skipped(wanted, fitting, names)
    return []


def misses_layers(pattern: str, names: Names) -> bool:
    """Whether it is about a module with weights that no run so far has reached."""
    stem = re.split(r"[/:@\[]", pattern)[0]
    for key, module in names.modules.items():
        if not names.has_run(key) and _fits(stem, key):
            has_weights = next(module.parameters(), None) is not None
            if has_weights and not isinstance(module, nn.ModuleList | nn.ModuleDict):
                return True
    return False


def _with_skipped(pattern: str, fitting: list[str], names: Names) -> list[str]:
    """With the layers that the example skipped, each in its place."""
    skipped = []
    if misses_layers(pattern, names) and may_skip_layers(names):
        alike = {x for name in fitting for x in same_name_in_siblings(name, names)}
        skipped = [x for x in sorted(alike - set(fitting)) if _fits(pattern, x) and names.has(x)]
    in_example = {call.key for call in names.program.calls}
    if not skipped and in_example.issuperset(map(names.key_of, fitting)):
        return fitting
    return in_order_of_modules(fitting + skipped, names)


def expand(name: str, names: Names) -> list[str]:
    if not is_pattern(name):
        return [name]
    if found := matches(name, names):
        return found
    known = {x.name: x for x in names.variables().values() if x.kind in ("module", "op")}
    listed = ", ".join(str(known[near]) for near in nearest(name, known))
    raise UnknownVariable(
        f"{names.role} has no variable '{name}'.\nNearest: {listed}. {ALL_VARIABLES}"
    )


def by_depth(layers: Sequence[Item], count: int) -> list[Item]:
    """`count` of the layers, evenly spaced up to the last: 4 of 12 are 2, 5, 8 and 11."""
    return [layers[-(-(index + 1) * len(layers) // count) - 1] for index in range(count)]
