"""Objects written in C: which kinds hold no state, and how to read the state of the others."""

import _thread
import builtins
import gc
import random
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from distill import trees
from distill.graph import private

CACHE: Any = type(cache(id))
# Python 3.15 has it. Before that, a class that nothing is an instance of stands in.
FROZENDICT: Any = getattr(builtins, "frozendict", type("frozendict", (), {}))
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

# The C classes whose instances show all their state as items, attributes or slots.
_OPEN_BASES = trees.LITERALS | {
    *(object, dict, OrderedDict, defaultdict, list, set, frozenset, tuple, deque, slice),
    *(bytes, complex, types.SimpleNamespace, types.MappingProxyType, _thread._local, CACHE),
    FROZENDICT,
}
_STATELESS = (
    *(types.CodeType, types.GenericAlias, types.UnionType, types.NotImplementedType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(_thread.LockType, type(_thread.RLock()), re.Pattern, BaseException, np.dtype, np.ufunc),
    *(torch.finfo, torch.iinfo, torch.qscheme),
)
# Objects from these modules are constants, or keep books that no result depends on.
_STATELESS_MODULES = frozenset(
    "typing typing_extensions _abc __future__ datetime numpy numpy._core".split()
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@dataclass(frozen=True)
class Accessor:
    """A getter and a setter for state that shows in no attribute."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _is_written_in_c(kind: type) -> bool:
    constructor = vars(kind).get("__new__")
    is_builtin = isinstance(constructor, types.BuiltinFunctionType)
    return is_builtin or not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_open(kind: type) -> bool:
    """Whether all the state of this class's instances can be seen from Python."""
    in_c = filter(_is_written_in_c, kind.__mro__)
    return all(base in _OPEN_BASES or base.__module__ == "typing" for base in in_c)


def is_stateless(value: Any) -> bool:
    """Whether nothing that can change about `value` bears on a model's result."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return False
    return (
        kind in trees.LITERALS
        or kind in (bytes, complex, range, torch.Size)
        or issubclass(kind, _STATELESS)
        or kind.__module__ in _STATELESS_MODULES
        or (kind.__name__ in ("_tuplegetter", "sentinel") and _is_written_in_c(kind))
        or str(kind.__module__).startswith("distill.graph.")  # our own hooks and traced sizes
        or value is sys.stdout
        or value is sys.stderr
        or private.is_operator(value)
        or private.is_higher_order(value)
        or private.is_compilers_registry(value)
    )


def _numpy_generator(value: Any) -> Accessor:
    holder = getattr(value, "bit_generator", None) or value._bit_generator
    states: dict[str, Any] = {}

    def read() -> str:
        state = holder.state
        states.setdefault(repr(state), state)
        return repr(state)

    return Accessor(read, lambda text: setattr(holder, "state", states[text]))


def _array(array: Any) -> Accessor:
    def write(state: tuple[Any, ...]) -> None:
        if array.flags.writeable:
            np.copyto(array, np.frombuffer(state[-1], array.dtype).reshape(array.shape))

    return Accessor(lambda: (array.shape, array.dtype.str, array.tobytes()), write)


def accessor_for(value: Any) -> Accessor | None:
    """The accessor of a random generator, an array or a context variable; else None."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Accessor(value.getstate, value.setstate)
    if isinstance(value, (np.random.Generator, np.random.RandomState)):
        return _numpy_generator(value)
    if isinstance(value, torch.Generator):
        return Accessor(
            lambda: bytes(value.get_state().tolist()),
            lambda data: value.set_state(torch.tensor(list(data), dtype=torch.uint8)),
        )
    if type(value) in (np.ndarray, np.matrix) and not value.dtype.hasobject:
        return _array(value)
    if isinstance(value, bytearray):
        return Accessor(partial(bytes, value), partial(value.__setitem__, slice(None)))
    if isinstance(value, ContextVar):
        return Accessor(partial(value.get, None), value.set)
    return None


def cached_values(function: Any) -> list[Any]:
    """What a `functools` cache holds: its results, and in a bounded cache their arguments too."""
    held = gc.get_referents(function)
    # The garbage collector is shown a bounded cache's entries, the table, and then the function.
    table = max(place for place, x in enumerate(held) if x is function.__wrapped__) - 1
    if function.cache_info().maxsize is None:
        return list(held[table].values())
    return [x for x in held[:table] if not isinstance(x, type)]


def proxied(proxy: types.MappingProxyType[Any, Any]) -> Any:
    """The mapping that a read-only view shows."""
    return gc.get_referents(proxy)[0]


def attributes_of(value: Any) -> dict[str, Any] | None:
    """An object's `__dict__`, without asking a `__getattribute__` that its class may have."""
    base = _thread._local if isinstance(value, _thread._local) else object
    try:
        attributes = base.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
