"""Masks: nonzero where a position counts. They are applied before any arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill.errors import InputError, ShapeMismatch


def covered_axes(mask: Tensor, shape: Sequence[int], axis: int | None = None) -> list[int]:
    """The axes of a tensor that the mask's own axes stand for.

    They are the leading ones, passing over `axis`, the features or classes. Where that is not
    known, it may be axis 1. A mask with as many axes as the tensor may have size 1 on any.
    """
    if not isinstance(mask, Tensor):
        raise InputError(f"A mask is a tensor, not a {type(mask).__name__}.")
    every = list(range(len(shape)))
    same_rank = mask.ndim == len(shape) and mask.shape[:1] == tuple(shape[:1])
    if same_rank and all(m in (1, n) for m, n in zip(mask.shape, shape, strict=True)):
        return every
    for skipped in (None, 1) if axis is None else (axis, None):
        axes = [index for index in every if index != skipped][: mask.ndim]
        if mask.ndim and list(mask.shape) == [shape[index] for index in axes]:
            return axes
    raise ShapeMismatch(
        f"A mask of shape {list(mask.shape)} does not fit {list(shape)}. It needs the leading "
        "axes, or every axis but the features."
    )


def spread(mask: Tensor, tensor: Tensor, axis: int | None = None) -> Tensor:
    """`mask` as booleans, with an axis of size 1 for each axis of `tensor` that it lacks."""
    sizes = dict(zip(covered_axes(mask, tensor.shape, axis), mask.shape, strict=True))
    # An additive attention mask would be read inside out.
    if mask.is_floating_point() and not bool(((mask == 0) | (mask == 1)).all()):
        raise InputError("A mask holds 1 where a position counts and 0 elsewhere, nothing else.")
    shape = [sizes.get(index, 1) for index in range(tensor.ndim)]
    return mask.to(tensor.device, torch.bool).reshape(shape)


def per_position(mask: Tensor, logits: Tensor, axis: int) -> Tensor:
    """Like `spread`, for a loss that takes the classes on `axis` together."""
    keep = spread(mask, logits, axis)
    if keep.shape[axis] != 1:
        raise ShapeMismatch(
            f"A mask of shape {list(mask.shape)} covers the class axis of {list(logits.shape)}. "
            "It needs one entry for each position."
        )
    return keep


def zeroed(tensor: Tensor, keep: Tensor | None) -> Tensor:
    """`tensor` with zeros where it does not count, so that not even a NaN there matters."""
    return tensor if keep is None else torch.where(keep, tensor, 0)


def mean_of_kept(values: Tensor, keep: Tensor | None) -> Tensor:
    """The mean of the values that count, given that the others are zero; zero if none does."""
    if keep is None or not values.numel():
        return values.sum() / max(values.numel(), 1)
    return values.sum() / (keep.sum() * (values.numel() // keep.numel())).clamp(min=1)
