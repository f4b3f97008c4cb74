"""Yim et al., "A Gift from Knowledge Distillation" (2017)."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from distill.errors import ShapeMismatch
from distill.losses import masks
from distill.losses.base import Loss, Tally, by_channel, full_precision
from distill.losses.several import FeaturePair, feature_pairs

_MAX_POOLS = {
    3: functional.adaptive_max_pool1d,
    4: functional.adaptive_max_pool2d,
    5: functional.adaptive_max_pool3d,
}


def _shrunk(pair: FeaturePair, size: list[int]) -> FeaturePair:
    if list(pair.student.shape[2:]) == size:
        return pair
    pool = _MAX_POOLS[pair.student.ndim]
    keep = None if pair.keep is None else pool((~pair.keep).float(), size) == 0
    return FeaturePair(pool(pair.student, size), pool(pair.teacher, size), keep)


class FSP(Loss):
    """The mean squared difference of the two sides' flow matrices, A Bᵀ over the positions.

    Takes two variables a side, an earlier and a later one. The larger is max-pooled to the smaller.
    """

    takes_list = 2, 2
    ignores_masked = True
    count_unit = "samples"

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: Any = None, **_: Any
    ) -> Tally:
        pairs = feature_pairs(self, student, teacher, mask, axis)
        shapes = [list(pair.student.shape) for pair in pairs]
        if len(shapes[0]) != len(shapes[1]) or shapes[0][0] != shapes[1][0]:
            raise ShapeMismatch(f"FSP cannot multiply {shapes[0]} by {shapes[1]}.")
        size = list(map(min, shapes[0][2:], shapes[1][2:]))
        first, second = (_shrunk(pair, size) for pair in pairs)
        keeps = [pair.keep for pair in (first, second) if pair.keep is not None]
        keep = keeps[0] & keeps[-1] if keeps else None

        def flow(earlier: Tensor, later: Tensor) -> Tensor:
            return by_channel(masks.zeroed(earlier, keep), 1) @ by_channel(later, 1).mT

        with full_precision(first.student):
            gaps = flow(first.student, second.student) - flow(first.teacher, second.teacher)
        count = first.student.shape[2:].numel() if keep is None else keep.flatten(1).sum(1).clamp(1)
        total = (gaps.square().mean((1, 2)) / count**2).sum()
        return Tally(total, masks.samples(first.student, keep))
