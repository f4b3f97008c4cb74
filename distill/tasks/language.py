"""Tasks whose classes are the tokens of a vocabulary."""

import math

from torch import Tensor, nn

from distill.batch import IGNORED, INPUT, LABELS, Batch, padding_mask
from distill.losses import Loss, Task
from distill.tasks.classification import Classification, cross_entropy, is_right
from distill.tasks.metrics import Mean, Metric

# The largest exponent that a float can take, roughly.
_MOST_NATS = 700


class Perplexity(Mean):
    """The exponential of the mean cross-entropy of all tokens."""

    def __init__(self) -> None:
        super().__init__(cross_entropy, higher_is_better=False)

    def compute(self) -> float | None:
        nats = super().compute()
        return None if nats is None else math.exp(min(nats, _MOST_NATS))


class _Tokens(Classification):
    prefers_model_loss = True

    def metrics(self) -> dict[str, Metric]:
        return {
            "perplexity": Perplexity(),
            "accuracy": Mean(is_right),
            "loss": Mean(cross_entropy, higher_is_better=False),
        }

    def class_count(self, model: nn.Module, batch: Batch) -> None:
        return None

    def chance(self) -> None:
        return None

    def compared(
        self, student: Tensor, teacher: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor] | None:
        """On the tokens that both have, since a vocabulary may be padded."""
        width = min(student.shape[-1], teacher.shape[-1])
        return super().compared(student[..., :width], teacher[..., :width], batch)


class LanguageModeling(_Tokens):
    """Each position predicts the next token. Without labels, the tokens are their own."""

    name = "language_model"
    label_kind = "inputs"
    output_mask = ":next"

    def add_labels(self, batch: Batch) -> Batch:
        if LABELS in batch:
            return batch
        ids = (batch["input_ids"] if "input_ids" in batch else batch[INPUT]).long()
        mask = padding_mask(batch)
        return batch | {LABELS: ids if mask is None else ids.masked_fill(mask == 0, IGNORED)}

    def loss(self) -> Loss:
        return Task("language_model")

    def scored(self, predictions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return super().scored(predictions[:, :-1], {LABELS: batch[LABELS][:, 1:]})


class TextToText(_Tokens):
    """An encoder and a decoder, such as T5, that makes its decoder's inputs from the labels.

    It is scored on each label's token, given the right ones before it.
    """

    name = "text_to_text"
    passes_labels = True

    def compared(
        self, student: Tensor, teacher: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor] | None:
        """The batch's mask is the encoder's, and the labels mark the decoder's padding."""
        return super().compared(student, teacher, {"mask": batch[LABELS] != IGNORED})
