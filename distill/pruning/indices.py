"""The indices that a tensor keeps."""

import torch
from torch import Tensor

# Axis -> the indices that stay. An axis that keeps all is left out.
Kept = dict[int, list[int]]


def selected(tensor: Tensor, kept: Kept) -> Tensor:
    """The tensor with only the kept indices."""
    for axis, indices in kept.items():
        tensor = tensor.index_select(axis, torch.tensor(indices, device=tensor.device))
    return tensor


def spread(tensor: Tensor, kept: Kept, shape: torch.Size) -> Tensor:
    """The reverse of `selected`, with zeros in the gaps."""
    for axis, indices in kept.items():
        whole = tensor.new_zeros([*tensor.shape[:axis], shape[axis], *tensor.shape[axis + 1 :]])
        tensor = whole.index_copy(axis, torch.tensor(indices, device=tensor.device), tensor)
    return tensor
