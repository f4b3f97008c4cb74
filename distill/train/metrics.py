"""Scores on held-out data, as sums that add up over batches and ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.batch import IGNORED, LABELS, Batch, main_output
from distill.errors import DataError, InputError
from distill.losses import Task

# Takes a model's output and the batch; gives a value for each sample, or their mean.
Metric = Callable[[Any, Batch], Any]
Scores = dict[str, float]
# In the order in which one of them is a run's main score.
MAIN = ("perplexity", "miou", "accuracy", "mse", "agreement", "teacher_mse")
LOWER_IS_BETTER = frozenset({"loss", "mse", "mae", "perplexity", "teacher_mse"})


def main_score(scores: Mapping[str, float]) -> str | None:
    return next((name for name in MAIN if name in scores), next(iter(scores), None))


class Tallies:
    """Stays on the device until `result`."""

    def __init__(self, task: str, own: Mapping[str, Metric]) -> None:
        self._task, self._own = Task(task), own
        # Name -> [sum, count]; and for each class, [right, guessed, true].
        self.means: dict[str, Tensor] = {}
        self.classes: Tensor | None = None
        self.dense = False

    def _add(self, name: str, values: Tensor, keep: Tensor | None = None) -> None:
        keep = torch.ones_like(values, dtype=torch.bool) if keep is None else keep.expand_as(values)
        wide = torch.float32 if values.device.type == "mps" else torch.float64
        pair = torch.stack([torch.where(keep, values, 0).sum(dtype=wide), keep.sum(dtype=wide)])
        self.means[name] = self.means[name] + pair if name in self.means else pair

    def _classes(self, logits: Tensor, labels: Tensor, counts: bool) -> None:
        """`logits` has its classes last."""
        labels = labels.argmax(-1) if labels.shape == logits.shape else labels.long()
        if self._task.kind == "language_model":
            logits, labels = logits[:, :-1], labels[:, 1:]
        width, keep = logits.shape[-1], (labels != IGNORED) & counts
        labels, guesses = labels * keep, logits.argmax(-1)
        if labels.numel() and not 0 <= int(labels.min()) <= int(labels.max()) < width:
            odd = int(labels.max() if labels.max() >= width else labels.min())
            raise DataError(f"The data has the label {odd}, but the model has {width} classes.")
        losses = functional.cross_entropy(
            logits.reshape(-1, width), labels.flatten(), reduction="none"
        )
        self._add("accuracy", guesses == labels, keep)
        self._add("loss", losses.view_as(labels), keep)
        if self._task.kind != "language_model":
            rows = (labels[keep & (guesses == labels)], guesses[keep], labels[keep])
            table = torch.stack([row.bincount(minlength=width) for row in rows])
            self.classes = table if self.classes is None else self.classes + table
            self.dense = labels.ndim > 2

    def _values(self, output: Tensor, labels: Tensor, keep: Tensor) -> None:
        labels = labels.reshape(output.shape).to(output.dtype)
        if self._task.kind == "binary":
            self._add("accuracy", (output > 0) == (labels > 0.5), keep)
            self._add(
                "loss",
                functional.binary_cross_entropy_with_logits(output, labels, reduction="none"),
                keep,
            )
        else:
            self._add("mse", (output - labels).square(), keep)
            self._add("mae", (output - labels).abs(), keep)

    def update(self, output: Any, teachers: Any, batch: Batch, counts: bool) -> None:
        """`counts` is False for a batch that a rank only ran to keep step with the others."""
        ours, labels = main_output(output).float(), batch.get(LABELS)
        ours = ours.unsqueeze(1) if ours.ndim == 1 else ours
        axis = 1 if ours.ndim > 3 else -1
        keep = ours.new_full((), counts, dtype=torch.bool)
        mask = batch.get("attention_mask", batch.get("mask"))
        if ours.ndim == 3 and isinstance(mask, Tensor) and mask.shape == ours.shape[:2]:
            keep = keep & mask.bool().unsqueeze(2)
        if isinstance(labels, Tensor):
            self._task.settle(ours, labels, None, axis)
            if self._task.kind in ("classes", "language_model"):
                soft = labels.shape == ours.shape
                self._classes(
                    ours.movedim(axis, -1), labels.movedim(axis, -1) if soft else labels, counts
                )
            else:
                self._values(ours, labels, keep)
        if teachers is not None:
            self._agreement(ours, main_output(teachers).float(), axis, keep)
        for name, metric in self._own.items():
            value = torch.as_tensor(metric(output, batch), device=ours.device)
            if value.ndim and len(value) != len(ours):
                raise InputError(
                    f"The metric '{name}' must give one value a sample, or their mean."
                )
            self._add(name, value.expand(len(ours), *value.shape[1:]), keep.new_full((), counts))

    def _agreement(self, ours: Tensor, theirs: Tensor, axis: int, keep: Tensor) -> None:
        theirs = theirs.unsqueeze(1) if theirs.ndim == 1 else theirs
        kind = self._task.kind
        if kind == "language_model":
            width = min(ours.shape[-1], theirs.shape[-1])
            ours, theirs = ours[..., :width], theirs[..., :width]
        if ours.shape != theirs.shape:
            return
        if kind == "binary":
            self._add("agreement", (ours > 0) == (theirs > 0), keep)
        elif kind == "regression" or ours.shape[axis] == 1:
            self._add("teacher_mse", (ours - theirs).square(), keep)
        else:
            self._add("agreement", ours.argmax(axis, True) == theirs.argmax(axis, True), keep)

    def plain(self) -> tuple[dict[str, list[float]], list[list[int]] | None]:
        """What one rank sends to the others."""
        table = None if self.classes is None else self.classes.tolist()
        return {name: pair.tolist() for name, pair in self.means.items()}, table

    def result(self, ranks: Sequence[Any]) -> Scores:
        totals = {
            name: [sum(means[name][i] for means, _ in ranks) for i in (0, 1)] for name in self.means
        }
        scores = {name: total / count for name, (total, count) in totals.items() if count}
        if self._task.kind == "language_model" and "loss" in scores:
            scores["perplexity"] = math.exp(min(scores["loss"], 700))
        if self.classes is not None and "accuracy" in scores:
            right, guessed, true = torch.tensor([table for _, table in ranks]).sum(0).double()
            each = right / (guessed + true - right) if self.dense else 2 * right / (guessed + true)
            scores["miou" if self.dense else "f1"] = float(each.nanmean())
        return scores

    def chance(self, ranks: Sequence[Any]) -> float | None:
        """The accuracy of always guessing the commonest class."""
        if self.classes is None:
            return None
        true = torch.tensor([table[2] for _, table in ranks]).sum(0)
        return float(true.max() / true.sum())
