"""Each loss that is computed together with its head, as a job on rows of logits."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distill.errors import DistillError
from distill.graph import Logits, OwnLoss
from distill.losses import CrossEntropy, ModelLoss, Tally, Task, chunked, masks
from distill.merged.terms.links import Link


class FusionCandidate(NamedTuple):
    link: Link
    target: Any
    mask: Any
    # What its mean will be multiplied by.
    factor: float | Tensor
    measure: Callable[[Tensor, Tensor], Tensor] | None


def _on_classes(logits: Logits, loss: CrossEntropy, target: Tensor, keep: Any) -> tuple[Any, ...]:
    wanted = loss.by_position(target, keep).flatten()
    alone = CrossEntropy(loss.label_smoothing, loss.ignore_index, -1)
    return (
        logits,
        None,
        wanted != loss.ignore_index,
        lambda x, _, rows: alone.tally(x, wanted[rows]).sum,
    )


def _work(request: FusionCandidate, variables: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """The first fields of its job. None leaves it to the usual way, which names any mistake."""
    link, target, mask, *_ = request
    loss, ours = link.loss, variables[link.ends.student[0]]
    if isinstance(loss, ModelLoss):
        own = loss.own_number(ours) if request.measure is None else None
        if not (isinstance(own, OwnLoss) and own.is_pending and own.logits.is_pending):
            return None
        return _on_classes(
            own.logits, CrossEntropy(own.label_smoothing, own.ignore_index), own.target, None
        )
    if not (isinstance(ours, Logits) and ours.is_pending and link.takes_rows):
        return None
    keep = None if mask is None else masks.per_position(mask, ours, ours.ndim - 1).squeeze(-1)
    if not link.ends.teacher:
        if (
            not isinstance(target, Tensor)
            or target.is_floating_point()
            or target.shape != ours.shape[:-1]
        ):
            return None
        loss = loss.chosen(ours, target, None, ours.ndim - 1) if isinstance(loss, Task) else loss
        fits = isinstance(loss, CrossEntropy) and (not loss.shift or ours.ndim == 3)
        return _on_classes(ours, loss, target, keep) if fits else None  # type: ignore[arg-type]
    theirs, classes = variables[link.ends.teacher[0]], link.classes
    if isinstance(theirs, Logits) and not theirs.is_pending:  # it may have been changed since
        theirs = theirs.computed()
    if (
        not isinstance(theirs, Tensor)
        or theirs.shape[:-1] != ours.shape[:-1]
        or isinstance(loss, CrossEntropy | Task)
    ):
        return None
    if classes is None and theirs.shape != ours.shape:
        return None
    counted = (
        ours.head.hidden.new_ones(len(ours.head.hidden), dtype=torch.bool)
        if keep is None
        else keep.flatten()
    )

    def summed(x: Tensor, y: Tensor, rows: Tensor) -> Tensor:
        # Another job may need rows that do not count here. Masking them all would take a pass.
        own = None if keep is None or (x.is_cpu and counted[rows].all()) else counted[rows]
        return loss.tally(x[:, :classes], y[:, :classes], own, axis=1).sum  # type: ignore[attr-defined,no-any-return]

    return ours, theirs, counted, summed


def fuse(
    requests: Sequence[FusionCandidate], variables: Mapping[str, Any]
) -> dict[Link, tuple[Tally, Any]]:
    """The tally and the measure of each link that can be computed with its head."""
    by_head: dict[Any, list[tuple[FusionCandidate, chunked.ChunkedLoss, Tensor]]] = defaultdict(
        list
    )
    for request in requests:
        try:
            work = _work(request, variables)
        except DistillError:
            continue
        if work is not None:
            size = work[2].sum()
            job = chunked.ChunkedLoss(
                *work, request.factor / size.clamp(min=1).double(), request.measure
            )  # type: ignore[call-arg]
            by_head[job.student.head].append((request, job, size))
    return {
        request.link: (Tally(total, size), measured)
        for own in by_head.values()
        for (request, _, size), (total, measured) in zip(
            own, chunked.fused([x[1] for x in own]), strict=True
        )
    }
