"""Route the entries of a batch to the arguments of a model."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from distill.arguments import CallArgs
from distill.batch import INDEX, INPUT, LABELS, MASKS
from distill.errors import InputError


@dataclass(frozen=True)
class Signature:
    """The arguments that a `forward` or a function declares."""

    positional: tuple[str, ...]
    names: tuple[str, ...]
    required: frozenset[str]
    positional_only: int = 0
    more_args: bool = False
    more_keywords: bool = False

    @classmethod
    def of(cls, function: Any) -> "Signature":
        if isinstance(function, nn.Module):
            function = getattr(function, "_orig_mod", function).forward
        if isinstance(function, torch.ScriptMethod):
            arguments = function.schema.arguments[1:]
            names = tuple(item.name for item in arguments)
            return cls(
                names, names, frozenset(x.name for x in arguments if not x.has_default_value())
            )
        try:
            found = inspect.signature(function).parameters.values()
        except ValueError:  # written in C
            return cls(("input",), ("input",), frozenset({"input"}), positional_only=1)
        kinds = [item.kind for item in found]
        named = [
            x for x in found if x.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        ]
        return cls(
            positional=tuple(x.name for x in named if x.kind is not Parameter.KEYWORD_ONLY),
            names=tuple(x.name for x in named),
            required=frozenset(x.name for x in named if x.default is Parameter.empty),
            positional_only=kinds.count(Parameter.POSITIONAL_ONLY),
            more_args=Parameter.VAR_POSITIONAL in kinds,
            more_keywords=Parameter.VAR_KEYWORD in kinds,
        )


@lru_cache(maxsize=256)
def _keywords(signature: Signature, keys: tuple[str, ...], with_labels: bool) -> dict[str, str]:
    """The batch's key for each argument that goes by keyword."""
    names = list(signature.names)
    if INPUT in keys and signature.positional:
        names.remove(signature.positional[0])
    free = [key for key in keys if key not in (INPUT, INDEX, LABELS)]
    keywords = {name: name for name in names if name in free}
    for name, synonym in (MASKS, MASKS[::-1]):
        if name in names and synonym in free:
            keywords.setdefault(name, synonym)
    if LABELS in keys and LABELS in names and (with_labels or LABELS in signature.required):
        keywords[LABELS] = LABELS
    missing = [name for name in names if name in signature.required and name not in keywords]
    spare = [key for key in (*free, LABELS) if key in keys and key not in keywords.values()]
    if len(missing) > len(spare):
        raise InputError(f"A model's forward needs {missing}, but a batch has only {list(keys)}.")
    keywords |= dict(zip(missing, spare, strict=False))
    if signature.more_keywords:
        left = [key for key in spare[len(missing) :] if key != LABELS and INPUT not in keys]
        keywords |= {key: key for key in left}
        if with_labels and LABELS in spare[len(missing) :]:
            keywords[LABELS] = LABELS
    return keywords


def route(model: nn.Module, batch: Mapping[str, Any], with_labels: bool = False) -> CallArgs:
    """The model's arguments for a batch.

    `input` goes first, other entries go to the arguments of their names, and the rest fill the
    required ones in order. The labels go in only if they are required, or `with_labels`.
    """
    keywords = _keywords(Signature.of(model), tuple(batch), with_labels)
    args = (batch[INPUT],) if INPUT in batch else ()
    return CallArgs(args, {name: batch[key] for name, key in keywords.items()})
