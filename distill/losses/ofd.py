"""Heo et al., "A Comprehensive Overhaul of Feature Distillation" (2019)."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from distill.errors import ShapeMismatch
from distill.losses import masks
from distill.losses.base import Loss, Tally


def _expected_negative(scale: Tensor, shift: Tensor) -> Tensor:
    """E[x | x < 0] for x ~ N(shift, scale²); three deviations below 0 where that hardly happens."""
    deviation = scale.abs()
    ratio = shift / deviation
    chance = torch.special.ndtr(-ratio)
    density = torch.exp(-ratio.square() / 2) / math.sqrt(2 * math.pi)
    return torch.where(chance > 1e-3, shift - deviation * density / chance, -3 * deviation)


class OFD(Loss):
    """Squared error before a ReLU, summed over each sample, that spares what the ReLU would drop.

    The teacher is clipped below at each channel's expected negative value. That comes from the
    `scale` and `shift` of its BatchNorm, which a merged program supplies when the teacher's
    variable is a BatchNorm's output. Without them, it is the mean negative value in the batch.
    """

    depends_on_batch = True
    # The BatchNorm's parameters cover all of the teacher's channels.
    takes_kept_channels = False
    count_unit = "samples"

    def teacher_parameters(self, layer: nn.Module) -> dict[str, str]:
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
            return {"scale": "weight", "shift": "bias"}
        return {}

    def compares_samples(self, keywords: Collection[str]) -> bool:
        return not keywords

    def _tally(
        self,
        student: Tensor,
        teacher: Tensor,
        keep: Tensor | None,
        axis: int,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tally:
        teacher = teacher.detach()
        others = [index for index in range(teacher.ndim) if index != axis]
        if scale is None or shift is None:
            negatives = (teacher < 0).sum(others, keepdim=True).clamp_(min=1)
            margins = teacher.clamp(max=0).sum(others, keepdim=True) / negatives
        elif scale.shape == shift.shape == (teacher.shape[axis],):
            margins = _expected_negative(scale.detach().to(teacher), shift.detach().to(teacher))
            margins = margins.view(-1, *[1] * (teacher.ndim - 1 - axis))
        else:
            raise ShapeMismatch(
                f"OFD needs a scale and a shift for {teacher.shape[axis]} channels."
            )
        clipped = torch.maximum(teacher, margins)
        errors = (student - clipped).masked_fill_((student <= clipped) & (clipped <= 0), 0)
        return Tally(errors.square().sum(), masks.samples(student, keep))
