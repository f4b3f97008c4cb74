"""Give a loss that compares samples with each other the whole of a batch that is run in parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill import trees
from distill.adapters import Aligned
from distill.losses import Loss, Tally, masks


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """The parts as one batch, each padded with zeros to the longest on every other axis."""
    sizes = [max(axis) for axis in zip(*(part.shape[1:] for part in parts), strict=True)]
    padded = []
    for part in parts:
        missing = [size - have for size, have in zip(sizes, part.shape[1:], strict=True)]
        padded.append(functional.pad(part, [n for gap in reversed(missing) for n in (0, gap)]))
    return torch.cat(padded)


def _with_full_mask(loss: Loss, part: Aligned) -> Aligned:
    """The part with a mask entry for each position, so that `_joined`'s padding is masked."""
    if not loss.same_positions:
        return part
    student = part.student
    keep = student.new_ones(len(student), dtype=torch.bool) if part.keep is None else part.keep
    axis = loss.feature_axis(student, part.axis)
    return part._replace(keep=masks.per_position(keep, student, axis))


class BatchParts:
    """What each part of a batch gives one loss, kept from a rehearsal, without gradients."""

    def __init__(self) -> None:
        self._parts: dict[int, Aligned] = {}
        # The part that is running, and whether to keep what it gives.
        self.current = 0
        self.collects = False

    def tally(self, loss: Loss, part: Aligned, **keywords: Any) -> Tally:
        """The running part's share of the whole batch's sum, with all of its own gradient."""
        with torch.no_grad():
            alone = loss.tally(part.student, part.teacher, part.keep, axis=part.axis, **keywords)
        if self.collects:
            self._parts[self.current] = trees.map_tensors(Tensor.detach, part)
            return alone
        parts = [other for _, other in sorted((self._parts | {self.current: part}).items())]
        if len({other.student.shape[1:] for other in parts}) > 1 or part.keep is not None:
            parts = [_with_full_mask(loss, other) for other in parts]
        keeps = [other.keep for other in parts if other.keep is not None]
        whole = loss.tally(
            _joined([other.student for other in parts]),
            _joined([other.teacher for other in parts]),
            _joined(keeps) if keeps else None,
            axis=part.axis,
            **keywords,
        )
        total = whole.sum
        return Tally(total - total.detach() + whole.mean.detach() * alone.size, alone.size)
