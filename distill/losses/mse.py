"""Behind an adapter, the hint loss of Romero et al., "FitNets" (2015)."""

import torch
from torch import Tensor
from torch.nn import functional

from distill.losses import masks
from distill.losses.base import Loss, require_same_shape, widened


class MSE(Loss):
    """The mean squared difference, over all elements that count."""

    takes_adapter = True

    def forward(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        require_same_shape(self, student, teacher)
        keep = None if mask is None else masks.spread(mask, student)
        student, teacher = (widened(masks.zeroed(side, keep)) for side in (student, teacher))
        if keep is None and student.numel():
            dtype = torch.promote_types(student.dtype, teacher.dtype)
            return functional.mse_loss(student.to(dtype), teacher.to(dtype))
        return masks.mean_of_kept((student - teacher).square(), keep)
