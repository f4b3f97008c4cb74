"""What the tasks share whose model gives one row of values for each sample, token or pixel."""

from torch import Tensor, nn

from distill.batch import LABELS, Batch, padding_mask
from distill.losses import Loss, Task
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

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        output = self._output(model, batch).float()
        return output.unsqueeze(1) if output.ndim == 1 else output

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
        return Task() if self.guessed else Task(kind)
