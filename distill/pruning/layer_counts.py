"""Update the attributes that count a stack's layers, or tell a layer its place."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from distill.graph import attribute_values, is_count
from distill.pruning import huggingface
from distill.pruning.naming import is_of_other_side, is_within, owner_of
from distill.pruning.plan import Plan

_COUNT = re.compile(r"(layers?|blocks|depth)$|(depths|layers|blocks)\[\d+\]$")
_INDEX = re.compile(r"layer_(idx|id|index|number)$")
_PER_LAYER = re.compile(r"layer_types$|_layers$")


def renumbered(model: nn.Module, plan: Plan, depths: Mapping[str, int]) -> list[Plan]:
    """The plan with those attributes set. `depths` has the length of each of the model's stacks.

    A Hugging Face config is asked which stack a field builds. Elsewhere, names and values tell.
    Where a count might be that of a stack that stays longer, there are two plans to try: the
    first leaves the count as it is.
    """
    shallow = plan.shallower(model)
    modules = dict(shallow.named_modules())
    lengths = {**depths, **{stack: len(kept) for stack, kept in plan.layers.items()}}
    sizes: dict[str, int] = {}
    doubtful: dict[str, int] = {}
    lists: dict[str, list[int]] = {}
    for path, value in attribute_values(shallow).items():
        name, owner = path.rpartition(".")[2], owner_of(path, modules)
        around = [x for x in depths if is_within(x, owner) and not is_of_other_side(name, x)]
        if is_count(value) and _INDEX.search(name):
            for stack, kept in plan.layers.items():
                if is_within(owner, stack) and value in kept:
                    sizes[path] = kept.index(value)
        elif is_count(value) and _COUNT.search(name):
            counted = [stack for stack in around if depths[stack] == value]
            if len(depths) > 1 and not plan.layers.keys().isdisjoint(counted):
                counted = huggingface.stacks_built_by(model, path, depths) or counted
            if cut := [stack for stack in counted if stack in plan.layers]:
                agreed = len({lengths[stack] for stack in counted}) == 1
                (sizes if agreed else doubtful)[path] = lengths[cut[0]]
        elif isinstance(value, list | tuple) and _PER_LAYER.search(name):
            for stack in around:
                if stack in plan.layers and depths[stack] == len(value):
                    lists.setdefault(path, plan.layers[stack])
    choices = [sizes, sizes | doubtful] if doubtful else [sizes]
    return [replace(plan, sizes=choice, lists=lists) for choice in choices]
