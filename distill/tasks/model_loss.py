"""The task of a model that computes its own loss, and whose outputs mean nothing known."""

from torch import Tensor, nn

from distill.batch import LABELS, Batch
from distill.losses import ModelLoss
from distill.tasks.base import BaseTask
from distill.tasks.metrics import Mean, Metric


class ModelLossTask(BaseTask):
    """The labels go into the model, which is trained and scored on the loss that it returns."""

    name = "model_loss"
    passes_labels = True
    prefers_model_loss = True

    def loss(self) -> ModelLoss:
        return ModelLoss()

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        """The batch's loss, once for each sample. It is empty if eval mode gives no loss."""
        args, keywords = self.inputs(model, batch)
        tally = ModelLoss().eval().tally(model(*args, **keywords))
        return tally.mean.expand(len(batch[LABELS]) if tally.size else 0)

    def metrics(self) -> dict[str, Metric]:
        return {"loss": Mean(lambda losses, _: losses, higher_is_better=False)}
