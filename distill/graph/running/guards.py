"""The conditions under which a recorded program stands for the model."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from distill import trees
from distill.errors import GuardFailed
from distill.graph.modes import autocast_state
from distill.graph.recording.record import distinct_tensors
from distill.graph.recording.tracker import is_ordinary

InputSpec = tuple[tuple[str, Hashable], ...]


def why_unguardable(arguments: Any) -> str | None:
    """Why a call's arguments cannot be compared with another call's, if they cannot."""
    for leaf in trees.leaves(arguments, 0):
        if not (is_ordinary(leaf) if isinstance(leaf, Tensor) else trees.is_plain(leaf)):
            return f"it is given a {type(leaf).__name__}, which cannot be guarded"
        if isinstance(leaf, Tensor) and vars(leaf) and trees.attributes_on(leaf):
            return "it is given a tensor with attributes, which cannot be guarded"
    for container, parts in trees.containers(arguments):
        if getattr(container, "__dict__", {}).keys() - parts.keys() - {"data"}:
            return f"it is given a {type(container).__name__} with attributes beside its items"
    return None


def input_spec(arguments: Any, strides: bool = True) -> InputSpec:
    """All that a program may assume about a call: everything but its tensors' contents."""
    spec: list[tuple[str, Hashable]] = []
    first_use: dict[int, str] = {}

    def describe(where: str, value: Any) -> None:
        parts = trees.parts_of(value, 0)
        if parts is not None:
            # fx's interpreter hands over its own immutable lists and dicts.
            spec.append((where, (type(value).__name__.removeprefix("immutable_"), *parts)))
            for key, part in parts.items():
                describe(f"{where}[{key}]" if where else str(key), part)
        elif not isinstance(value, Tensor):
            spec.append((where, repr(value)))
        elif id(value) in first_use:
            spec.append((where, f"the same tensor as {first_use[id(value)]}"))
        else:
            first_use[id(value)] = where
            kind = tuple(value.shape), value.dtype, value.device
            spec.append((where, (*kind, value.stride()) if strides else kind))

    describe("", arguments)
    defaults = torch.get_default_dtype(), torch.get_default_device()
    return (*spec, ("autocast", autocast_state()), ("the default dtype and device", defaults))


@has_side_effect
def check_inputs(arguments: Any, expected: InputSpec, maker: str = "to_fx") -> list[Tensor]:
    """The tensors of a call. Raises `GuardFailed` unless the graph holds for it."""
    for (where, actual), (_, wanted) in zip(
        input_spec(arguments, strides=False), expected, strict=False
    ):
        if actual != wanted:
            raise GuardFailed(
                f"This graph holds where {where or 'the inputs'} is {wanted}, but it is {actual}. "
                f"Call {maker} again with such an input."
            )
    return distinct_tensors(arguments)


@has_side_effect
def check_value(value: Any, expected: Any, where: str) -> None:
    """Stop unless Python would read the same from a tensor as it did when it was recorded."""
    if value != expected and repr(value) != repr(expected):  # NaN differs from itself
        raise GuardFailed(
            f"This graph follows the path where {where} reads {expected!r:.80}, "
            f"but this input gives {value!r:.80}."
        )


@has_side_effect
def untraced(where: str) -> Any:
    raise GuardFailed(f"This input reaches a body of {where} that could not be traced.")
