"""Divergences between two models' logits."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import InputError
from distill.losses import masks
from distill.losses.base import Loss, Tally
from distill.losses.divergence import floored, softened, summed_kl
from distill.schedules import Setting


def _standardised(logits: Tensor, axis: int, temperature: float) -> Tensor:
    """(z - mean) / (1e-7 + std) / T over the classes that are not ruled out."""
    possible = logits > -math.inf
    count = possible.sum(axis, keepdim=True, dtype=logits.dtype)
    mean = torch.where(possible, logits, 0).sum(axis, keepdim=True) / count
    centred = torch.where(possible, logits - mean, 0)
    deviation = torch.linalg.vector_norm(centred, dim=axis, keepdim=True)
    deviation = deviation * (count - 1).clamp_(min=1).rsqrt_()
    scaled = centred / ((deviation + 1e-7 + (deviation == 0)) * temperature)
    return torch.where(possible, scaled, logits.detach())


def _two_sided(logits: Tensor) -> Tensor:
    """The log-probabilities of yes and of no, on a new first axis."""
    return functional.logsigmoid(torch.stack([logits, -logits]))


class KD(Loss):
    """T² KL(teacher ‖ student) of logits softened by T, summed over the classes.

    Hinton, Vinyals and Dean, "Distilling the Knowledge in a Neural Network" (2015).

    Args:
        reverse: KL(student ‖ teacher), as in Gu et al., "MiniLLM" (2024).
        sigmoid: Each class is a yes or no of its own, for several labels or a single logit.
        standardize: Centre and scale each side's logits first, as in Sun et al., "Logit
            Standardization in Knowledge Distillation" (2024).
    """

    on_logits = True

    def __init__(
        self,
        temperature: Setting = 4.0,
        axis: int | None = None,
        *,
        reverse: bool = False,
        sigmoid: bool = False,
        standardize: bool = False,
    ) -> None:
        super().__init__(axis)
        self.temperature = self._positive("temperature", temperature)
        self.reverse, self.sigmoid, self.standardize = reverse, sigmoid, standardize

    def _logs(self, logits: Tensor, axis: int) -> Tensor:
        temperature = self.temperature
        if self.standardize:
            logits, temperature = _standardised(logits, axis, temperature), 1
        if self.sigmoid:
            return _two_sided(logits / temperature)
        return softened(logits, temperature, axis)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        if student.shape[axis] == 1 and not self.sigmoid:
            raise InputError("KD of a single logit is always 0. Use KD(sigmoid=True), or MSE.")
        ours, theirs = self._logs(student, axis), self._logs(teacher, axis)
        total = summed_kl(ours, floored(theirs)) if self.reverse else summed_kl(theirs, ours)
        return Tally(total * self.temperature**2, masks.positions(student, keep, axis))


class SoftLabel(Loss):
    """The cross-entropy of the student's softened classes against the teacher's, with no T².

    It is PaddleSlim's `soft_label`, and the soft term of Hinton, Vinyals and Dean (2015).
    """

    on_logits = True

    def __init__(
        self,
        teacher_temperature: Setting = 1.0,
        student_temperature: Setting = 1.0,
        axis: int | None = None,
    ) -> None:
        super().__init__(axis)
        self.teacher_temperature = self._positive("teacher_temperature", teacher_temperature)
        self.student_temperature = self._positive("student_temperature", student_temperature)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        weights = masks.zeroed((teacher / self.teacher_temperature).softmax(axis), keep)
        logs = softened(student, self.student_temperature, axis).masked_fill(weights == 0, 0)
        return Tally(-(weights * logs).sum(), masks.positions(student, keep, axis))


class JSD(Loss):
    """β KL(teacher ‖ m) + (1 - β) KL(student ‖ m) with m = β teacher + (1 - β) student, times T².

    β = 0 means the forward KL, and β = 1 the reverse. Agarwal et al., "On-Policy Distillation of
    Language Models" (2024).
    """

    on_logits = True

    def __init__(
        self, beta: float = 0.5, temperature: Setting = 1.0, axis: int | None = None
    ) -> None:
        super().__init__(axis)
        self.beta = self._within("beta", beta, 1)
        self.temperature = self._positive("temperature", temperature)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        ours, theirs = (softened(side, self.temperature, axis) for side in (student, teacher))
        beta = self.beta
        if beta == 0:
            total = summed_kl(theirs, ours)
        elif beta == 1:
            total = summed_kl(ours, floored(theirs))
        else:
            mixed = torch.logaddexp(floored(theirs) + math.log(beta), ours + math.log1p(-beta))
            total = beta * summed_kl(theirs, mixed) + (1 - beta) * summed_kl(ours, mixed)
        # Rounding in the mixture leaves a trace even of positions that are zero on both sides.
        size = masks.positions(student, keep, axis)
        return Tally(total * (self.temperature**2 * (size > 0)), size)
