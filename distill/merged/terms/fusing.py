"""Choose the losses that are computed together with their heads, a few rows of logits at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distill.errors import DistillError
from distill.graph import Head, Logits
from distill.losses import CrossEntropy, Tally, masks
from distill.losses.base import CrossEntropyInputs
from distill.losses.chunked import ChunkedLoss, compute_in_chunks
from distill.merged.terms.links import Link

# The tally of each link that was computed with its head, and what its `measure` added up to.
Fused = Mapping[Link, tuple[Tally, Any]]


class FusionCandidate(NamedTuple):
    """A link that may be computed with its head, and what it gets on this call."""

    link: Link
    target: Any
    mask: Any
    # What its mean will be multiplied by.
    factor: float | Tensor
    measure: Callable[[Tensor, Tensor], Tensor] | None


def _against_labels(inputs: CrossEntropyInputs | None) -> ChunkedLoss | None:
    if inputs is None or not isinstance(inputs.logits, Logits):
        return None
    labels = inputs.labels.flatten()
    loss = CrossEntropy(inputs.label_smoothing, inputs.ignore_index, axis=-1)

    def summed(logits: Tensor, _: None, rows: Tensor) -> Tensor:
        return loss.tally(logits, labels[rows]).sum

    return ChunkedLoss(inputs.logits, None, labels != inputs.ignore_index, summed)


def _against_teacher(
    link: Link, student: Logits, teacher: object, keep: Tensor | None
) -> ChunkedLoss | None:
    if isinstance(teacher, Logits) and not teacher.is_pending:  # it may have been changed since
        teacher = teacher.materialize()
    if not isinstance(teacher, Tensor) or teacher.shape[:-1] != student.shape[:-1]:
        return None
    loss, classes, hidden = link.declared, link.classes, student.head.hidden
    if classes is None and teacher.shape != student.shape:
        return None
    counted = hidden.new_ones(len(hidden), dtype=torch.bool) if keep is None else keep.flatten()

    def summed(ours: Tensor, theirs: Tensor, rows: Tensor) -> Tensor:
        # Another loss may need rows that do not count here. Masking them all would take a pass.
        mask = None if keep is None or (ours.is_cpu and counted[rows].all()) else counted[rows]
        return loss.tally(ours[:, :classes], theirs[:, :classes], mask, axis=1).sum

    return ChunkedLoss(student, teacher, counted, summed)


def _chunked(candidate: FusionCandidate, variables: Mapping[str, Any]) -> ChunkedLoss | None:
    """Its loss as a function of rows. None leaves it to the usual way, which names any mistake."""
    link, target, mask, *_ = candidate
    loss, student = link.declared, variables[link.ends.student[0]]
    if loss.on_whole_output:
        if not loss.is_cross_entropy or candidate.measure is not None:
            return None
        return _against_labels(loss.as_cross_entropy(student, target, None))
    if not (isinstance(student, Logits) and student.is_pending and link.takes_rows):
        return None
    keep = None if mask is None else masks.per_position(mask, student, student.ndim - 1).squeeze(-1)
    if link.ends.teacher:
        return _against_teacher(link, student, variables[link.ends.teacher[0]], keep)
    are_indices = isinstance(target, Tensor) and not target.is_floating_point()
    if not are_indices or target.shape != student.shape[:-1]:
        return None
    return _against_labels(loss.as_cross_entropy(student, target, keep))


def fuse(candidates: Sequence[FusionCandidate], variables: Mapping[str, Any]) -> Fused:
    """Compute those of the candidates that can be computed with their heads."""
    by_head: dict[Head, list[tuple[Link, ChunkedLoss, Tensor]]] = defaultdict(list)
    for candidate in candidates:
        try:
            loss = _chunked(candidate, variables)
        except DistillError:
            continue
        if loss is not None:
            size = loss.keep.sum()
            factor = candidate.factor / size.clamp(min=1).double()
            loss = replace(loss, factor=factor, measure=candidate.measure)
            by_head[loss.student.head].append((candidate.link, loss, size))
    fused = {}
    for group in by_head.values():
        results = compute_in_chunks([loss for _, loss, _ in group])
        for (link, _, size), (total, measured) in zip(group, results, strict=True):
            fused[link] = Tally(total, size), measured
    return fused
