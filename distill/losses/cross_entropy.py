"""The task loss."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import InputError, ShapeMismatch
from distill.losses import masks
from distill.losses.base import Loss, class_axis, widened


class CrossEntropy(Loss):
    """Cross-entropy of logits against class indices, or probabilities of the logits' shape.

    The classes are on `axis`. By default that is the last; for maps with four or more axes,
    it is axis 1 if only that fits the indices.
    """

    def __init__(
        self, label_smoothing: float = 0.0, ignore_index: int = -100, axis: int | None = None
    ) -> None:
        super().__init__()
        if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing <= 1:
            raise InputError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}.")
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index
        self.axis = axis

    def _axis(self, logits: Tensor, target: Tensor) -> int:
        axes = [class_axis(self, logits, -1 if self.axis is None else self.axis)]
        if target.is_floating_point():
            fitting = axes if target.shape == logits.shape else []
        else:
            axes += [1] * (self.axis is None and logits.ndim >= 4)
            fitting = [a for a in axes if logits.shape[:a] + logits.shape[a + 1 :] == target.shape]
        if len(fitting) != 1:
            raise ShapeMismatch(
                f"CrossEntropy cannot pair logits {list(logits.shape)} with a {target.dtype} "
                f"target {list(target.shape)}. Give integer classes without the class axis, or "
                "probabilities of the logits' shape. CrossEntropy(axis=...) names that axis."
            )
        return fitting[0]

    def forward(self, student: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        axis = self._axis(student, target)
        keep = None if mask is None else masks.per_position(mask, student, axis)
        logits = widened(masks.zeroed(student, keep)).movedim(axis, -1)
        rows = logits.reshape(-1, student.shape[axis])
        entropy = partial(functional.cross_entropy, rows, label_smoothing=self.label_smoothing)
        if target.is_floating_point():
            target = widened(masks.zeroed(target, keep)).movedim(axis, -1).reshape(rows.shape)
            values = entropy(target, reduction="none").reshape(logits.shape[:-1]).unsqueeze(axis)
            return masks.mean_of_kept(masks.zeroed(values, keep), keep)
        target = target.long()
        if keep is not None:
            target = torch.where(keep.squeeze(axis), target, self.ignore_index)
        total = entropy(target.flatten(), reduction="sum", ignore_index=self.ignore_index)
        return total / (target != self.ignore_index).sum().clamp(min=1)

    def extra_repr(self) -> str:
        return f"label_smoothing={self.label_smoothing}" if self.label_smoothing else ""
