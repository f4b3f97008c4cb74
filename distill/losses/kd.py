"""Hinton, Vinyals and Dean, "Distilling the Knowledge in a Neural Network" (2015)."""

import math

import torch
from torch import Tensor

from distill.errors import InputError
from distill.losses import masks
from distill.losses.base import Loss, class_axis, require_same_shape, widened


class KD(Loss):
    """T² KL(teacher ‖ student) of logits softened by T, summed over the classes on `axis`."""

    def __init__(self, temperature: float = 4.0, axis: int = -1) -> None:
        super().__init__()
        if not isinstance(temperature, int | float) or not 0 < temperature < math.inf:
            raise InputError(f"KD's temperature must be a positive number, not {temperature!r}.")
        self.temperature = temperature
        self.axis = axis

    def forward(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        require_same_shape(self, student, teacher)
        axis = class_axis(self, student, self.axis)
        keep = None if mask is None else masks.per_position(mask, student, axis)
        log_student, log_teacher = (
            (widened(masks.zeroed(logits, keep)) / self.temperature).log_softmax(axis)
            for logits in (student, teacher)
        )
        # A class that the teacher rules out adds nothing: 0 log 0 is 0, not NaN.
        gap = torch.where(log_teacher.isneginf(), 0, log_teacher - log_student)
        divergence = (log_teacher.exp() * gap).sum(axis, keepdim=True)
        return masks.mean_of_kept(divergence, keep) * self.temperature**2

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}" + f", axis={self.axis}" * (self.axis != -1)
