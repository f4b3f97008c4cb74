"""Put one side, or a mask, in the common form `[batch, *positions, features]`."""

import torch
from torch import Tensor
from torch.nn import functional

from distill.adapters.plan import Side
from distill.adapters.rates import Windows, averaged, fitted_grid
from distill.errors import ShapeMismatch

# A mask at the input's resolution is at least this much finer than the variables. One that is
# only a little longer belongs to something else.
_FINER = 1.5


def permuted(tensor: Tensor, side: Side) -> Tensor:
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
    tensor = permuted(tensor, side)
    return regrouped(tensor.flip(1) if side.layout.backwards else tensor, side)


def _batch_first(mask: Tensor, tensor: Tensor, side: Side, batch_axis: int) -> Tensor:
    """`[batch, *leading positions]`. If both orders fit, a mask is laid out like the inputs."""
    batch = tensor.shape[side.layout.axes.index("b")]
    if mask.ndim > 1 and mask.shape[1] == batch and (len(mask) != batch or batch_axis == 1):
        return mask.transpose(0, 1) if side.layout.axes[1] == "b" else mask
    return mask


def mask_for(mask: Tensor, tensor: Tensor, side: Side, batch_axis: int) -> Tensor | None:
    """`mask` with the axes that `arranged` gives `tensor`; None if it is not about this side.

    It may still be finer than the tensor, or have size 1 on any axis.
    """
    layout, sizes = side.layout, permuted(tensor, side).shape
    if mask.ndim == tensor.ndim:
        keep = permuted(mask, side)
        fits = all(m in (1, n) for m, n in zip(keep.shape, sizes, strict=True))
        if fits and len(keep) == sizes[0]:
            return regrouped(keep.expand(*sizes[:-1], -1), side)
    keep = _batch_first(mask, tensor, side, batch_axis)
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
        if have != want:
            if have < _FINER * want or not want:
                return None
            keep = _coarser(keep, axis, want, layout.axes[layout.positions[axis - 1]])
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
