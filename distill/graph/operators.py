"""What the recorder needs to know about PyTorch's functions."""

from collections.abc import Iterator, Sequence
from functools import cache
from operator import is_
from typing import Any

import torch
from torch import Tensor

from distill import trees
from distill.graph import private

_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()
_AUGMENTED = frozenset(f"__i{name}__" for name in _ARITHMETIC)
_SPELLINGS = {f"__{kind}{name}__": name for name in _ARITHMETIC for kind in ("", "r", "i")}

# Reads that the guards on inputs and weights already cover.
METADATA = frozenset(
    """dim ndim ndimension dtype device layout type is_cuda is_cpu is_meta is_mps is_xpu is_xla
    is_sparse is_nested is_quantized is_mkldnn is_floating_point is_complex is_signed
    element_size itemsize get_device result_type is_inference""".split()
)
# Reads that they cover too, unless the tensor's shape depends on data.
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
    """embedding gather index_select masked_fill and or xor invert to type_as float long int bool
    clone cat concat stack expand_as view_as cross_entropy scaled_dot_product_attention""".split()
)
# The same, as long as only the first argument is such a tensor.
_SHAPED_BY_FIRST = frozenset(
    """view reshape expand repeat flatten squeeze unsqueeze transpose permute t T mT contiguous
    detach unflatten movedim swapaxes broadcast_to tile amax amin max min mean argsort data
    unbind split chunk narrow select flip roll pad tril triu diff cumsum sum all any argmax half
    double type cpu new_ones new_zeros new_full ones_like zeros_like full_like""".split()
)
_DRAWING = ("dropout", "gumbel_softmax", "rrelu", "fractional_max_pool")


def reads_a_size(func: Any) -> bool:
    return raw_name(func) in SIZES


def is_stock(func: Any) -> bool:
    """Whether `func` is PyTorch's, torchvision's or ours. An extension's name tells nothing."""
    if private.is_operator(func):
        return str(func).startswith(("aten.", "torchvision."))
    module = getattr(func, "__module__", None) or "torch"  # a method written in C has none
    return f"{module}.".startswith(("torch.", "torchvision.", "distill.graph.ops."))


def _has_tag(name: str, tag: torch.Tag) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if private.is_overload_packet(packet) else ()
    return any(tag in getattr(packet, overload).tags for overload in overloads)


@cache
def is_pointwise(name: str) -> bool:
    """Whether PyTorch tags its op of this name as pointwise."""
    return _has_tag(name, torch.Tag.pointwise)


@cache
def may_draw(name: str) -> bool:
    """Whether PyTorch's function of this name draws random numbers for some arguments."""
    return any(word in name for word in _DRAWING) or _has_tag(
        name, torch.Tag.nondeterministic_seeded
    )


def attribute_name(accessor: Any) -> str:
    """The attribute that a descriptor's bound `__get__` or `__set__` is for."""
    return str(getattr(accessor.__self__, "fget", accessor.__self__).__name__)


def raw_name(func: Any) -> str:
    """The function's own name; for an attribute such as `x.shape`, the attribute's."""
    name = getattr(func, "__name__", type(func).__name__)
    return attribute_name(func) if name == "__get__" else str(name).partition(".")[0]


def variable_name(op_name: str) -> str:
    """The name users see: `a + b`, `a += b`, `b.add_(a)` and `torch.add` are all `add`."""
    return _SPELLINGS.get(op_name, op_name).strip("_").replace("truediv", "div")


def may_write(func: Any, op_name: str) -> bool:
    """Whether the function may change a tensor even where no keyword tells it to."""
    is_in_place = op_name.endswith("_") and not op_name.endswith("__")
    is_special = op_name in _AUGMENTED or op_name in ("__setitem__", "__set__")
    return is_in_place or is_special or private.is_operator(func)


def written(func: Any, op_name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call says it will change in place."""
    if private.is_operator(func):
        schema = private.operator_arguments(func)
        arguments = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        return trees.tensors_in(
            [
                arguments.get(argument_schema.name)
                for argument_schema in schema
                if argument_schema.is_write
            ]
        )
    if op_name.startswith("embedding") and kwargs.get("max_norm") is not None:
        return [args[1]]
    in_place = may_write(func, op_name) or kwargs.get("inplace")
    return trees.tensors_in([*args, *kwargs.values()][:1] if in_place else kwargs.get("out"))


def _indexes_by_position(index: Any) -> bool:
    """Whether the tensors in a subscript are all lists of positions, and no masks or bounds."""
    parts = index if type(index) is tuple else (index,)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    are_positions = all(x.dtype not in (torch.bool, torch.uint8) for x in tensors)
    return are_positions and len(tensors) == len(trees.tensors_in(parts))


def may_be_shaped_by_data(
    func: Any, name: str, args: Sequence[Any], tensors: Sequence[Tensor]
) -> bool:
    """Whether the result's shape may depend on the tensors' contents. True if in doubt."""
    if not tensors:
        return False
    if name.startswith(_SHAPED_BY_DATA) or private.is_operator(func) or not is_stock(func):
        return True
    if name == "where":
        return len(args) == 1 and len(tensors) == 1
    if name == "getitem":
        return not _indexes_by_position(args[1])
    if name in _SHAPED_BY_SHAPES or is_pointwise(name):
        return False
    maybe_sizes = tensors[1:] if name in _SHAPED_BY_FIRST else tensors
    return not all(tensor.is_floating_point() for tensor in maybe_sizes)


def results_of(result: Any) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """The tensors that a function returned, each with the indices that lead to it."""
    if isinstance(result, Tensor):
        yield (), result
    elif isinstance(result, (tuple, list)) and not isinstance(result, torch.Size):
        for index, part in enumerate(result):
            for path, tensor in results_of(part):
                yield (index, *path), tensor


def is_any_patched() -> bool:
    """Whether a tensor's method or a functional is not PyTorch's own.

    A function mode is handed ops by their names, so it would apply such a patch twice.
    """
    members = (*vars(torch.Tensor).values(), *vars(torch.nn.functional).values())
    if len(members) != len(_stock_members) or not all(map(is_, members, _stock_members)):
        if any(map(_is_foreign, members)):
            return True
        _stock_members[:] = members
    return False


def _is_foreign(member: Any) -> bool:
    if isinstance(member, type) or not callable(member):
        return False
    home = getattr(member, "__globals__", {}).get("__name__", type(member).__module__)
    return home.partition(".")[0] not in ("torch", "builtins", "typing")


# The members that `is_any_patched` last saw, if they were all PyTorch's.
_stock_members: list[Any] = []
