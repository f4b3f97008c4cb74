"""Divergences between two models' logits."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import InputError
from distill.losses import masks
from distill.losses.base import Loss, Tally
from distill.losses.divergence import floored, scaled, softened, summed_kl
from distill.schedules import Setting


def _standardised(
    student: Tensor, teacher: Tensor, axis: int, temperature: float
) -> tuple[Tensor, Tensor]:
    """(z - mean) / (1e-7 + std) / T. The teacher's statistics omit the classes it rules out."""
    ruled_out = teacher.isneginf()
    count = torch.rsub(ruled_out.sum(axis, keepdim=True, dtype=teacher.dtype), teacher.shape[axis])
    theirs = teacher - teacher.masked_fill(ruled_out, 0).sum(axis, keepdim=True) / count
    ours = student - student.mean(axis, keepdim=True)
    lengths = [
        torch.linalg.vector_norm(side, dim=axis, keepdim=True)
        for side in (ours, theirs.masked_fill(ruled_out, 0))
    ]
    # Constant logits are left as they are: over 1e-7, half precision could not hold a gradient.
    scale = temperature / math.sqrt(student.shape[axis] - 1)
    first = torch.rsub(torch.threshold(lengths[0], 0, 1), 1e-7 * temperature, alpha=-scale)
    second = lengths[1] * (count - 1).clamp_(min=1).rsqrt_()
    return ours / first, theirs / torch.rsub(second, 1e-7 * temperature, alpha=-temperature)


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

    on_logits = sums_positions = True
    count_unit = "positions"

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

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        if student.shape[axis] == 1 and (self.standardize or not self.sigmoid):
            raise InputError("KD of a single logit is always 0. Use KD(sigmoid=True), or MSE.")
        size, temperature = masks.positions(student, keep, axis), self.temperature
        if self.standardize:
            student, teacher, temperature = *_standardised(student, teacher, axis, temperature), 1
        if self.sigmoid:
            ours, theirs = (_two_sided(scaled(side, temperature)) for side in (student, teacher))
        else:
            ours, theirs = (
                softened(student, temperature, axis),
                softened(teacher, temperature, axis),
            )
        order = (ours, floored(theirs)) if self.reverse else (theirs, ours)
        # On the teacher's side, the factor of the mean costs the backward pass nothing.
        count = size if isinstance(size, int) else 1
        return Tally(summed_kl(*order, self.temperature**2 / count), size, count)


class SoftLabel(Loss):
    """The cross-entropy of the student's softened classes against the teacher's, with no T².

    It is PaddleSlim's `soft_label`, and the soft term of Hinton, Vinyals and Dean (2015).
    """

    on_logits = sums_positions = True
    count_unit = "positions"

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
        logs = softened(student, self.student_temperature, axis)
        return Tally((weights * logs).sum(), masks.positions(student, keep, axis), -1)


class JSD(Loss):
    """β KL(teacher ‖ m) + (1 - β) KL(student ‖ m) with m = β teacher + (1 - β) student, times T².

    β = 0 means the forward KL, and β = 1 the reverse. Agarwal et al., "On-Policy Distillation of
    Language Models" (2024).
    """

    on_logits = sums_positions = True
    count_unit = "positions"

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
            mixed = torch.logaddexp(theirs + math.log(beta), ours + math.log1p(-beta))
            # Else rounding would leave a trace of the masked positions.
            mixed = mixed if keep is None else torch.where(keep, mixed, theirs)
            total = beta * summed_kl(theirs, mixed) + (1 - beta) * summed_kl(ours, mixed)
        return Tally(total, masks.positions(student, keep, axis), self.temperature**2)
