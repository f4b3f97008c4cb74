"""Losses on attention: its maps, and the relations within queries, keys and values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import InputError, ShapeMismatch
from distill.losses import masks
from distill.losses.base import Loss, Tally, full_precision
from distill.losses.divergence import RULED_OUT, summed_kl
from distill.losses.several import feature_pairs

# The least probability that a student's map is taken to hold, so that its log is finite.
_TINY = 1e-30


def pair_mask(mask: Any, maps: Tensor) -> Tensor:
    """`[batch, 1, queries, keys]`, from a mask of samples, of tokens, or of pairs of tokens."""
    mask = masks.as_booleans(mask, maps)
    batch, _, queries, keys = maps.shape
    if mask.ndim == 2 and len(mask) == batch and mask.shape[1] in (queries, keys):
        sides = {queries: mask[:, None, :, None]}, {keys: mask[:, None, None]}
        covered = [side[mask.shape[1]] for side in sides if mask.shape[1] in side]
        mask = covered[0] & covered[-1]
    elif mask.ndim == 3:
        mask = mask.unsqueeze(1)
    return masks.per_position(mask, maps, 1)


class AttentionMap(Loss):
    """Compares attention probabilities, `[batch, heads, queries, keys]`, averaged over heads.

    `"mse"` is the mean over pairs of tokens, as in Jiao et al., "TinyBERT" (2020). `"kl"` is
    KL(teacher ‖ student) for each query, as in Sun et al., "MobileBERT" (2020). A mask
    `[batch, tokens]` covers the queries and the keys, or whichever of them have that length.
    """

    on_attention = True
    count_unit = "pairs"
    ignores_masked = True

    def __init__(self, kind: str = "mse") -> None:
        super().__init__(axis=1)
        if kind not in ("mse", "kl"):
            raise InputError(f"AttentionMap's kind is 'mse' or 'kl', not {kind!r}.")
        self.kind = kind

    def check_shapes(self, student: Any, teacher: Any, axis: int) -> None:
        if len(student) != 4:
            raise ShapeMismatch(
                f"AttentionMap needs [batch, heads, queries, keys], not {list(student)}. Name "
                "the variable '<module>/attention', or '<module>/softmax' in unfused attention."
            )
        super().check_shapes(student, teacher, axis)

    def _keep(self, mask: Tensor, student: Tensor, axis: int) -> Tensor:
        return pair_mask(mask, student)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        heads = student.shape[1]
        if self.kind == "mse":
            total = functional.mse_loss(student, teacher, reduction="sum")
            return Tally(total / heads, masks.positions(student, keep, 1))
        # Rows are scaled to sum to 1 again, since keys may be masked and dropout may have run.
        sums = [side.sum(3, keepdim=True) for side in (student, teacher)]
        ours, theirs = student / (sums[0] + (sums[0] == 0)), teacher / (sums[1] + (sums[1] == 0))
        total = (torch.xlogy(theirs, theirs) - theirs * ours.clamp(min=_TINY).log()).sum()
        queries = student[:, 0, :, 0].numel() if keep is None else keep.any(3).sum()
        return Tally(total / heads, queries)


class MiniLM(Loss):
    """KL(teacher ‖ student) between softmax(X Xᵀ / √d), for each query and relation head.

    Takes a list a side, usually query, key and value, each `[batch, tokens, width]`, and adds up
    their losses. `heads` must divide every width; by default it is the largest number up to 48
    that does. Wang et al., "MiniLMv2" (2021).
    """

    same_width, least_positions = False, 1
    takes_list, lists_layers = (1, math.inf), False
    needs_widths = ignores_masked = True
    count_unit = "positions"

    def __init__(self, heads: int | None = None, axis: int | None = None) -> None:
        super().__init__(axis)
        if heads is not None and (type(heads) is not int or heads < 1):
            raise InputError(f"MiniLM's heads is a positive whole number, not {heads!r}.")
        self.heads = heads

    def size_for(
        self, student: Sequence[int], teacher: Sequence[int], positions: int, like: Tensor | None
    ) -> None:
        self._relation_heads([*student, *teacher])

    def _relation_heads(self, widths: list[int]) -> int:
        common = math.gcd(*widths)
        if self.heads is None:
            return next(count for count in range(48, 0, -1) if common % count == 0)
        if common % self.heads:
            raise ShapeMismatch(f"MiniLM(heads={self.heads}) does not divide the widths {widths}.")
        return self.heads

    @staticmethod
    def _relations(features: Tensor, heads: int, padding: Tensor | None) -> Tensor:
        split = features.flatten(2).unflatten(1, (heads, -1))
        scores: Tensor = split.mT @ (split * split.shape[2] ** -0.5)
        return (scores if padding is None else scores.masked_fill_(padding, RULED_OUT)).log_softmax(
            3
        )

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: Any = None, **_: Any
    ) -> Tally:
        pairs = feature_pairs(self, student, teacher, mask, axis)
        heads = self._relation_heads([side.shape[1] for pair in pairs for side in pair[:2]])
        tallies = []
        for ours, theirs, keep in pairs:
            padding = None
            if keep is not None:
                kept = keep.flatten(1)[:, None]
                # A padded query is zero on both sides, so its two rows are equal and add nothing.
                padding = (kept.any(2, keepdim=True) & ~kept).unsqueeze(2)
            with full_precision(ours):
                first, second = (self._relations(side, heads, padding) for side in (theirs, ours))
                tallies.append(
                    Tally(summed_kl(first, second) / heads, masks.positions(ours, keep, 1))
                )
        size = tallies[0].size
        return Tally(torch.stack([tally.mean for tally in tallies]).sum() * size, size)
