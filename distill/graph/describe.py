"""Values in words: shapes, types, devices and placements, and never data."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from distill import trees
from distill.graph.program import Value
from distill.graph.recording.tracker import shape_of

_MAX_PARTS = 6


def placement_of(tensor: Tensor) -> str:
    """A tensor's device; and if it is sharded, its mesh and its placements."""
    mesh = getattr(tensor, "device_mesh", None)
    if mesh is None:
        return str(tensor.device)
    placements = ", ".join(map(repr, tensor.placements))  # type: ignore[attr-defined]
    return f"{mesh.device_type} mesh {mesh.mesh.tolist()} {placements}"


def describe_shape(shape: Iterable[int], dtype: torch.dtype) -> str:
    """A shape and a type, as in `[8, 64] float32`."""
    return f"{list(shape)} {str(dtype).removeprefix('torch.')}"


def describe_value(value: Any, usual: str | None = None) -> str:
    """A nested value in words. A tensor's device is left out where it is the `usual` one."""
    if isinstance(value, Tensor):
        text, placement = describe_shape(shape_of(value), value.dtype), placement_of(value)
        return text if placement == usual else f"{text} {placement}"
    if isinstance(value, Value):
        return describe_shape(value.shape, value.dtype)
    if value is None or isinstance(value, bool | int | float | torch.dtype | torch.Size):
        return repr(value)
    if isinstance(value, slice):
        ends = value.start, value.stop, value.step
        return ":".join("" if x is None else describe_value(x, usual) for x in ends).removesuffix(
            ":"
        )
    parts = trees.parts_of(value, 0)
    if parts is None:
        return "..." if value is Ellipsis else type(value).__name__
    is_listed = all(type(key) is int for key in parts)
    shown = [
        ("" if is_listed else f"{key}=") + describe_value(part, usual)
        for key, part in list(parts.items())[:_MAX_PARTS]
    ]
    if len(parts) > _MAX_PARTS:
        shown.append(f"{len(parts) - _MAX_PARTS} more")
    text = ", ".join(shown)
    return f"({text})" if is_listed else f"{{{text}}}"


def describe_arguments(
    args: Iterable[Any], kwargs: Mapping[str, Any], usual: str | None = None
) -> str:
    named = (f"{name}={describe_value(x, usual)}" for name, x in kwargs.items() if x is not None)
    return ", ".join([*(describe_value(value, usual) for value in args), *named])
