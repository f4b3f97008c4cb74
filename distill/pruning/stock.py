"""The attributes in which PyTorch's layers repeat the shapes of their weights."""

from collections.abc import Iterator, Mapping
from operator import mul

from torch import nn

from distill.graph import Formula, SizeAttribute
from distill.pruning.channels import Axis
from distill.pruning.tracking import Equation, KeptCount

_CONVOLUTIONS = nn.modules.conv._ConvNd
# Attribute -> the tensors that may have its size, and on which axis.
_SIZES: dict[type | tuple[type, ...], dict[str, tuple[str, int]]] = {
    nn.Linear: {"out_features": ("weight", 0), "in_features": ("weight", 1)},
    nn.modules.batchnorm._NormBase: {"num_features": ("weight running_mean", 0)},
    nn.GroupNorm: {"num_channels": ("weight", 0)},
    nn.PReLU: {"num_parameters": ("weight", 0)},
    (nn.Embedding, nn.EmbeddingBag): {"embedding_dim": ("weight", 1)},
    nn.RNNCellBase: {"input_size": ("weight_ih", 1), "hidden_size": ("weight_hh", 1)},
    nn.MultiheadAttention: {
        "kdim": ("in_proj_weight k_proj_weight", 1),
        "vdim": ("in_proj_weight v_proj_weight", 1),
    },
}


def equations(
    model: nn.Module, stored: Mapping[int, list[Axis]], sizes: Mapping[str, int]
) -> Iterator[Equation]:
    """An equation between each such attribute and the axis that it is the size of."""
    for name, module in model.named_modules():
        prefix, trouble = f"{name}." if name else "", f"a size of '{name}' cannot follow them"
        tensors = module._parameters | module._buffers
        if isinstance(module, _CONVOLUTIONS) and (axes := stored.get(id(tensors.get("weight")))):
            names = ("out_channels", "in_channels")[:: -1 if module.transposed else 1]
            widths = (
                KeptCount(axes[0]),
                Formula(mul, KeptCount(axes[1]), SizeAttribute(prefix + "groups")),
            )
            for attribute, width in zip(names, widths, strict=True):
                yield Equation(SizeAttribute(prefix + attribute), width, trouble)
        attributes = next((table for kind, table in _SIZES.items() if isinstance(module, kind)), {})
        for attribute, (holders, place) in attributes.items():
            for axes in (stored.get(id(tensors.get(holder)), []) for holder in holders.split()):
                if len(axes) > place and len(axes[place]) == sizes.get(prefix + attribute):
                    yield Equation(
                        SizeAttribute(prefix + attribute), KeptCount(axes[place]), trouble
                    )
