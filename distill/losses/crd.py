"""Tian, Krishnan and Isola, "Contrastive Representation Distillation" (2020)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.errors import InputError, ShapeMismatch
from distill.losses import masks
from distill.losses.base import LazyLoss, Tally, by_channel, full_precision, through, unit, widened
from distill.schedules import Setting


class CRD(LazyLoss):
    """Tells each sample's entry in the other model's memory bank from random entries.

    The target is each sample's index in the data set, which has `samples` of them. Maps and
    sequences are averaged over their positions. A batch shares its `negatives`, which are drawn
    from all samples. The banks change only in train mode.
    """

    same_width = same_positions = False
    depends_on_batch = forward_is_tally = ignores_masked = True
    banks: Tensor
    # The log of each direction's partition function, which the first batch estimates.
    log_partitions: Tensor
    started: Tensor

    def __init__(
        self,
        samples: int,
        negatives: int = 16384,
        width: int = 128,
        temperature: Setting = 0.07,
        momentum: float = 0.5,
        axis: int | None = None,
    ) -> None:
        super().__init__(axis)
        if any(type(size) is not int or size < 1 for size in (samples, negatives, width)):
            raise InputError("CRD's samples, negatives and width are positive whole numbers.")
        self.samples, self.negatives, self.width = samples, negatives, width
        self.temperature = self._positive("temperature", temperature)
        self.momentum = self._within("momentum", momentum, 1)

    def _make_weights(self, student: Sequence[int], teacher: Sequence[int], positions: int) -> None:
        self.heads = nn.ModuleList(nn.Linear(side[0], self.width) for side in (student, teacher))
        bound = math.sqrt(3 / self.width)
        self.register_buffer(
            "banks", torch.empty(2, self.samples, self.width).uniform_(-bound, bound)
        )
        self.register_buffer("log_partitions", torch.zeros(2))
        self.register_buffer("started", torch.tensor(False))

    def forward(  # type: ignore[override]
        self, student: Tensor, teacher: Tensor, target: Any, mask: Any = None
    ) -> Tensor:
        return self.tally(student, teacher, mask, target=target).mean

    def _pooled(self, features: Tensor, mask: Tensor | None, axis: int | None) -> Tensor:
        axis = self.feature_axis(features, axis)
        if mask is None or features.ndim == 2:
            return by_channel(widened(features), axis).mean(2)
        keep = masks.per_position(mask, features, axis)
        kept = by_channel(widened(masks.zeroed(features, keep)), axis)
        return kept.sum(2) / by_channel(keep, axis).sum(2).clamp(min=1)

    def _indices(self, target: Any, student: Tensor, teacher: Tensor) -> Tensor:
        if not isinstance(target, Tensor) or target.is_floating_point():
            raise InputError("CRD needs each sample's index in the data set, as its target.")
        if not target.shape == student.shape[:1] == teacher.shape[:1]:
            raise ShapeMismatch(
                f"CRD needs one index a sample, not {list(target.shape)} for the student's "
                f"{list(student.shape)} and the teacher's {list(teacher.shape)}."
            )
        return target.to(student.device, torch.long)

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: int | None = None, **more: Any
    ) -> Tally:
        indices = self._indices(more.get("target"), student, teacher)
        sides = [self._pooled(side, mask, axis) for side in (student, teacher)]
        self.size_for([sides[0].shape[1]], [sides[1].shape[1]], 0, student)
        if mask is not None:
            counted = masks.as_booleans(mask, student).reshape(len(student), -1).any(1)
            sides, indices = [side[counted] for side in sides], indices[counted]
        if not len(indices):
            return Tally(sides[0].sum(), 0)
        if indices.is_cpu and not 0 <= int(indices.min()) <= int(indices.max()) < self.samples:
            raise InputError(f"CRD(samples={self.samples}) needs indices from 0 to below that.")
        with full_precision(student):
            pairs = zip(self.heads, sides, strict=True)
            sides = [through(head, side.to(sides[0])) for head, side in pairs]
            return Tally(self._contrast(unit(torch.stack(sides), 2), indices), len(indices))

    def _contrast(self, anchors: Tensor, indices: Tensor) -> Tensor:
        """`anchors` is `[2, batch, width]`: the student's, then the teacher's."""
        count = min(self.negatives, self.samples)
        drawn = torch.randint(self.samples, (count,), device=indices.device)
        entries, others = (self.banks[:, rows].to(anchors.dtype) for rows in (indices, drawn))
        scaled = anchors / self.temperature
        positive = torch.linalg.vecdot(scaled, entries.flip(0)).unsqueeze(2)
        negative = scaled @ others.flip(0).mT
        with torch.no_grad():
            log_partitions = self.log_partitions.to(anchors.dtype)
            # On a GPU, asking whether it has started would wait for the device at every step.
            if not (self.started.is_cpu and self.started):
                scores = torch.cat([positive, negative], 2).flatten(1)
                estimate = scores.logsumexp(1) + math.log(self.samples / scores.shape[1])
                log_partitions = torch.where(self.started, log_partitions, estimate)
            if self.training:
                self.log_partitions.copy_(log_partitions)
                self.started.fill_(True)
                moved = unit(torch.lerp(anchors, entries, self.momentum), 2)
                self.banks[:, indices] = moved.to(self.banks.dtype)
        offset = (log_partitions + math.log(count / self.samples)).view(2, 1, 1)
        total = functional.softplus(offset - positive).sum()
        return total + functional.softplus(negative - offset).sum()
