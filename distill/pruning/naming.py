"""Update the sizes that a model holds but never uses, such as `num_features`.

No op tells what these mean. Their names and old values do.
"""

import re
from collections import Counter
from collections.abc import Container

from distill.graph import values_in
from distill.pruning.channels import Axis, ChannelRole
from distill.pruning.removal import Removal

_WIDTH = re.compile(
    r"dim|size|width|channel|feature|hidden|embd|embed|planes|chs|inner|d_model|d_ff|^n[xf]$"
)
_INNER = re.compile(r"intermediate|ffn|mlp|d_ff")
_HEADS = re.compile(r"(heads|n_?head|key_value_groups)$")
_NO_WIDTH = re.compile(
    r"(?<!all_)head_?(dim|size)|key_dim|kernel|patch|window|image|img|grid|vocab|max_|batch|"
    r"block_size|chunk|pool_|group|stride|num_embeddings|reduction|len|cfg|yaml"
)


def owner_of(path: str, modules: Container[str]) -> str:
    """The name of the module that holds the attribute at `path`."""
    while path not in modules:
        path = path.rpartition(".")[0]
    return path


def is_within(name: str, owner: str) -> bool:
    """Whether `name` is the module `owner`, or lies inside it. The model itself has no name."""
    return not owner or f"{name}.".startswith(f"{owner}.")


def is_of_other_side(attribute: str, module: str) -> bool:
    """Whether the attribute's name says encoder or decoder, and the module's name does not."""
    return any(side in attribute and side not in module for side in ("encoder", "decoder"))


def _axes_of(removal: Removal, key: str, name: str) -> list[Axis]:
    """The axes that the attribute `name` of the module `key` may be the size of."""
    analysis, facts = removal.analysis, removal.analysis.facts
    if _HEADS.search(name):
        inside = [x for x in analysis.modules if is_within(x, key)]
        inside = [x for x in inside if not is_of_other_side(name, x)] or inside
        axes = (axis for module in inside for axis in analysis.visible(module))
        roles = ChannelRole.HEADS | ChannelRole.PREFERRED
        return [axis for axis in axes if facts.channels.role(axis) & roles]
    side = re.search(r"(?:^|_)(in|out)(?:put)?(?:_|planes|$)", name)
    if side and (call := analysis.calls.get(key)):
        values = values_in(call.input if side[1] == "in" else call.output)
        return [axis for value in values[:1] for axis in facts.axes.get(value, ())]
    layers = [x for x in facts.layers if is_within(x.name, key.removeprefix("self."))]
    layers = [x for x in layers if not is_of_other_side(name, x.name)] or layers
    widths = [axis for layer in layers for axis in (layer.made, layer.taken) if axis is not None]
    if _INNER.search(name):
        return [axis for axis in widths if ChannelRole.HEADS not in facts.channels.role(axis)]
    weights = analysis.modules[key].parameters()
    return widths or [axis for weight in weights for axis in facts.stored.get(id(weight), ())]


def unused_sizes(removal: Removal) -> dict[str, int]:
    """The new value of each such attribute that changes, by its path."""
    analysis, equations = removal.analysis, removal.grouping.equations
    keys = {name: key for key in analysis.modules for name in (key, key.removeprefix("self."))}
    changed: dict[str, int] = {}
    for path, old in analysis.sizes.items():
        name = re.sub(r"\[\d+\]", "", path.rpartition(".")[2])
        is_size = _HEADS.search(name) or (_WIDTH.search(name) and not _NO_WIDTH.search(name))
        if old < 2 or path in equations.bound or not is_size:
            continue
        owner = owner_of(path, keys)
        axes = [axis for axis in _axes_of(removal, keys[owner], name) if len(axis) == old]
        for new, _ in Counter(map(removal.width, axes)).most_common(1):
            if new != old and equations.allow(path, removal.removed, removal.sizes | {path: new}):
                changed[path] = new
    return changed
