"""Huang et al., "Knowledge Distillation from A Stronger Teacher" (2022)."""

import torch
from torch import Tensor

from distill.losses.base import Loss, Tally
from distill.schedules import Setting

_LEAST_LENGTH = 1e-8


def _centred(probabilities: Tensor, axis: int) -> Tensor:
    """Exactly zero where they are constant. A trace of rounding would get a huge gradient."""
    if axis == 1:
        return probabilities - 1 / probabilities.shape[1]
    shifted = probabilities - probabilities.detach()[0]
    return shifted - shifted.mean(0)


def _mean_correlation(student: Tensor, teacher: Tensor, axis: int) -> Tensor:
    ours, theirs = _centred(student, axis), _centred(teacher, axis)
    first, second = (torch.linalg.vector_norm(side, dim=axis) for side in (ours, theirs))
    lengths = torch.threshold(first, 0, 1).clamp(_LEAST_LENGTH) * second.clamp(_LEAST_LENGTH)
    return torch.div((ours * theirs).sum(axis), lengths).mean()


class DIST(Loss):
    """T² (β (1 - Pearson correlation over classes) + γ (1 - the same over the batch)).

    Every position of every sample is one member of the batch.
    """

    on_logits = depends_on_batch = True

    def __init__(
        self,
        beta: float = 1.0,
        gamma: float = 1.0,
        temperature: Setting = 1.0,
        axis: int | None = None,
    ) -> None:
        super().__init__(axis)
        self.beta, self.gamma = self._within("beta", beta), self._within("gamma", gamma)
        self.temperature = self._positive("temperature", temperature)

    def _rows(self, logits: Tensor, keep: Tensor | None, axis: int) -> Tensor:
        if logits.ndim != 2 or axis != 1:
            logits = logits.movedim(axis, -1).reshape(-1, logits.shape[axis])
        logits = logits if keep is None else logits[keep.flatten()]
        return (logits if self.temperature == 1 else logits / self.temperature).softmax(1)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        ours, theirs = self._rows(student, keep, axis), self._rows(teacher, keep, axis)
        if not len(ours):
            return Tally(ours.sum(), 0)
        classes, batch = (_mean_correlation(ours, theirs, over) for over in (1, 0))
        squared = self.temperature**2
        mean = torch.rsub(classes, (self.beta + self.gamma) * squared, alpha=self.beta * squared)
        return Tally(mean.sub(batch, alpha=self.gamma * squared), len(ours), len(ours))
