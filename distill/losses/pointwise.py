"""Distances between features at the same position."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.losses import masks
from distill.losses.base import Loss, Tally, unit


class Elementwise(Loss):
    """A mean over elements. Its mask may cover single features too."""

    ignores_masked = True

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: int | None = None, **_: Any
    ) -> Tally:
        if student.ndim < 2 and student.shape == teacher.shape:
            student, teacher, axis = student.reshape(-1, 1), teacher.reshape(-1, 1), 1
        elif mask is not None and (self.axis, axis) == (None, None):
            mask = masks.spread(mask, student)  # with no axis told, it may cover any leading ones
        return super().tally(student, teacher, mask, axis=axis)

    def _keep(self, mask: Tensor, student: Tensor, axis: int) -> Tensor:
        return masks.spread(mask, student, axis)

    def _summed(self, student: Tensor, teacher: Tensor, keep: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        total = self._summed(student, teacher, keep)
        return Tally(total, masks.positions(student, keep, axis), 1 / student.shape[axis])


class MSE(Elementwise):
    """Mean squared difference; behind an adapter, the hint of Romero et al., "FitNets" (2015)."""

    count_unit = "positions"

    def _summed(self, student: Tensor, teacher: Tensor, keep: Tensor | None) -> Tensor:
        return functional.mse_loss(student, teacher, reduction="sum")


class L1(Elementwise):
    """The mean absolute difference."""

    count_unit = "positions"

    def _summed(self, student: Tensor, teacher: Tensor, keep: Tensor | None) -> Tensor:
        return functional.l1_loss(student, teacher, reduction="sum")


class SmoothL1(Elementwise):
    """Squared below a difference of `beta`, absolute above. Girshick, "Fast R-CNN" (2015)."""

    count_unit = "positions"

    def __init__(self, beta: float = 1.0, axis: int | None = None) -> None:
        super().__init__(axis)
        self.beta = self._within("beta", beta)

    def _summed(self, student: Tensor, teacher: Tensor, keep: Tensor | None) -> Tensor:
        return functional.smooth_l1_loss(student, teacher, reduction="sum", beta=self.beta)


class Cosine(Loss):
    """1 - the cosine between the features at each position. Sanh et al., "DistilBERT" (2019)."""

    count_unit = "positions"

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        cosines = torch.linalg.vecdot(unit(student, axis), unit(teacher, axis), dim=axis)
        total = masks.zeroed(1 - cosines.unsqueeze(axis), keep).sum()
        return Tally(total, masks.positions(student, keep, axis))
