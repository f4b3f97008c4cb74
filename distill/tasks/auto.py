"""`task=auto`: take the task from the student's output and the labels of one batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from distill.batch import IGNORED, LABELS, Batch, main_output
from distill.losses import Loss, Task
from distill.routing import Signature, route
from distill.tasks.base import BaseTask
from distill.tasks.classification import BinaryClassification, Classification, Segmentation
from distill.tasks.language import LanguageModeling, TextToText
from distill.tasks.model_loss import ModelLossTask
from distill.tasks.outputs import as_rows, feature_axis, is_by_position
from distill.tasks.regression import Regression

_GUESSES = {task.name: task for task in (Classification, BinaryClassification, Regression)}


def _output(model: nn.Module, batch: Batch, with_labels: bool) -> Tensor | None:
    """The main output, with an axis of features; None if the model gives none for this call."""
    args, keywords = route(model, batch, with_labels)
    try:
        returned = model(*args, **keywords)
        output = main_output(returned)
    except Exception:  # it may need its labels; any other fault is reported when it is merged
        return None
    # A detector's list has an entry for each image, and its first tensor is one image's boxes.
    if isinstance(returned, list | tuple) and isinstance(returned[0], Mapping):
        return None
    return output.unsqueeze(1) if output.ndim == 1 else output


def _fits(labels: Any, output: Tensor) -> bool:
    """Whether the labels have one entry for each of the output's values, or for each row."""
    rows = output.numel() // output.shape[feature_axis(output)]
    return isinstance(labels, Tensor) and labels.numel() in (rows, output.numel())


def _are_next_tokens(model: nn.Module, batch: Batch) -> bool:
    ids, labels = batch.get("input_ids"), batch[LABELS]
    if not (hasattr(model, "generate") and isinstance(ids, Tensor) and ids.shape == labels.shape):
        return False
    return bool(((labels == ids) | (labels == IGNORED)).all())


def _guess(output: Tensor, batch: Batch) -> BaseTask:
    """Classes, a yes or no for each output, or numbers: whichever the labels look like."""
    loss, labels = Task(), batch[LABELS]
    if is_by_position(output, batch):
        output, labels = (as_rows(x.unsqueeze(2), batch) for x in (output, labels))
    loss.settle(output, labels, None, feature_axis(output))
    task = _GUESSES.get(loss.kind, Regression)(guessed=True)
    # A Hugging Face model's own loss would take mixed labels for several labels a sample.
    task.prefers_model_loss = not (isinstance(task, Classification) and labels.is_floating_point())
    return task


class AutoTask(BaseTask):
    """A task that is not known yet. It stays so, with no scores, if no other task fits the data."""

    name = "auto"
    loss_takes_logits = True
    prefers_model_loss = True

    def loss(self) -> Loss:
        return Task()

    def __str__(self) -> str:
        return "not known, so there are no scores but your own metrics"

    def class_count(self, model: nn.Module, batch: Batch) -> int | None:
        output = _output(model, batch, with_labels=False)
        if output is None or output.shape[feature_axis(output)] == 1:
            return None
        labels = batch.get(LABELS)
        is_mixed = isinstance(labels, Tensor) and labels.is_floating_point() and labels.ndim == 2
        if labels is not None and not is_mixed and not _fits(labels, output):
            return None
        return output.shape[feature_axis(output)]

    def given_sigmoid(self) -> BaseTask:
        return BinaryClassification()

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        args, keywords = self.inputs(model, batch)
        return model(*args, **keywords)

    def resolve(self, model: nn.Module, batch: Batch) -> BaseTask:
        output, labels = _output(model, batch, with_labels=False), batch.get(LABELS)
        if labels is None:
            if output is None:
                return self
            has_classes = output.shape[feature_axis(output)] > 1
            return Classification(guessed=True) if has_classes else Regression(guessed=True)
        takes_labels = LABELS in Signature.of(model).names
        # BART runs without its labels too, but then decodes its own input.
        is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if takes_labels and (output is None or is_encoder_decoder):
            decoded = _output(model, batch, with_labels=True)
            if decoded is not None and decoded.ndim == 3 and _fits(labels, decoded):
                return TextToText()
        if output is not None and _fits(labels, output):
            if _are_next_tokens(model, batch):
                return LanguageModeling()
            return _guess(output, batch).resolve(model, batch)
        if not takes_labels:
            return self
        if output is not None and output.ndim == 4 and getattr(labels, "ndim", 0) == 3:
            return Segmentation(guessed=True).resolve(model, batch)
        return ModelLossTask()
