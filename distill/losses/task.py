"""Losses on the labels: binary cross-entropy, and the choice of a loss that suits them."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from distill.errors import InputError
from distill.losses import masks
from distill.losses.base import CrossEntropyInputs, Loss, Tally
from distill.losses.cross_entropy import CrossEntropy
from distill.losses.pointwise import MSE, Elementwise

_UNDECIDED = "auto"


class BinaryCrossEntropy(Elementwise):
    """Each logit against its own target from 0 to 1: several labels a sample, or a single one."""

    on_logits = True
    count_unit = "positions"

    def suits_labels(self, rows: Tensor) -> bool:
        return bool(((rows == 0) | (rows == 1)).all())

    def _summed(self, student: Tensor, teacher: Tensor, keep: Tensor | None) -> Tensor:
        values = functional.binary_cross_entropy_with_logits(student, teacher, reduction="none")
        return masks.zeroed(values, keep).sum()


class Task(Loss):
    """Cross-entropy, binary cross-entropy or MSE, whichever suits the target.

    With `kind="auto"`, whole numbers are classes, or yes and no if there is one for each output.
    For floats the first batch decides: rows of probabilities are classes, zeros and ones are
    binary, and anything else is regression. Later labels that contradict it are an error.
    """

    on_logits = ignores_masked = is_cross_entropy = True
    count_unit = "labels"

    def __init__(self, kind: str = _UNDECIDED, axis: int | None = None) -> None:
        super().__init__(axis)
        # A guess is the first that suits the labels, and MSE suits any.
        self._losses: dict[str, Loss] = {
            "classes": CrossEntropy(),
            "binary": BinaryCrossEntropy(),
            "regression": MSE(),
            "language_model": CrossEntropy(shift=1),
        }
        kinds = _UNDECIDED, *self._losses
        if kind not in kinds:
            raise InputError(f"A task is {', '.join(kinds)}; not {kind!r}.")
        self.kind = kind
        self._reads_labels = kind not in self._losses

    def settle(self, output: Tensor, target: Tensor, mask: Tensor | None, axis: int) -> None:
        """Decide on the kind, if that is still open; or check a guess against these labels."""
        if not self._reads_labels:
            return
        guess, table = self._losses.get(self.kind), self._losses.items()
        if output.shape[axis] == 1 and target.ndim < output.ndim:
            target = target.unsqueeze(axis)
        if target.shape != output.shape:  # class indices
            if guess is None:
                self.kind = next(kind for kind, loss in table if loss.is_cross_entropy)
            return
        rows = target.movedim(axis, -1)
        if mask is not None:
            rows = rows[masks.per_position(mask, output, axis).movedim(axis, -1).squeeze(-1)]
        if not rows.numel():
            return
        if guess is None:
            self.kind, guess = next(entry for entry in table if entry[1].suits_labels(rows))
            # No later labels can contradict a loss that suits any.
            self._reads_labels = type(guess).suits_labels is not Loss.suits_labels
        elif not guess.suits_labels(rows):
            raise InputError(
                f"The first labels were taken for the task '{self.kind}', and these do not suit "
                "it. Say which it is, as in Task('regression') or task='regression'."
            )

    def chosen(self, output: Tensor, target: Tensor, mask: Tensor | None, axis: int) -> Loss:
        """The loss for these labels. While none of them counts, any loss gives zero."""
        self.settle(output, target, mask, axis)
        return self._losses.get(self.kind) or MSE()

    def count_labels(self, labels: Tensor | None, mask: Tensor | None) -> Tensor | int | None:
        loss = self._losses.get(self.kind)
        return None if loss is None else loss.count_labels(labels, mask)

    def as_cross_entropy(
        self, student: Tensor, labels: Tensor, keep: Tensor | None
    ) -> CrossEntropyInputs | None:
        loss = self.chosen(student, labels, None, student.ndim - 1)
        return loss.as_cross_entropy(student, labels, keep)

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: int | None = None, **_: Any
    ) -> Tally:
        if student.ndim == 1:
            student, axis = student.unsqueeze(1), 1
        told, axis = axis if self.axis is None else self.axis, self.feature_axis(student, axis)
        if student.shape[axis] == 1 and teacher.ndim < student.ndim:
            teacher = teacher.unsqueeze(axis)
        loss = self.chosen(student, teacher, mask, axis)
        # Unless it is told the axis, a cross-entropy finds it from the indices' shape.
        return loss.tally(student, teacher, mask, axis=told if loss.is_cross_entropy else axis)
