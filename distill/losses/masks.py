"""Masks: nonzero where a position counts. They are applied before any arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill.errors import InputError, ShapeMismatch
from distill.graph import assert_on_device

_NOT_BINARY = "A mask holds 1 where a position counts and 0 elsewhere, nothing else."


def as_booleans(mask: Tensor, like: Tensor) -> Tensor:
    """A mask of zeros and ones as booleans, on the device of `like`."""
    if not isinstance(mask, Tensor):
        raise InputError(f"A mask is a tensor, not a {type(mask).__name__}.")
    # An additive attention mask would be read inside out.
    if mask.is_floating_point():
        is_binary = ((mask == 0) | (mask == 1)).all()
        if not assert_on_device(is_binary, _NOT_BINARY) and not is_binary:
            raise InputError(_NOT_BINARY)
    return mask.to(like.device, torch.bool)


def covered_axes(mask: Tensor, shape: Sequence[int], axis: int | None = None) -> list[int]:
    """The axes of a tensor that the mask's own axes stand for.

    They are the leading ones, passing over `axis`, the features or classes. Where that is not
    known, it may be axis 1. A mask with as many axes as the tensor may have size 1 on any.
    """
    all_axes = list(range(len(shape)))
    same_rank = mask.ndim == len(shape) and mask.shape[:1] == tuple(shape[:1])
    if same_rank and all(m in (1, n) for m, n in zip(mask.shape, shape, strict=True)):
        return all_axes
    for skipped in (None, 1) if axis is None else (axis, None):
        axes = [index for index in all_axes if index != skipped][: mask.ndim]
        if mask.ndim and list(mask.shape) == [shape[index] for index in axes]:
            return axes
    raise ShapeMismatch(
        f"A mask of shape {list(mask.shape)} does not fit {list(shape)}. It needs the leading "
        "axes, or every axis but the features."
    )


def spread(mask: Tensor, tensor: Tensor, axis: int | None = None) -> Tensor:
    """`mask` as booleans, with an axis of size 1 for each axis of `tensor` that it lacks."""
    mask = as_booleans(mask, tensor)
    sizes = dict(zip(covered_axes(mask, tensor.shape, axis), mask.shape, strict=True))
    return mask.reshape([sizes.get(index, 1) for index in range(tensor.ndim)])


def per_position(mask: Tensor, logits: Tensor, axis: int) -> Tensor:
    """Like `spread`, for a loss that takes the classes on `axis` together: one entry a position."""
    keep = spread(mask, logits, axis)
    if keep.shape[axis] != 1:
        raise ShapeMismatch(
            f"A mask of shape {list(mask.shape)} covers the class axis of {list(logits.shape)}. "
            "It needs one entry for each position."
        )
    return keep.expand(*logits.shape[:axis], 1, *logits.shape[axis + 1 :])


def zeroed(tensor: Tensor, keep: Tensor | None) -> Tensor:
    """`tensor` with zeros where it does not count, so that not even a NaN there matters."""
    return tensor if keep is None else torch.where(keep, tensor, 0)


def positions(tensor: Tensor, keep: Tensor | None, axis: int) -> Tensor | int:
    """How many positions count. A mask on single features counts each as its share of one."""
    count = tensor.numel() // max(tensor.shape[axis], 1)
    if keep is None:
        return count
    kept = keep.sum() * (tensor.numel() // max(keep.numel(), 1))
    return kept // tensor.shape[axis] if keep.shape[axis] == 1 else kept / tensor.shape[axis]


def samples(tensor: Tensor, keep: Tensor | None) -> Tensor | int:
    """How many samples have a position that counts."""
    return len(tensor) if keep is None else keep.reshape(len(keep), -1).any(1).sum()
