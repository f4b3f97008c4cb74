"""Regression: the outputs are plain numbers."""

from torch import Tensor

from distill.losses import MSE, Loss
from distill.tasks.base import OutputPair, OutputTerm
from distill.tasks.metrics import Mean, Metric
from distill.tasks.outputs import RowsTask


def _squared_error(predictions: Tensor, targets: Tensor) -> Tensor:
    return (predictions - targets).square()


class Regression(RowsTask):
    """One or more numbers for each sample, token or pixel."""

    name = "regression"
    label_kind = "numbers"

    def loss(self) -> Loss:
        return self._loss_of("regression")

    def output_terms(self, pair: OutputPair) -> list[OutputTerm]:
        """Numbers are no logits, so a softmax over them would mean nothing."""
        return [OutputTerm("output", MSE())] if super().output_terms(pair) else []

    def metrics(self) -> dict[str, Metric]:
        return {
            "mse": Mean(_squared_error, higher_is_better=False),
            "mae": Mean(lambda values, targets: (values - targets).abs(), higher_is_better=False),
        }

    def agreement_metrics(self) -> dict[str, Metric]:
        return {"teacher_mse": Mean(_squared_error, higher_is_better=False)}
