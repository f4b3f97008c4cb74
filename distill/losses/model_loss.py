"""The loss that a model computes itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distill.batch import IGNORED
from distill.errors import InputError
from distill.graph import DeferredCrossEntropy
from distill.losses.base import CrossEntropyInputs, Loss, Tally, widened


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()


def _loss_field(output: object) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def _loss_in(output: object) -> Tensor | None:
    if (field := _loss_field(output)) is not None:
        parts = [field]
    elif isinstance(output, Mapping):
        parts = list(output.values())
    else:
        parts = list(output[:1]) if isinstance(output, tuple | list) else [output]
    if not parts or not all(map(_is_number, parts)):
        return None
    return torch.stack([widened(part).reshape(()) for part in parts]).sum()


class ModelLoss(Loss):
    """The loss that the student computes itself.

    It takes one number; an output with a `loss`, or a tuple that starts with one (Hugging Face);
    or a dict of numbers, which it adds up (detectors). Its count is 1. Given the model's labels
    as its target, the count is those other than `ignore_index`, less the first `shift` of each
    sequence.
    """

    on_whole_output = forward_is_tally = ignores_masked = is_cross_entropy = True
    count_unit = "labels"

    def __init__(self, ignore_index: int = IGNORED, shift: int = 0) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.shift = int(self._within("shift", shift))

    def forward(self, student: Any, target: Any = None) -> Tensor:  # type: ignore[override]
        return self.tally(student, target).mean

    def count_labels(self, labels: Tensor | None, mask: Tensor | None) -> Tensor | int:
        if not isinstance(labels, Tensor):
            return 1
        if labels.is_floating_point():
            return len(labels)
        return (labels[..., self.shift :] != self.ignore_index).sum()

    def as_cross_entropy(
        self, student: Any, labels: Any, keep: Tensor | None
    ) -> CrossEntropyInputs | None:
        """The model's own cross-entropy, while neither that nor its logits are computed yet."""
        loss = _loss_field(student)
        if not (
            isinstance(loss, DeferredCrossEntropy) and loss.is_pending and loss.logits.is_pending
        ):
            return None
        return CrossEntropyInputs(loss.logits, loss.target, loss.ignore_index, loss.label_smoothing)

    def tally(self, student: Any, teacher: Any = None, mask: Any = None, **_: Any) -> Tally:
        value = _loss_in(student)
        if value is None and self.training:
            raise InputError(
                f"The student returned a {type(student).__name__} that holds no loss. Pass its "
                "labels in the call, and put it in train mode if it needs that."
            )
        if value is None:  # in eval mode, a detector returns boxes
            return Tally(torch.zeros(()), 0)
        size = self.count_labels(teacher, None)
        if isinstance(size, Tensor):  # a model gives NaN as the mean of no labels
            size = size.to(value.device)
            value = torch.where(size > 0, value, 0)
        return Tally(value * size, size)
