"""Zhao et al., "Decoupled Knowledge Distillation" (2022)."""

from typing import Any

import torch
from torch import Tensor

from distill.batch import IGNORED
from distill.errors import InputError, ShapeMismatch
from distill.losses import masks
from distill.losses.base import Loss, Tally
from distill.losses.divergence import RULED_OUT, scaled, summed_kl
from distill.schedules import Setting


def _split(logits: Tensor, target: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities of target or not, and of the classes among the non-targets."""
    # Lower still, so that it drops out even where the teacher rules out every other class.
    others = logits.scatter(axis, target, 2 * RULED_OUT)
    pair = torch.cat([logits.gather(axis, target), others.logsumexp(axis, keepdim=True)], axis)
    return pair.log_softmax(axis), others.log_softmax(axis)


class DKD(Loss):
    """T² (α KL of the target against the rest + β KL among the non-targets).

    The target is class indices, or probabilities whose largest is taken. Without one, it is the
    teacher's own first choice.
    """

    on_logits = forward_is_tally = ignores_masked = True
    count_unit = "positions"

    def __init__(
        self,
        alpha: float = 1.0,
        beta: float = 8.0,
        temperature: Setting = 4.0,
        axis: int | None = None,
        ignore_index: int = IGNORED,
    ) -> None:
        super().__init__(axis)
        self.alpha, self.beta = self._within("alpha", alpha), self._within("beta", beta)
        self.temperature = self._positive("temperature", temperature)
        self.ignore_index = ignore_index

    def forward(  # type: ignore[override]
        self, student: Tensor, teacher: Tensor, target: Any = None, mask: Any = None
    ) -> Tensor:
        return self.tally(student, teacher, mask, target=target).mean

    def _tally(
        self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int, target: Any = None
    ) -> Tally:
        shape = student.shape
        if shape[axis] < 2:
            raise InputError("DKD needs at least two classes. Use KD(sigmoid=True).")
        if target is None or (target.is_floating_point() and target.shape == shape):
            target = (teacher if target is None else target).argmax(axis, keepdim=True)
        elif not target.is_floating_point() and target.shape == shape[:axis] + shape[axis + 1 :]:
            target = target.unsqueeze(axis).long()
            keep = masks.zeroed(target != self.ignore_index, keep).bool()
            student, teacher, target = (masks.zeroed(x, keep) for x in (student, teacher, target))
        else:
            raise ShapeMismatch(
                f"DKD cannot pair logits {list(shape)} with a {target.dtype} target "
                f"{list(target.shape)}. Give integer classes without the class axis."
            )
        ours, theirs = (scaled(side, self.temperature) for side in (student, teacher))
        pair, rest = map(summed_kl, _split(theirs, target, axis), _split(ours, target, axis))
        total = self.alpha * pair + self.beta * rest
        return Tally(total, masks.positions(student, keep, axis), self.temperature**2)
