"""Losses on the student's own task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.batch import IGNORED
from distill.errors import InputError
from distill.losses import masks
from distill.losses.base import Loss, Tally, widened
from distill.losses.cross_entropy import CrossEntropy
from distill.losses.pointwise import MSE, Elementwise

_GUESSES = "classes", "binary", "regression"


class BinaryCrossEntropy(Elementwise):
    """Each logit against its own target from 0 to 1: several labels a sample, or a single one."""

    on_logits = True

    def _summed(self, student: Tensor, teacher: Tensor, keep: Tensor | None) -> Tensor:
        values = functional.binary_cross_entropy_with_logits(student, teacher, reduction="none")
        return masks.zeroed(values, keep).sum()


def _suits(kind: str, rows: Tensor) -> bool:
    """Whether labels with an entry for each output look like those of a task."""
    if kind == "binary":
        return bool(((rows == 0) | (rows == 1)).all())
    if kind == "classes":
        if not rows.is_floating_point() or rows.shape[-1] == 1:
            return False
        return bool((rows >= 0).all() & ((rows.float().sum(-1) - 1).abs() < 0.01).all())
    return True


class Task(Loss):
    """Cross-entropy, binary cross-entropy or MSE, whichever suits the target.

    With `kind="auto"`, whole numbers are classes, or yes and no if there is one for each output.
    For floats the first batch decides: rows of probabilities are classes, zeros and ones are
    binary, and anything else is regression. Later labels that contradict it are an error.
    """

    on_logits = True

    def __init__(self, kind: str = "auto", axis: int | None = None) -> None:
        super().__init__(axis)
        self._losses = {
            "classes": CrossEntropy(),
            "binary": BinaryCrossEntropy(),
            "regression": MSE(),
            "language_model": CrossEntropy(shift=1),
        }
        if kind != "auto" and kind not in self._losses:
            raise InputError(f"A task is auto, {', '.join(self._losses)}; not {kind!r}.")
        self.kind = kind
        self._is_guessed = kind == "auto"

    def settle(self, output: Tensor, target: Tensor, mask: Any, axis: int) -> None:
        """Decide on the kind, if that is still open; or check a guess against these labels."""
        is_open = self.kind == "auto"
        if not is_open and not (self._is_guessed and self.kind != "regression"):
            return
        if output.shape[axis] == 1 and target.ndim < output.ndim:
            target = target.unsqueeze(axis)
        if target.shape != output.shape:
            self.kind = "classes" if is_open else self.kind
            return
        rows = target.movedim(axis, -1)
        if mask is not None:
            rows = rows[masks.per_position(mask, output, axis).movedim(axis, -1).squeeze(-1)]
        if not rows.numel():
            return
        if is_open:
            self.kind = next(kind for kind in _GUESSES if _suits(kind, rows))
        elif not _suits(self.kind, rows):
            raise InputError(
                f"The first labels were taken for the task '{self.kind}', and these do not suit "
                "it. Say which it is, as in Task('regression') or task='regression'."
            )

    def chosen(self, output: Tensor, target: Tensor, mask: Any, axis: int) -> Loss:
        self.settle(output, target, mask, axis)
        return self._losses.get(self.kind, self._losses["regression"])

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: int | None = None, **_: Any
    ) -> Tally:
        if student.ndim == 1:
            student, axis = student.unsqueeze(1), 1
        told, axis = axis if self.axis is None else self.axis, self.feature_axis(student, axis)
        if student.shape[axis] == 1 and teacher.ndim < student.ndim:
            teacher = teacher.unsqueeze(axis)
        loss = self.chosen(student, teacher, mask, axis)
        return loss.tally(
            student, teacher, mask, axis=told if isinstance(loss, CrossEntropy) else axis
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()


class ModelLoss(Loss):
    """The loss that the student computes itself.

    It takes one number; an output with a `loss`, or a tuple that starts with one (Hugging Face);
    or a dict of numbers, which it adds up (detectors). Its count is 1. Given the model's labels
    as its target, the count is those other than `ignore_index`, less the first `shift` of each
    sequence.
    """

    def __init__(self, ignore_index: int = IGNORED, shift: int = 0) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.shift = int(self._within("shift", shift))

    def forward(self, student: Any, target: Any = None) -> Tensor:  # type: ignore[override]
        return self.tally(student, target).mean

    @staticmethod
    def own_number(output: Any) -> Any:
        return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)

    def _value(self, output: Any) -> Tensor | None:
        own = self.own_number(output)
        if own is not None:
            parts = [own]
        elif isinstance(output, Mapping):
            parts = list(output.values())
        else:
            parts = list(output[:1]) if isinstance(output, tuple | list) else [output]
        if not parts or not all(map(_is_number, parts)):
            return None
        return torch.stack([widened(part).reshape(()) for part in parts]).sum()

    def tally(self, student: Any, teacher: Any = None, mask: Any = None, **_: Any) -> Tally:
        value = self._value(student)
        if value is None and self.training:
            raise InputError(
                f"The student returned a {type(student).__name__} that holds no loss. Pass its "
                "labels in the call, and put it in train mode if it needs that."
            )
        if value is None:  # in eval mode, a detector returns boxes
            return Tally(torch.zeros(()), 0)
        if not isinstance(teacher, Tensor):
            return Tally(value, 1)
        if teacher.is_floating_point():
            return Tally(value * len(teacher), len(teacher))
        size = (teacher[..., self.shift :] != self.ignore_index).sum().to(value.device)
        # A model gives NaN as the mean of no labels.
        return Tally(torch.where(size > 0, value, 0) * size, size)
