"""What a batch's masks must hide, so that an op across tokens does not see the padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from distill.graph import Value
from distill.store.separation.shapes import BATCH, TOKENS, Shape

# From a mask to the positions that it hides.
Hides = Callable[[Tensor], Tensor]


def is_zero(mask: Tensor) -> Tensor:
    return mask == 0


def is_set(mask: Tensor) -> Tensor:
    return mask != 0


def is_very_negative(mask: Tensor) -> Tensor:
    """Where an additive mask is so negative that it leaves a score no probability."""
    least = torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else -torch.inf
    return mask <= max(-1e9, least)


@dataclass(frozen=True)
class KeyMask:
    """A mask that is part of the key, with a function that tells which positions it hides."""

    value: Value
    hides: Hides


@dataclass(frozen=True)
class MaskCondition:
    """The condition that some masks, broadcast to `shape`, hide all padding on one axis."""

    # Each mask by its place among the key's tensors.
    masks: tuple[tuple[int, Hides], ...]
    shape: Shape
    axis: int
    # A softmax over nothing but hidden positions would spread over the padding.
    needs_one_visible: bool

    def is_met(self, tensors: Sequence[Tensor], lengths: Tensor, size: int) -> bool:
        """Whether a batch meets it. `lengths` has each sample's number of tokens, of `size`."""
        hidden = torch.zeros([1] * len(self.shape), dtype=torch.bool)
        hidden = reduce(torch.logical_or, (x(tensors[i]) for i, x in self.masks), hidden)
        ends = lengths.view([-1 if axis == (BATCH,) else 1 for axis in self.shape])
        is_padding = {
            place: torch.arange(size).view(-1, *[1] * (len(self.shape) - place - 1)) >= ends
            for place, axis in enumerate(self.shape)
            if axis == (TOKENS,)
        }
        padding = is_padding.pop(self.axis)
        is_right = (hidden | ~padding).all(self.axis, keepdim=True)
        if self.needs_one_visible:
            is_right = is_right & (~hidden & ~padding).any(self.axis, keepdim=True)
        return bool(reduce(torch.logical_or, is_padding.values(), is_right).all())
