"""Classes: one for each sample, token or pixel; or a yes or no for each output."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.batch import IGNORED, LABELS, Batch
from distill.errors import DataError, ShapeMismatch
from distill.losses import Loss
from distill.tasks.base import BaseTask, OutputPair, OutputTerm
from distill.tasks.logits import LogitsTask
from distill.tasks.metrics import Mean, Metric, Summed
from distill.tasks.outputs import feature_axis


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.argmax(-1) == labels


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


class _ByClass(Summed):
    """For each class: how often it was predicted rightly, was predicted, and was the label."""

    def update(self, logits: Tensor, labels: Tensor) -> None:
        predicted = logits.argmax(-1)
        rows = labels[predicted == labels], predicted, labels
        self.add(torch.stack([row.bincount(minlength=logits.shape[-1]) for row in rows]))

    def _counts(self) -> Tensor | None:
        return None if self.sums is None or not self.sums.any() else self.sums.cpu().double()


class MacroF1(_ByClass):
    """The mean F1 of the classes that occur."""

    def compute(self) -> float | None:
        if (counts := self._counts()) is None:
            return None
        right, predicted, true = counts
        return float((2 * right / (predicted + true)).nanmean())


class MeanIoU(_ByClass):
    """The mean intersection over union of the classes that occur."""

    def compute(self) -> float | None:
        if (counts := self._counts()) is None:
            return None
        right, predicted, true = counts
        return float((right / (predicted + true - right)).nanmean())


class Chance(_ByClass):
    """The accuracy of always guessing the commonest class."""

    def compute(self) -> float | None:
        counts = self._counts()
        return None if counts is None else float(counts[2].max() / counts[2].sum())


class Classification(LogitsTask):
    """One class for each sample or token. It scores `[n, classes]` logits on `[n]` labels."""

    name = "classes"

    def class_count(self, model: nn.Module, batch: Batch) -> int | None:
        predictions = self.predict(model, batch)
        return predictions.shape[feature_axis(predictions)]

    def resolve(self, model: nn.Module, batch: Batch) -> BaseTask:
        labels = batch.get(LABELS)
        if type(self) is not Classification or not isinstance(labels, Tensor):
            return self
        positions = labels.ndim - (2 if labels.is_floating_point() else 1)
        if positions < 2:
            return self
        task = Segmentation(self.guessed)
        task.prefers_model_loss = self.prefers_model_loss
        return task.resolve(model, batch)

    def loss(self) -> Loss:
        return self._loss_of("classes")

    def metrics(self) -> dict[str, Metric]:
        return {
            "accuracy": Mean(is_right),
            "f1": MacroF1(),
            "loss": Mean(cross_entropy, higher_is_better=False),
        }

    def chance(self) -> Metric | None:
        return Chance()

    def scored(self, predictions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Without what has no label."""
        labels, axis = batch[LABELS], feature_axis(predictions)
        if labels.shape == predictions.shape:
            labels = labels.argmax(axis)
        logits = predictions.movedim(axis, -1)
        if labels.numel() != logits.shape[:-1].numel():
            raise ShapeMismatch(
                f"Labels of the shape {list(labels.shape)} do not fit the model's output, "
                f"{list(predictions.shape)}. It needs one class for each of its positions."
            )
        labels = labels.reshape(logits.shape[:-1]).long()
        is_labelled = labels != IGNORED
        logits, labels, width = logits[is_labelled], labels[is_labelled], logits.shape[-1]
        if len(unknown := labels[(labels < 0) | (labels >= width)]):
            raise DataError(
                f"The data has the label {int(unknown.max())}, but the model has {width} classes."
            )
        return logits, labels

    def as_probabilities(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return predictions.softmax(-1), targets

    def agreement_metrics(self) -> dict[str, Metric]:
        return {"agreement": Mean(lambda student, teacher: is_right(student, teacher.argmax(-1)))}


class Segmentation(Classification):
    """One class for each pixel."""

    name = "segmentation"

    def resolve(self, model: nn.Module, batch: Batch) -> BaseTask:
        """A model whose logits are smaller than its labels can only learn them by its own loss."""
        labels = batch.get(LABELS)
        if labels is None or self._output(model, batch).shape[-2:] == labels.shape[-2:]:
            return self
        task = copy.copy(self)
        task.prefers_model_loss = True
        return task

    def scored(self, predictions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """At the size of the labels."""
        size = batch[LABELS].shape[-2:]
        if predictions.ndim == 4 and predictions.shape[2:] != size:
            predictions = functional.interpolate(predictions, size, mode="bilinear")
        return super().scored(predictions, batch)

    def metrics(self) -> dict[str, Metric]:
        by_pixel = super().metrics()
        del by_pixel["f1"]
        return {"miou": MeanIoU(), **by_pixel}


def _binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    known = labels != IGNORED
    targets = labels[known].float()
    return functional.binary_cross_entropy_with_logits(logits[known], targets, reduction="none")


def _is_right_side(logits: Tensor, labels: Tensor) -> Tensor:
    return ((logits > 0) == (labels > 0.5))[labels != IGNORED]


class BinaryClassification(LogitsTask):
    """A yes or no for each output: several labels a sample, or a single one."""

    name = "binary"
    label_kind = "numbers"

    def loss(self) -> Loss:
        return self._loss_of("binary")

    def output_terms(self, pair: OutputPair) -> list[OutputTerm]:
        """Each output is a choice of its own, so none competes with another in a softmax."""
        if pair.same_classes and pair.width > 1 and pair.kinds != {"values"}:
            pair = replace(pair, kinds=frozenset({"sigmoid"}))
        return super().output_terms(pair)

    def metrics(self) -> dict[str, Metric]:
        return {
            "accuracy": Mean(_is_right_side),
            "loss": Mean(_binary_cross_entropy, higher_is_better=False),
        }

    def scored(self, predictions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Without rows that have no label. A row that lacks only some keeps -100 for those."""
        logits, labels = super().scored(predictions, batch)
        is_labelled = (labels != IGNORED).any(1)
        return logits[is_labelled], labels[is_labelled]

    def as_probabilities(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return predictions.sigmoid(), torch.where(targets == IGNORED, IGNORED, targets > 0.5)

    def agreement_metrics(self) -> dict[str, Metric]:
        return {"agreement": Mean(lambda student, teacher: (student > 0) == (teacher > 0))}
