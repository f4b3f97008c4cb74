"""Put one side, or a mask, in the common form `[batch, *positions, features]`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from distill.adapters.plan import Side
from distill.adapters.rates import Windows, averaged, fitted_grid, framed_mask
from distill.errors import ShapeMismatch
from distill.layout import Framing

# A mask at the input's resolution is at least this much finer than the variables. One that is
# only a little longer belongs to something else.
_FINER = 1.5


def permuted(tensor: Tensor, side: Side) -> Tensor:
    """The tensor with its batch first and its features last."""
    layout = side.layout
    if tensor.ndim != len(layout.axes):
        raise ShapeMismatch(f"{list(tensor.shape)} no longer has the axes '{layout.axes}'.")
    if layout.axes[0] == "b" and layout.axes[-1] == "c":
        return tensor
    return tensor.permute(layout.axes.index("b"), *layout.positions, layout.axes.index("c"))


def _grid(count: int, side: Side) -> tuple[int, int]:
    assert side.layout.grid is not None
    grid = fitted_grid(count, side.layout.grid)
    if grid is None:
        raise ShapeMismatch(
            f"{count} patches do not have the proportions of the example's {side.layout.grid}."
        )
    return grid


def on_grid_of(side: Side, tensor: Tensor, rows_and_columns: Sequence[int]) -> Side:
    """A side of patches, with the proportions that the other side's map has on this call."""
    patches = permuted(tensor, side).shape[-2] - side.layout.before - side.layout.after
    grid = fitted_grid(patches, (rows_and_columns[0], rows_and_columns[1]))
    if grid is None:
        return side
    return replace(side, example=side.example._replace(layout=replace(side.layout, grid=grid)))


def regrouped(tensor: Tensor, side: Side) -> Tensor:
    """A permuted tensor without its extra tokens, or as a map or a vector, as `side` says."""
    if side.drops_extras:
        tensor = tensor[..., side.layout.before : tensor.shape[-2] - side.layout.after, :]
    if side.becomes_map:
        return torch.unflatten(tensor, -2, _grid(tensor.shape[-2], side))
    if side.becomes_vector and tensor.ndim > 2:
        return tensor.reshape(len(tensor), tensor.shape[-1])
    return tensor


def arranged(tensor: Tensor, side: Side) -> Tensor:
    """The tensor in the common form, in the input's order."""
    tensor = permuted(tensor, side)
    return regrouped(tensor.flip(1) if side.layout.backwards else tensor, side)


def mask_for(
    mask: Tensor, tensor: Tensor, side: Side, framings: Sequence[Framing | None], guesses: bool
) -> Tensor | None:
    """`mask` with the axes that `arranged` gives `tensor`; None if it is not about this side.

    It may have size 1 on any axis.

    Args:
        mask: Batch first, unless it has all the tensor's axes.
        framings: For each axis of positions, how the tensor's may lie on a mask of another length.
        guesses: Where none does, take the rate from the two lengths.
    """
    layout, sizes = side.layout, permuted(tensor, side).shape
    if mask.ndim == tensor.ndim:
        keep = permuted(mask, side)
        fits = all(m in (1, n) for m, n in zip(keep.shape, sizes, strict=True))
        if fits and len(keep) == sizes[0]:
            return regrouped(keep.expand(*sizes[:-1], -1), side)
    keep = mask
    if not keep.ndim or len(keep) != sizes[0]:
        return None
    if keep.ndim == tensor.ndim and layout.grid and keep.ndim == 3:  # pixels, for patches
        rows, columns = _grid(sizes[1] - layout.before - layout.after, side)
        if keep.shape[1] < rows or keep.shape[2] < columns:
            return None
        keep = (averaged(averaged((~keep).float(), 1, rows), 2, columns) == 0).flatten(1)
    if keep.ndim >= tensor.ndim:
        return None
    if (
        keep.ndim == tensor.ndim - 1 > 1
        and keep.shape[-1] + layout.before + layout.after == sizes[-2]
    ):
        keep = functional.pad(keep, (layout.before, layout.after), value=True)
    for axis, (have, want) in enumerate(zip(keep.shape, sizes, strict=False)):
        if have == want:
            continue
        before, after = (layout.before, layout.after) if axis == len(sizes) - 2 else (0, 0)
        framed = framed_mask(keep, axis, want - before - after, framings[axis - 1])
        if framed is not None:
            keep = functional.pad(framed, (before, after), value=True)
        elif guesses and want and have >= _FINER * want:
            keep = _coarser(keep, axis, want, layout.axes[layout.positions[axis - 1]])
        else:
            return None
    keep = keep.reshape(*keep.shape, *[1] * (tensor.ndim - keep.ndim))
    changes = side.drops_extras or side.becomes_map or side.becomes_vector
    return regrouped(keep.expand(*sizes[:-1], 1), side) if changes else keep


def _coarser(keep: Tensor, axis: int, size: int, letter: str) -> Tensor:
    if letter not in "st":
        return averaged((~keep).float(), axis, size) == 0
    whole = Windows.between(keep.shape[axis], size).whole(keep, axis)
    rest = list(whole.shape)
    rest[axis] = size - rest[axis]
    # The last frames have no whole window. They count where the input's own end does.
    return torch.cat([whole, keep.narrow(axis, -1, 1).expand(rest)], axis)
