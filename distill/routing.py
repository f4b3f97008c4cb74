"""Route named values to the arguments of a model or a function.

`assign` holds the one rule: by name first, and else by a list of fallbacks. `route` applies it to
a batch, and `bind` to the inputs of a call that was made for another model.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from inspect import Parameter
from itertools import product
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from distill.arguments import Arguments, CallArgs
from distill.batch import INDEX, INPUT, LABELS, MASKS
from distill.errors import InputError

# By the function behind a method, so that no model is kept alive and a new `forward` is read anew.
# An entry holds for one code object, since a notebook's autoreload replaces that in place.
_signatures: WeakKeyDictionary[FunctionType, tuple[CodeType, "Signature"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Signature:
    """The arguments that a `forward` or a function declares."""

    # Those that can go by position; all that have a name; and those with no default.
    positional: tuple[str, ...]
    names: tuple[str, ...]
    required: frozenset[str]
    positional_only: int = 0
    # Whether it has `*args`, and `**kwargs`.
    more_args: bool = False
    more_keywords: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        """The signature of a function, or of a module's `forward`. A method's is cached."""
        if isinstance(function, nn.Module):
            function = getattr(function, "_orig_mod", function).forward
        unbound = function.__func__ if isinstance(function, MethodType) else None
        if not isinstance(unbound, FunctionType):
            return cls._read(function)
        cached = _signatures.get(unbound)
        if cached is None or cached[0] is not unbound.__code__:
            cached = _signatures[unbound] = unbound.__code__, cls._read(function)
        return cached[1]

    @classmethod
    def _read(cls, function: Callable[..., Any]) -> "Signature":
        if isinstance(function, torch.ScriptMethod):
            arguments = function.schema.arguments[1:]
            names = tuple(x.name for x in arguments)
            required = frozenset(x.name for x in arguments if not x.has_default_value())
            return cls(names, names, required)
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # written in C
            return cls(("input",), ("input",), frozenset({"input"}), positional_only=1)
        kinds = [x.kind for x in parameters]
        variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
        named = [x for x in parameters if x.kind not in variadic]
        return cls(
            positional=tuple(x.name for x in named if x.kind is not Parameter.KEYWORD_ONLY),
            names=tuple(x.name for x in named),
            required=frozenset(x.name for x in named if x.default is Parameter.empty),
            positional_only=kinds.count(Parameter.POSITIONAL_ONLY),
            more_args=Parameter.VAR_POSITIONAL in kinds,
            more_keywords=Parameter.VAR_KEYWORD in kinds,
        )


def assign(
    arguments: Sequence[str], keys: Collection[str], fallbacks: Iterable[tuple[str, str]]
) -> dict[str, str]:
    """Argument -> the key of its value: its own name, if that is among `keys`.

    An argument that is left takes the first of its `(argument, key)` fallbacks whose key is unused.
    """
    assigned = {name: name for name in arguments if name in keys}
    for name, key in fallbacks:
        if name in arguments and name not in assigned and key not in assigned.values():
            assigned[name] = key
    return assigned


@lru_cache(maxsize=256)
def _batch_keys(signature: Signature, keys: tuple[str, ...], with_labels: bool) -> dict[str, str]:
    """The batch's key for each argument that goes by keyword."""
    names = signature.names[1:] if INPUT in keys and signature.positional else signature.names
    required = [name for name in names if name in signature.required]
    entries = [key for key in keys if key not in (INPUT, INDEX, LABELS)]
    labels = [LABELS] if LABELS in keys else []
    by_name = entries + labels if with_labels or LABELS in required else entries
    synonyms = [(name, key) for name, key in product(MASKS, MASKS) if key in entries]
    spare = [*product(required, entries + labels)]
    spare = [(name, key) for name, key in spare if name not in MASKS or key != LABELS]
    assigned = assign(names, by_name, [*synonyms, *spare])
    if missing := [name for name in required if name not in assigned]:
        raise InputError(f"A model's forward needs {missing}, but a batch has only {list(keys)}.")
    if signature.more_keywords:
        extras = ([] if INPUT in keys else entries) + (labels if with_labels else [])
        assigned |= {key: key for key in extras if key not in assigned.values()}
    return assigned


def route(model: nn.Module, batch: Mapping[str, Any], with_labels: bool = False) -> CallArgs:
    """The model's arguments for a batch.

    `input` goes first, other entries go to the arguments of their names, and the rest fill the
    required ones in order. The labels go in only if they are required, or `with_labels`.
    """
    keys = _batch_keys(Signature.of(model), tuple(batch), with_labels)
    args = (batch[INPUT],) if INPUT in batch else ()
    return CallArgs(args, {name: batch[key] for name, key in keys.items()})


@dataclass(frozen=True)
class Inputs:
    """The inputs of one call, each under its name."""

    values: dict[str, Any]
    # The name of the input at each position of the student's `forward`, passed or not.
    positions: tuple[str, ...]
    # How many of them were passed by position.
    count: int
    # Keywords that only a loss asked for. `**kwargs` does not catch them.
    reserved: Collection[str]

    @property
    def keywords(self) -> list[str]:
        return list(self.values)[self.count :]


def bind(
    signature: Signature,
    inputs: Inputs,
    preset: Mapping[str, Any],
    used: Collection[str],
    *,
    fill_optional: bool,
) -> Arguments:
    """The arguments for another signature than the one that `inputs` were passed to.

    Each takes the input of its name, else the one at its position.

    Args:
        preset: The values of the arguments that are settled already.
        used: The inputs that went into those.
        fill_optional: Whether an optional argument may take an input by position.
    """
    values = inputs.values
    taken = (values.keys() & signature.names).union(used)
    fallbacks = [
        (name, key)
        for name, key in zip(signature.positional, inputs.positions, strict=False)
        if key in values and key not in taken
        # An optional argument that the student also declares is simply one that was left out.
        if name in signature.required or (fill_optional and name not in inputs.positions)
    ]
    assigned = assign([name for name in signature.names if name not in preset], values, fallbacks)
    keywords = {**preset, **{name: values[key] for name, key in assigned.items()}}
    taken.update(assigned.values())
    spare = [name for name in inputs.positions[: inputs.count] if name not in taken]

    args = []
    count = None if signature.more_args else max(signature.positional_only, inputs.count)
    for name in signature.positional[:count]:
        if name not in keywords:
            break
        args.append(keywords.pop(name))
    if signature.more_args:
        args += [values[name] for name in spare]
    if signature.more_keywords:
        extras = [name for name in inputs.keywords if name not in taken]
        if not (signature.positional or signature.more_args):
            extras += spare  # a `forward(self, **kwargs)` can take them only under their names
        keywords = {name: values[name] for name in extras if name not in inputs.reserved} | keywords
    return tuple(args), keywords
