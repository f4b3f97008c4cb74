"""Yim et al., "A Gift from Knowledge Distillation" (2017)."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from distill.errors import ShapeMismatch
from distill.losses import masks
from distill.losses.base import Loss, Tally, by_channel, full_precision
from distill.losses.several import FeaturePair, levels

_MAX_POOLS = {
    3: functional.adaptive_max_pool1d,
    4: functional.adaptive_max_pool2d,
    5: functional.adaptive_max_pool3d,
}


def _shrunk(level: FeaturePair, size: list[int]) -> FeaturePair:
    if list(level.student.shape[2:]) == size:
        return level
    pool = _MAX_POOLS[level.student.ndim]
    keep = None if level.keep is None else pool((~level.keep).float(), size) == 0
    return FeaturePair(pool(level.student, size), pool(level.teacher, size), keep)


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
        pair = levels(self, student, teacher, mask, axis)
        shapes = [list(level.student.shape) for level in pair]
        if len(shapes[0]) != len(shapes[1]) or shapes[0][0] != shapes[1][0]:
            raise ShapeMismatch(f"FSP cannot multiply {shapes[0]} by {shapes[1]}.")
        size = list(map(min, shapes[0][2:], shapes[1][2:]))
        first, second = (_shrunk(level, size) for level in pair)
        keeps = [level.keep for level in (first, second) if level.keep is not None]
        keep = keeps[0] & keeps[-1] if keeps else None

        def flow(earlier: Tensor, later: Tensor) -> Tensor:
            return by_channel(masks.zeroed(earlier, keep), 1) @ by_channel(later, 1).mT

        with full_precision(first.student):
            gaps = flow(first.student, second.student) - flow(first.teacher, second.teacher)
        count = first.student.shape[2:].numel() if keep is None else keep.flatten(1).sum(1).clamp(1)
        total = (gaps.square().mean((1, 2)) / count**2).sum()
        return Tally(total, masks.samples(first.student, keep))
