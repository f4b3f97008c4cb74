"""What the recorder needs to know about PyTorch's functions."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from distill.graph import trees

_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()
_AUGMENTED = frozenset(f"__i{name}__" for name in _ARITHMETIC)
_SPELLINGS = {f"__{kind}{name}__": name for name in _ARITHMETIC for kind in ("", "r", "i")}

# Reads that the guards on inputs and weights already cover.
METADATA = frozenset(
    """dim ndim ndimension dtype device layout type is_cuda is_cpu is_meta is_mps is_xpu is_xla
    is_sparse is_nested is_quantized is_mkldnn is_floating_point is_complex is_signed
    element_size itemsize get_device result_type is_inference _version""".split()
)
# The same, unless the tensor's shape depends on data.
SIZES = frozenset(
    "shape size numel nelement __len__ stride is_contiguous storage_offset nbytes".split()
)
# Reads that say nothing where gradients are off.
AUTOGRAD = frozenset({"requires_grad", "is_leaf", "grad_fn"})
# Ways for a tensor's memory to leave PyTorch's sight.
ESCAPES = {
    "numpy": "goes through NumPy",
    "__array__": "goes through NumPy",
    **dict.fromkeys(
        ("data_ptr", "storage", "untyped_storage", "__dlpack__", "__cuda_array_interface__"),
        "reads a tensor's raw memory",
    ),
}

_SHAPED_BY_DATA = ("nonzero", "argwhere", "unique", "arange", "range", "histogram", "lstsq")
# These take integer or boolean tensors, yet never as sizes.
_SHAPED_BY_SHAPES = frozenset(
    """embedding gather index_select masked_fill add sub mul div eq ne lt le gt ge and or
    invert to float long bool clone cumsum unsqueeze scaled_dot_product_attention""".split()
)


def is_bookkeeping(func: Any) -> bool:
    """Whether a call only switches gradients, which each op records, or marks a profile."""
    is_profiler = getattr(func, "__module__", None) == "torch._ops.profiler"
    return is_profiler or func is torch._C._set_grad_enabled


def reads_a_size(func: Any) -> bool:
    return raw_name(func) in SIZES


def is_stock(func: Any) -> bool:
    """False for an extension's op, whose name says nothing of what it does."""
    if not isinstance(func, (OpOverload, OpOverloadPacket)):
        return True
    return str(func).startswith(("aten.", "torchvision."))


@cache
def is_pointwise(name: str) -> bool:
    """Whether PyTorch says so of its op of this name."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, OpOverloadPacket) else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def attribute_name(accessor: Any) -> str:
    """The attribute that a descriptor's bound `__get__` or `__set__` is for."""
    return str(getattr(accessor.__self__, "fget", accessor.__self__).__name__)


def raw_name(func: Any) -> str:
    """The function's own name; for an attribute such as `x.shape`, the attribute's."""
    name = getattr(func, "__name__", type(func).__name__)
    return attribute_name(func) if name == "__get__" else str(name).partition(".")[0]


def variable_name(raw: str) -> str:
    """The name users see: `a + b`, `a += b`, `b.add_(a)` and `torch.add` are all `add`."""
    return _SPELLINGS.get(raw, raw).strip("_").replace("truediv", "div")


def written(func: Any, raw: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call says it will change in place."""
    if isinstance(func, (OpOverload, OpOverloadPacket)):
        overload = func if isinstance(func, OpOverload) else getattr(func, func.overloads()[0])
        schema = overload._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        return trees.tensors_in([given.get(item.name) for item in schema if item.is_write])
    if raw.startswith("embedding") and kwargs.get("max_norm") is not None:
        return [args[1]]
    in_place = (
        (raw.endswith("_") and not raw.endswith("__"))
        or raw in _AUGMENTED
        or raw in ("__setitem__", "__set__")
        or kwargs.get("inplace")
    )
    return trees.tensors_in([*args, *kwargs.values()][:1] if in_place else kwargs.get("out"))


def may_be_shaped_by_data(func: Any, name: str, tensors: Sequence[Tensor]) -> bool:
    """False only where the result's shape surely follows from the arguments' shapes."""
    if not tensors or name in _SHAPED_BY_SHAPES:
        return False
    if name.startswith(_SHAPED_BY_DATA) or isinstance(func, (OpOverload, OpOverloadPacket)):
        return True
    lone_condition = name == "where" and len(tensors) == 1
    return lone_condition or not all(tensor.is_floating_point() for tensor in tensors)


def results_of(result: Any) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """The tensors that a function returned, each with the indices that lead to it."""
    if isinstance(result, Tensor):
        yield (), result
    elif isinstance(result, (tuple, list)) and not isinstance(result, torch.Size):
        for index, part in enumerate(result):
            for path, tensor in results_of(part):
                yield (index, *path), tensor
