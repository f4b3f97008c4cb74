"""Nested values: tuples, lists, dicts, dataclasses, and plain objects that hold tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from enum import Enum
from numbers import Number
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor

# Types whose `repr` is Python source for an equal value.
LITERALS = frozenset(
    {NoneType, bool, int, float, str, EllipsisType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_SEQUENCES = (tuple, list)
_IMMUTABLE = (Number, str, bytes, Enum, range, torch.Size)

# How many plain objects deep to look for tensors; a Hugging Face cache needs three.
OBJECT_DEPTH = 4


class Leaf:
    """The base of the objects that stand for a tensor in a nested value."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Composite:
    """A stand-in for a container whose own class may refuse anything but tensors."""

    shell: Any
    parts: dict[Any, Any]


def is_plain(value: Any) -> bool:
    """Whether `value` is immutable and compares by value."""
    return type(value) in LITERALS or isinstance(value, _IMMUTABLE)


def _is_container(value: Any) -> bool:
    return isinstance(value, (tuple, list, slice, MutableMapping)) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )


def parts_of(value: Any, depth: int = OBJECT_DEPTH) -> dict[Any, Any] | None:
    """The direct parts of `value` by key, or None for a leaf."""
    if type(value) in _SEQUENCES:
        return dict(enumerate(value))
    if isinstance(value, (Tensor, Leaf)) or is_plain(value):
        return None
    if isinstance(value, Composite):
        return value.parts
    if isinstance(value, (tuple, list)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, slice):
        return {0: value.start, 1: value.stop, 2: value.step}
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if _is_container(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if depth <= 0 or callable(value) or isinstance(value, ModuleType):
        return None
    attributes = getattr(value, "__dict__", {})
    holds_tensor = any(isinstance(leaf, Tensor) for leaf in leaves(attributes, depth - 1))
    return dict(attributes) if holds_tensor else None


def _deeper(value: Any, depth: int) -> int:
    return depth if _is_container(value) else depth - 1


def named_leaves(value: Any, depth: int = OBJECT_DEPTH) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, with the keys that lead to it."""
    parts = parts_of(value, depth)
    if parts is None:
        yield (), value
        return
    for key, part in parts.items():
        for path, leaf in named_leaves(part, _deeper(value, depth)):
            yield (key, *path), leaf


def leaves(value: Any, depth: int = OBJECT_DEPTH) -> list[Any]:
    """The leaves of a nested value, in order."""
    if type(value) in _SEQUENCES:  # what nearly every op's arguments are, so it must be quick
        items = value
    elif (parts := parts_of(value, depth)) is None:
        return [value]
    else:
        items, depth = parts.values(), _deeper(value, depth)
    flat = []
    for item in items:
        if type(item) in LITERALS or isinstance(item, Tensor):
            flat.append(item)
        else:
            flat += leaves(item, depth)
    return flat


def tensors_in(value: Any, depth: int = OBJECT_DEPTH) -> list[Tensor]:
    return [leaf for leaf in leaves(value, depth) if isinstance(leaf, Tensor)]


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A new container of the same class as `like` that holds `parts`."""
    if isinstance(like, slice):
        return slice(*parts.values())
    if isinstance(like, (tuple, list)):
        make = getattr(type(like), "_make", type(like))
        return make(list(parts.values()))
    built = copy.copy(like)
    for key, part in parts.items():
        if isinstance(built, MutableMapping):
            built[key] = part
        else:
            object.__setattr__(built, key, part)  # also right for a frozen dataclass
    return built


def map_tensors(function: Callable[[Tensor], Any], value: Any, depth: int = OBJECT_DEPTH) -> Any:
    """A copy of `value` with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    parts = parts_of(value, depth)
    if parts is None:
        return value
    depth = _deeper(value, depth)
    return rebuild(value, {key: map_tensors(function, part, depth) for key, part in parts.items()})


def abstract(function: Callable[[Any], Any], value: Any, depth: int = OBJECT_DEPTH) -> Any:
    """`value` with `function` applied to each leaf, in built-in containers and `Composite`s."""
    if type(value) in _SEQUENCES:
        return type(value)([abstract(function, item, depth) for item in value])
    parts = None if type(value) in LITERALS else parts_of(value, depth)
    if parts is None:
        return function(value)
    depth = _deeper(value, depth)
    mapped = {key: abstract(function, part, depth) for key, part in parts.items()}
    if type(value) in (dict, slice):
        return rebuild(value, mapped)
    return Composite(rebuild(value, dict.fromkeys(parts)), mapped)


def pick(value: Any, path: Sequence[str]) -> Any:
    """The part of `value` that `path` names by key or position, or None if there is none."""
    for step in path:
        if type(value) is tuple and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]  # a cell's state, at every step of a loop
            continue
        parts = parts_of(value) or {}
        by_key = {str(key): part for key, part in parts.items()}
        if step in by_key:
            value = by_key[step]
        elif step.removeprefix("-").isdecimal() and -len(parts) <= int(step) < len(parts):
            value = list(parts.values())[int(step)]
        else:
            return None
    return value


def copy_tensors(value: Any, copier: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a call's arguments in which a tensor given twice is still one tensor."""
    copies: dict[int, Tensor] = {}

    def copy_once(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = copier(tensor)
        return copies[id(tensor)]

    return map_tensors(copy_once, value, depth=0)


def with_attributes(original: Tensor, copy: Tensor) -> Tensor:
    """`copy`, with the Python attributes that users have put on `original`."""
    vars(copy).update(attributes_on(original))
    return copy


def attributes_on(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def containers(value: Any) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Each container in a call's arguments, with its parts."""
    if (parts := parts_of(value, 0)) is not None:
        yield value, parts
        for part in parts.values():
            yield from containers(part)
