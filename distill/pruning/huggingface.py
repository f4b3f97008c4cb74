"""Keep a Hugging Face student within what its config can say, so that it reloads by itself."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distill.graph import attributes
from distill.graph.modes import preserved_random_state
from distill.pruning.groups import Group

_MLP = re.compile(r"intermediate_size|ffn_|n_inner|hidden_dim|d_ff")


def config_of(model: nn.Module) -> Any:
    is_theirs = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
    return getattr(model, "config", None) if is_theirs else None


def expressible(
    model: nn.Module, groups: Sequence[Group], parts: Mapping[str, int]
) -> dict[str, int]:
    """The amounts, rounded so that the sizes which a config derives from others still agree.

    The width is the heads' together, a pooler is as wide, and an MLP may be a multiple of it.
    """
    config, parts = config_of(model), dict(parts)
    groups = [] if config is None else [group for group in groups if group.name in parts]

    def follow(group: Group, leader: Group) -> None:
        if not group.parts % leader.parts:
            parts[group.name] = group.parts // leader.parts * parts[leader.name]

    heads = {(x.parts, parts[x.name]): x for x in groups if "heads" in x.kinds}
    states_mlp = any(map(_MLP.search, getattr(config, "__dict__", ())))
    trunk = None
    for group in (x for x in groups if "heads" not in x.kinds or "residual" in x.kinds):
        if len(heads) == 1 and group.channels == getattr(config, "hidden_size", None):
            follow(group, *heads.values())
        elif trunk is not None and group.kinds == ("mlp",) and not states_mlp:
            follow(group, trunk)
        trunk = group if "residual" in group.kinds else trunk
    return parts


def implied_sizes(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """GPT-2's config leaves the MLP's width unsaid while it is four times the model's."""
    inner = [
        shape[0] for name, shape in shapes.items() if name.endswith(("c_fc.bias", "fc_in.bias"))
    ]
    unsaid = getattr(config_of(model), "n_inner", 0) is None
    return {"config.n_inner": inner[0]} if inner and unsaid else {}


def reloads(student: nn.Module, used: Mapping[str, int]) -> bool:
    """Whether its config builds it, with the same shapes and the same sizes in use."""
    config = config_of(student)
    try:
        with torch.device("meta"), preserved_random_state():
            built = type(student)(type(config).from_dict(copy.deepcopy(config.to_dict())))
    except Exception:  # each config refuses in its own way
        return False
    shapes = [{x: t.shape for x, t in each.state_dict().items()} for each in (student, built)]
    held = attributes.held(built)
    return shapes[0] == shapes[1] and all(held.get(x, size) == size for x, size in used.items())
