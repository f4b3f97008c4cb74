"""Cao et al., "PKD: General Distillation Framework for Object Detectors via Pearson Correlation
Coefficient" (2022)."""

import torch
from torch import Tensor
from torch.nn import functional

from distill.losses import masks
from distill.losses.base import Loss, Tally


def _standardised(features: Tensor, keep: Tensor | None, axis: int, count: Tensor) -> Tensor:
    others = [index for index in range(features.ndim) if index != axis]
    centred = masks.zeroed(features - features.sum(others, keepdim=True) / count, keep)
    variance = centred.square().sum(others, keepdim=True) / (count - 1).clamp(min=1)
    # A constant channel is left as it is: over 1e-6, half precision could not hold its gradient.
    return centred * (torch.threshold(variance, 1e-12, 1.0).sqrt() + 1e-6).reciprocal()


class PKD(Loss):
    """Half the MSE, once each channel is standardised over the batch and its positions."""

    depends_on_batch = True

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        size = masks.positions(student, keep, axis)
        count = (student.new_zeros(()) + size).clamp(min=1)
        ours, theirs = (_standardised(side, keep, axis, count) for side in (student, teacher))
        total = functional.mse_loss(ours, theirs, reduction="sum")
        return Tally(total, size, 0.5 / student.shape[axis])
