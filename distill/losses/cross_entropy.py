"""The task loss for classes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.batch import IGNORED
from distill.errors import InputError, ShapeMismatch
from distill.losses import masks
from distill.losses.base import CrossEntropyInputs, Loss, Tally, widened


class CrossEntropy(Loss):
    """Cross-entropy of logits against class indices, or probabilities of the logits' shape.

    The classes are on `axis`. Where neither it nor a merged program tells, that is the last; for
    maps with four or more axes, it is axis 1 if only that fits the indices. With `shift=1`, each
    position of `[batch, tokens, classes]` predicts the next one's target, as in a language model.
    """

    on_logits = forward_is_tally = ignores_masked = is_cross_entropy = True
    count_unit = "labels"

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORED,
        axis: int | None = None,
        shift: int = 0,
    ) -> None:
        super().__init__(axis)
        self.label_smoothing = self._within("label_smoothing", label_smoothing, 1)
        self.ignore_index = ignore_index
        self.shift = int(self._within("shift", shift))

    def forward(self, student: Tensor, target: Tensor, mask: Any = None) -> Tensor:  # type: ignore[override]
        return self.tally(student, target, mask).mean

    def _axis(self, logits: Tensor, target: Tensor, told: int | None) -> int:
        axes = [self.feature_axis(logits, told)]
        if target.is_floating_point():
            fitting = axes if target.shape == logits.shape else []
        else:
            if self.axis is None and told is None and logits.ndim >= 4:
                axes.append(1)
            fitting = [a for a in axes if logits.shape[:a] + logits.shape[a + 1 :] == target.shape]
        if len(fitting) != 1:
            raise ShapeMismatch(
                f"CrossEntropy cannot pair logits {list(logits.shape)} with a {target.dtype} "
                f"target {list(target.shape)}. Give integer classes without the class axis, or "
                "probabilities of the logits' shape. CrossEntropy(axis=...) names that axis."
            )
        return fitting[0]

    def _by_position(self, target: Tensor, keep: Tensor | None) -> Tensor:
        """The class that each position is to predict, or `ignore_index`."""
        wanted = target.long() if keep is None else target.long().where(keep, self.ignore_index)
        if self.shift:
            wanted = functional.pad(
                wanted[:, self.shift :], (0, self.shift), value=self.ignore_index
            )
        return wanted if keep is None else wanted.where(keep, self.ignore_index)

    def suits_labels(self, rows: Tensor) -> bool:
        if not rows.is_floating_point() or rows.shape[-1] == 1:
            return False
        return bool((rows >= 0).all() & ((rows.float().sum(-1) - 1).abs() < 0.01).all())

    def count_labels(self, labels: Tensor | None, mask: Tensor | None) -> Tensor | int | None:
        if labels is None or (self.shift and labels.ndim != 2):
            return None
        if labels.is_floating_point():
            return super().count_labels(labels, mask)
        keep = None if mask is None else masks.per_position(mask, labels[..., None], labels.ndim)
        wanted = self._by_position(labels, None if keep is None else keep.squeeze(-1))
        return (wanted != self.ignore_index).sum()

    def as_cross_entropy(
        self, student: Tensor, labels: Tensor, keep: Tensor | None
    ) -> CrossEntropyInputs | None:
        if self.shift and student.ndim != 3:
            return None
        wanted = self._by_position(labels, keep)
        return CrossEntropyInputs(student, wanted, self.ignore_index, self.label_smoothing)

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: int | None = None, **_: Any
    ) -> Tally:
        axis = self._axis(student, teacher, axis)
        keep = None if mask is None else masks.per_position(mask, student, axis).movedim(axis, -1)
        soft = teacher.is_floating_point()
        logits = student if axis == student.ndim - 1 else student.movedim(axis, -1)
        target = teacher.movedim(axis, -1) if soft else teacher
        if shift := self.shift:
            if logits.ndim != 3:
                raise InputError(f"shift needs [batch, tokens, classes], not {list(logits.shape)}.")
            logits, target = logits[:, :-shift], target[:, shift:]
            keep = None if keep is None else keep[:, :-shift] & keep[:, shift:]
        rows = widened(masks.zeroed(logits, keep)).reshape(-1, logits.shape[-1])
        entropy = partial(functional.cross_entropy, rows, label_smoothing=self.label_smoothing)
        if soft:
            target = masks.zeroed(target, keep).reshape(rows.shape).to(rows.dtype)
            values = entropy(target, reduction="none").reshape(*logits.shape[:-1], 1)
            return Tally(masks.zeroed(values, keep).sum(), masks.positions(logits, keep, -1))
        target = target.long()
        if keep is not None:
            target = torch.where(keep.squeeze(-1), target, self.ignore_index)
        try:
            total = entropy(target.flatten(), reduction="sum", ignore_index=self.ignore_index)
        except IndexError as error:
            raise InputError(
                f"{error} There are {rows.shape[1]} classes, from 0. If that label marks what has "
                f"none, make it {self.ignore_index}: Splits(void=...), or +data.void=N."
            ) from None
        return Tally(total, (target != self.ignore_index).sum())
