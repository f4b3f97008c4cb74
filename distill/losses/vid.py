"""Ahn et al., "Variational Information Distillation for Knowledge Transfer" (2019)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.losses import masks
from distill.losses.base import LazyLoss, Tally

_LEAST_VARIANCE = 1e-5


class VID(LazyLoss):
    """The teacher's negative log-likelihood under a Gaussian around the student's features.

    Each channel's variance is learned, from `variance`.
    """

    count_unit = "positions"

    def __init__(self, variance: float = 5.0, axis: int | None = None) -> None:
        super().__init__(axis)
        self.variance = self._checked("variance", variance)

    def _make_weights(self, student: Sequence[int], teacher: Sequence[int], positions: int) -> None:
        above = max(self.variance - _LEAST_VARIANCE, _LEAST_VARIANCE)
        start = above + math.log(-math.expm1(-above))  # the inverse of softplus
        self.raw_variances = nn.Parameter(torch.full((teacher[0],), start))

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        self.size_for([student.shape[axis]], [teacher.shape[axis]], 0, student)
        variances = functional.softplus(self.raw_variances.to(student.dtype)) + _LEAST_VARIANCE
        others = [index for index in range(student.ndim) if index != axis]
        errors = functional.mse_loss(student, teacher, reduction="none").sum(others)
        size = masks.positions(student, keep, axis)
        return Tally((errors / variances + size * variances.log()).mean() / 2, size)
