"""What a model holds beside its parameters and buffers: sizes, configs and loose tensors."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from enum import Enum
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distill import trees
from distill.errors import Unsupported

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_TABLES = (dict, OrderedDict, set)
_NAMESPACES = ("types", "argparse")
_MAX_DEPTH = 3
# A longer list or dict is data, such as a vocabulary.
_MAX_LENGTH = 256


def is_count(value: Any) -> bool:
    """Whether `value` is a whole number, and no flag or enum."""
    return isinstance(value, Integral) and not isinstance(value, bool | Enum)


def _is_config(value: Any) -> bool:
    """Whether `value` is a plain object that holds settings, such as a Hugging Face config."""
    package = type(value).__module__.partition(".")[0]
    foreign = package in sys.stdlib_module_names and package not in _NAMESPACES
    is_object = type(getattr(value, "__dict__", None)) is dict
    return is_object and not (
        foreign or callable(value) or isinstance(value, Tensor | ModuleType | Enum | int)
    )


def rewrite_attributes(model: nn.Module, change: Callable[[str, Any], Any]) -> None:
    """Show `change` each attribute and each of its parts by path, and put back what it returns.

    Paths are like `attn.num_heads`, `config.hidden_size` and `norm.normalized_shape[0]`. What is
    shared has the first path that reaches it.
    """
    seen: set[int] = set()

    def visit(path: str, value: Any, depth: int) -> Any:
        changed = change(path, value)
        if changed is not value or type(value) in trees.LITERALS or id(value) in seen:
            return changed
        if isinstance(value, tuple) and len(value) <= _MAX_LENGTH:
            parts = [visit(f"{path}[{index}]", x, depth) for index, x in enumerate(value)]
            if any(new is not old for new, old in zip(parts, value, strict=True)):
                return trees.rebuild(value, dict(enumerate(parts)))
        elif isinstance(value, list | dict) and 0 < len(value) <= _MAX_LENGTH:
            seen.add(id(value))
            for key, part in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := visit(f"{path}[{key}]", part, depth)) is not part:
                    value[key] = new
        elif depth < _MAX_DEPTH and _is_config(value):
            seen.add(id(value))
            fields(path, vars(value), depth + 1)
        return value

    def fields(path: str, attributes: dict[str, Any], depth: int) -> None:
        for name, value in list(attributes.items()):
            if depth or name not in _OF_EVERY_MODULE:
                attributes[name] = visit(f"{path}.{name}" if path else name, value, depth)

    for name, module in model.named_modules():
        fields(name, vars(module), 0)


def attribute_values(model: nn.Module) -> dict[str, Any]:
    """Each attribute and each of its parts, by path."""
    values: dict[str, Any] = {}

    def note(path: str, value: Any) -> Any:
        values[path] = value
        return value

    rewrite_attributes(model, note)
    return values


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under all their names, then the tensors that are neither."""
    tensors = dict[str, Tensor](model.named_parameters(remove_duplicate=False))
    tensors |= dict(model.named_buffers(remove_duplicate=False))
    known = set(map(id, tensors.values()))
    loose = attribute_values(model).items()
    return tensors | {path: x for path, x in loose if isinstance(x, Tensor) and id(x) not in known}


def tensor_like(tensor: Tensor, data: Tensor) -> Tensor:
    """`data` as a parameter or buffer, if `tensor` is one."""
    made = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    vars(made).update(vars(tensor))
    return made


def deep_copy(model: AnyModule, replace: Callable[[str, Tensor], Tensor]) -> AnyModule:
    """A deep copy in which each tensor is what `replace` makes of it. Ties survive."""
    # Each module has a dozen empty tables of hooks, which `deepcopy` is slow over.
    tables = (x for module in model.modules() for x in vars(module).values())
    memo: dict[int, Any] = {id(x): type(x)() for x in tables if type(x) in _TABLES and not x}
    for name, tensor in tensors_of(model).items():
        if id(tensor) not in memo:
            memo[id(tensor)] = replace(name, tensor)
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise Unsupported(
            f"Pruning works on a copy, and this {type(model).__name__} cannot be copied: {error}"
        ) from error


def sharing_copy(model: AnyModule) -> AnyModule:
    """A copy whose tensors are the model's own."""
    return deep_copy(model, lambda _, tensor: tensor)


def cast_copy(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A detached copy, in `dtype` if the tensor is floating-point."""
    return tensor.detach().to(dtype if tensor.is_floating_point() else None, copy=True)


def runnable_copy(
    model: AnyModule, written: Collection[str] = (), dtype: torch.dtype | None = None
) -> AnyModule:
    """A copy that may be run, which can change buffers, caches and the `written` parameters.

    The other parameters share their memory with the model's.
    """

    def copy_tensor(name: str, tensor: Tensor) -> Tensor:
        shares = dtype is None and isinstance(tensor, nn.Parameter) and name not in written
        return tensor_like(tensor, tensor.detach() if shares else cast_copy(tensor, dtype))

    return deep_copy(model, copy_tensor)
