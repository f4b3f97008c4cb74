"""Each term's count from the batch alone. Accumulation needs them all before its first part.

Only the proportions between the parts of a step matter. Where they are not sure, the answer is
None, and the trainer runs the parts once more to count.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill.data.batches import Part
from distill.merged import Merged
from distill.merged.terms.term import Term


def stacked(counts: Sequence[Tensor | int], device: torch.device) -> Tensor:
    """The counts as one float tensor, without waiting for the device."""
    tensors = [
        count.to(device, torch.float32)
        if isinstance(count, Tensor)
        else torch.full((), float(count), device=device)
        for count in counts
    ]
    return torch.stack(tensors)


def fractions(counts: Tensor, totals: Tensor) -> Tensor:
    """Each count over its term's total; 0 where that is 0."""
    return counts / torch.where(totals > 0, totals, 1)


def _has_branches(merged: Merged) -> bool:
    return any(block.kind == "branch" for block in merged.blocks)


def planned(merged: Merged, term: Term, part: Part, padded: bool) -> Tensor | int | None:
    """A number in proportion to the term's count on a part. `padded` says that lengths vary."""
    link, batch = term.all_links()[0], part.batch
    ends, loss = link.ends, link.declared
    if loss.count_unit is None or any(name not in batch for name in ends.sources):
        return None
    mask: Tensor | None = ends.mask_from(batch.get(ends.mask or ""))
    if mask is not None and ends.by_sample is not None:
        mask = mask.reshape(len(mask), -1).any(1)
    if loss.count_unit == "labels":
        labels = batch.get(ends.target or "")
        if ends.teacher or (ends.target and not isinstance(labels, Tensor)):
            return None
        may_be_skipped = not ends.student[0].startswith("output") and _has_branches(merged)
        return None if may_be_skipped else loss.count_labels(labels, mask)
    if link.depends_on_batch or link.has_flat_rows:
        return None
    variable = merged.variables.get(ends.student[0])
    if variable is None or ends.target or _has_branches(merged):
        return None
    if mask is None:
        has_length = len(variable.shape) > 2 and (padded or "input_ids" in batch)
        return None if has_length else part.size
    if mask.ndim == 1 and len(variable.shape) < 3:
        return mask.count_nonzero()
    moves = any(getattr(adapter, "moves_positions", False) for adapter in link.adapters)
    by_token = "input_ids" in batch and len(variable.shape) == 3 and mask.ndim == 2
    if by_token and loss.count_unit == "positions" and not moves:
        return mask.count_nonzero()
    return None
