"""Yang et al., "Masked Generative Distillation" (2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from distill.losses import masks
from distill.losses.base import LazyLoss, Tally, through
from distill.losses.convolutions import channels_first, convolution


class MGD(LazyLoss):
    """Hide a share of the student's positions, and regenerate the teacher's map from the rest.

    The squared error is summed over each sample.
    """

    least_positions = 1
    count_unit = "samples"

    def __init__(self, hidden: float = 0.65, axis: int | None = None) -> None:
        super().__init__(axis)
        self.hidden = self._within("hidden", hidden, 1)

    def _make_weights(self, student: Sequence[int], teacher: Sequence[int], positions: int) -> None:
        self.first = convolution(positions, teacher[0], teacher[0], 3)
        self.second = convolution(positions, teacher[0], teacher[0], 3)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        self.size_for([student.shape[axis]], [teacher.shape[axis]], student.ndim - 2, student)
        student, teacher = channels_first(student, axis), channels_first(teacher, axis)
        shown = torch.rand(student[:, :1].shape, device=student.device) >= self.hidden
        if keep is not None:
            keep = channels_first(keep, axis)
            # Dealt out to the kept positions alone, so that padding does not shift the draws.
            shown = torch.zeros_like(shown).masked_scatter_(keep, shown)
        inner = masks.zeroed(through(self.first, student * shown).relu_(), keep)
        made = masks.zeroed(through(self.second, inner), keep)
        total = functional.mse_loss(made, teacher, reduction="sum")
        return Tally(total, masks.samples(student, keep))
