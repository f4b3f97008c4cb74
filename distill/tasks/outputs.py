"""What the tasks share whose model gives one row of values for each sample, token or pixel."""

import copy
from typing import Any

from torch import Tensor, nn

from distill.batch import IGNORED, LABELS, Batch, padding_mask
from distill.losses import Loss, Tally, Task
from distill.tasks.base import BaseTask


def feature_axis(output: Tensor) -> int:
    """Where the classes or values are: second in maps, and otherwise last."""
    return 1 if output.ndim > 3 else -1


def as_rows(values: Tensor, batch: Batch) -> Tensor:
    """`[positions, features]`, without the padding."""
    mask = padding_mask(batch)
    if values.ndim == 3 and isinstance(mask, Tensor) and mask.shape == values.shape[:2]:
        return values[mask.bool()]
    return values.movedim(feature_axis(values), -1).flatten(0, -2)


def is_by_position(output: Tensor, batch: Batch) -> bool:
    """Whether a `[batch, n]` output has one value for each position of a padded sequence."""
    mask, labels = padding_mask(batch), batch.get(LABELS)
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor)):
        return False
    if not output.shape == mask.shape == labels.shape:
        return False
    padding = labels[mask == 0]
    return bool(len(padding) and ((padding == 0) | (padding == IGNORED)).all())


class TaskByPosition(Task):
    """The task's loss on `[batch, positions]` outputs, which have no axis of features."""

    def tally(self, student: Any, teacher: Any, mask: Any = None, **_: Any) -> Tally:
        return super().tally(student.unsqueeze(2), teacher.unsqueeze(2), mask, axis=2)


class RowsTask(BaseTask):
    """A task whose metrics get `[positions, features]`, however many positions a sample has.

    Args:
        guessed: The task was taken from a first batch, so its loss checks later labels against it.
    """

    def __init__(self, guessed: bool = False) -> None:
        self.guessed = guessed

    def __str__(self) -> str:
        return (
            f"{self.name} (guessed; set the data's task to change it)"
            if self.guessed
            else self.name
        )

    def resolve(self, model: nn.Module, batch: Batch) -> BaseTask:
        if padding_mask(batch) is None or not is_by_position(self._output(model, batch), batch):
            return self
        task = copy.copy(self)
        task.outputs_by_position = True
        return task

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        output = self._output(model, batch).float()
        return output.unsqueeze(-1) if output.ndim == 1 or self.outputs_by_position else output

    def _output(self, model: nn.Module, batch: Batch) -> Tensor:
        output: Tensor = super().predict(model, batch)
        return output

    def scored(self, predictions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        labels = batch[LABELS].reshape(predictions.shape)
        return as_rows(predictions, batch), as_rows(labels, batch)

    def compared(
        self, student: Tensor, teacher: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor] | None:
        if student.shape != teacher.shape:
            return None
        return as_rows(student, batch), as_rows(teacher, batch)

    def _loss_of(self, kind: str) -> Loss:
        loss = TaskByPosition if self.outputs_by_position else Task
        return loss() if self.guessed else loss(kind)
