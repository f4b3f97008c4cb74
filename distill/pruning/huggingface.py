"""Keep a Hugging Face student within what its config can say, so that it reloads by itself."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from distill.graph import preserved_random_state, rewrite_attributes
from distill.pruning.groups import Group

_MLP = re.compile(r"intermediate_size|ffn_|n_inner|hidden_dim|d_ff")


def config_of(model: nn.Module) -> Any:
    """The config of a Hugging Face model, and None for any other."""
    is_pretrained = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
    return getattr(model, "config", None) if is_pretrained else None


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
    residual = None
    for group in (x for x in groups if "heads" not in x.kinds or "residual" in x.kinds):
        if len(heads) == 1 and group.channels == getattr(config, "hidden_size", None):
            follow(group, *heads.values())
        elif residual is not None and group.kinds == ("mlp",) and not states_mlp:
            follow(group, residual)
        residual = group if "residual" in group.kinds else residual
    return parts


def implied_sizes(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Sizes that the config must now state: GPT-2's omits an MLP of four times its width."""
    inner = [
        shape[0] for name, shape in shapes.items() if name.endswith(("c_fc.bias", "fc_in.bias"))
    ]
    unsaid = getattr(config_of(model), "n_inner", 0) is None
    return {"config.n_inner": inner[0]} if inner and unsaid else {}


def saved_config(model: nn.Module) -> Any:
    """The model's config as it is read back from `config.json`."""
    config = config_of(model)
    entries = json.loads(config.to_json_string())
    return type(config).from_dict(entries, attn_implementation=config._attn_implementation)


def built_without_weights(model: nn.Module, config: Any) -> nn.Module:
    """A new model of the same class, with real buffers and its parameters on the meta device."""
    thread = threading.get_ident()

    def to_meta(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta), preserved_random_state():
        return type(model)(config)


def stacks_built_by(model: nn.Module, path: str, depths: Mapping[str, int]) -> list[str]:
    """The stacks that lose a layer when the config's field at `path` is lowered by one.

    T5's `num_layers` builds its encoder alone, though its name does not say so.
    """
    if config_of(model) is None or not path.startswith("config."):
        return []
    holder = nn.Module()
    try:
        holder.config = saved_config(model)
        rewrite_attributes(holder, lambda at, value: value - 1 if at == path else value)
        modules = dict(built_without_weights(model, holder.config).named_modules())
    except Exception:  # each config refuses with another error
        return []
    return [x for x in depths if x in modules and len(modules[x]._modules) == depths[x] - 1]
