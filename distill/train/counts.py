"""Each term's count from the batch alone. Accumulation needs them all before its first part.

Only the proportions between the parts of a step matter. Where they are not sure, the answer is
None, and the trainer runs the parts once more to count.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distill import losses
from distill.data.batches import Part
from distill.losses.pointwise import Elementwise
from distill.merged import Merged
from distill.merged.terms.links import is_built_in
from distill.merged.terms.term import Term

_BY_POSITION = (losses.KD, losses.SoftLabel, losses.JSD, losses.Cosine, losses.VID, Elementwise)


def stacked(counts: Sequence[Tensor | int], device: torch.device) -> Tensor:
    own = (
        x.to(device, torch.float32)
        if isinstance(x, Tensor)
        else torch.full((), float(x), device=device)
        for x in counts
    )
    return torch.stack(list(own))


def fractions(counts: Tensor, totals: Tensor) -> Tensor:
    """Each count over its term's total; 0 where that is 0."""
    return counts / torch.where(totals > 0, totals, 1)


def of_labels(loss: Any, labels: Any, mask: Tensor | None) -> Tensor | int | None:
    """By running the loss itself, on stand-ins for the logits."""
    if not isinstance(labels, Tensor):
        return None
    if isinstance(loss, losses.ModelLoss):
        return loss.tally(labels.new_zeros((), dtype=torch.float32), labels).size
    if getattr(loss, "kind", None) == "auto":
        return None
    on_classes = isinstance(loss, losses.CrossEntropy) or loss.kind in ("classes", "language_model")
    if labels.is_floating_point() or not on_classes:
        return labels.numel() if mask is None else None
    ignored = getattr(loss, "ignore_index", -100)
    shift = getattr(loss, "shift", None) or int(getattr(loss, "kind", "") == "language_model")
    logits = labels.new_zeros((*labels.shape, 1), dtype=torch.float32)
    counter = losses.CrossEntropy(ignore_index=ignored, axis=-1, shift=shift)
    return counter.tally(logits, torch.where(labels == ignored, ignored, 0), mask).size


def planned(merged: Merged, term: Term, part: Part, padded: bool) -> Tensor | int | None:
    link, batch = term.all_links()[0], part.batch
    ends, loss = link.ends, link.loss
    if not is_built_in(loss) or any(name not in batch for name in ends.sources):
        return None
    mask: Tensor | None = ends.mask_from(batch.get(ends.mask or ""))
    if mask is not None and ends.by_sample is not None:
        mask = mask.reshape(len(mask), -1).any(1)
    if isinstance(loss, losses.CrossEntropy | losses.Task | losses.ModelLoss):
        return of_labels(loss, batch[ends.target], mask) if ends.target else 1
    if link.depends_on_batch or link.has_flat_rows:
        return None
    variable = merged.variables.get(ends.student[0])
    if variable is None or ends.target or any(x.kind == "branch" for x in merged.blocks):
        return None
    if mask is None:
        has_length = len(variable.shape) > 2 and (padded or "input_ids" in batch)
        return None if has_length else part.size
    if mask.ndim == 1 and len(variable.shape) < 3:
        return mask.count_nonzero()
    moves = any(getattr(adapter, "moves_positions", False) for adapter in link.adapters)
    by_token = "input_ids" in batch and len(variable.shape) == 3 and mask.ndim == 2
    return (
        mask.count_nonzero() if by_token and isinstance(loss, _BY_POSITION) and not moves else None
    )
