"""Losses on logits, computed with their heads a few rows at a time. The logits never exist whole.

The gradients are made in the same pass, for the factors that the losses are expected to get. If
the backward pass brings factors in another proportion, the pass is made again. A backward pass
that is itself to be differentiated computes the logits whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distill.errors import Unsupported
from distill.graph import Head, Logits, finished
from distill.losses.base import full_precision, widened

# Elements of logits in one matrix product. Fewer rows would make it wait for the weights.
_PRODUCT = {"cpu": 2**24, "cuda": 2**27}
# On a CPU, the losses then take as many at a time as its cache holds.
_CACHED = 2**18


@dataclass(frozen=True)
class ChunkedLoss:
    """One loss on one student's logits."""

    student: Logits
    # The teacher's logits, if it has a teacher.
    teacher: Tensor | None
    # Of each row: whether it counts.
    keep: Tensor
    # The sum of the loss on some rows, from both sides' logits there and the rows' numbers.
    summed: Callable[[Tensor, Any, Tensor], Tensor]
    # What its sum is expected to be multiplied by.
    factor: float | Tensor = 1.0
    # Takes the sum's gradient and the logits. What it gives is added up over all the rows.
    measure: Callable[[Tensor, Tensor], Tensor] | None = None


def _source(teacher: Tensor | None) -> Any:
    return teacher.head if isinstance(teacher, Logits) else teacher


def _raw(source: Head | Tensor, rows: Tensor) -> Tensor:
    if isinstance(source, Tensor):
        return source.detach().flatten(0, -2)[rows]
    bias = None if source.bias is None else source.bias.detach().to(source.dtype)
    return torch.nn.functional.linear(
        source.hidden.detach()[rows].to(source.dtype), source.cast, bias
    )


class _ChunkedPass:
    def __init__(self, jobs: Sequence[ChunkedLoss]) -> None:
        self._jobs, self.head = jobs, jobs[0].student.head
        self._rows = torch.stack([job.keep for job in jobs]).any(0).nonzero().squeeze(1)
        self._teachers = {id(x): x for job in jobs if (x := _source(job.teacher)) is not None}
        self.measured: list[Any] = [0] * len(jobs)

    def _sums(
        self, ours: Tensor, theirs: dict[int, Tensor], rows: Tensor, measures: bool
    ) -> Tensor:
        sums = []
        for index, job in enumerate(self._jobs):
            logits, other = finished(ours, job.student.steps), theirs.get(id(_source(job.teacher)))
            if other is not None and isinstance(job.teacher, Logits):
                other = finished(other, job.teacher.steps)
            sums.append(job.summed(logits, other, rows))
            if measures and job.measure is not None:
                (gradient,) = torch.autograd.grad(sums[-1], logits, retain_graph=True)
                self.measured[index] += job.measure(gradient, logits.detach())
        return torch.stack(sums)

    def run(self, factors: Tensor | None, needed: Sequence[bool], measures: bool = False) -> Any:
        """Each job's sum; and, given `factors`, the gradients of hidden, weight and bias."""
        head, classes = self.head, len(self.head.weight)
        wide = torch.promote_types(head.dtype, torch.float32)
        given = head.hidden, head.weight, head.bias
        gradients: list[Any] = [
            torch.zeros_like(x, dtype=wide)
            if factors is not None and wanted and x is not None
            else None
            for x, wanted in zip(given, needed, strict=True)
        ]
        sums = head.hidden.new_zeros(len(self._jobs), dtype=wide)
        count = max(_PRODUCT.get(head.weight.device.type, _PRODUCT["cuda"]) // classes, 1)
        piece = max(_CACHED // classes, 1) if head.weight.is_cpu else count
        for rows in self._rows.tensor_split(max(-(-len(self._rows) // count), 1)):
            with full_precision(head.weight):
                ours = _raw(head, rows)
                theirs = {key: _raw(source, rows) for key, source in self._teachers.items()}
                for start in range(0, len(rows), piece):
                    own = slice(start, start + piece)
                    with torch.set_grad_enabled(factors is not None or measures):
                        part = ours[own].detach().requires_grad_()
                        others = {key: x[own] for key, x in theirs.items()}
                        found = self._sums(part, others, rows[own], measures)
                    sums += found.detach()
                    if factors is not None:  # the logits' memory now holds their gradient
                        ours[own] = torch.autograd.grad(found, part, factors.to(found))[0]
                self._add(gradients, ours, rows)
            del ours, theirs
        return sums, gradients

    def differentiable(self, upstream: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of hidden, weight and bias, with a graph of their own."""
        head, rows = self.head, self._rows
        with full_precision(head.weight):
            theirs = {key: _raw(source, rows) for key, source in self._teachers.items()}
            sums = self._sums(head.whole()[rows], theirs, rows, measures=False)
        given: Any = head.hidden, head.weight, head.bias
        wanted = [x for x, is_needed in zip(given, needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(sums, wanted, upstream.to(sums), create_graph=True))
        return [next(gradients) if is_needed else None for is_needed in needed]

    def check_unobserved(self) -> None:
        if any(job.student.has_gradient_hook for job in self._jobs):
            raise Unsupported(
                "The logits were computed with their losses, in chunks, so no gradient passes "
                "through `result.output`. To see it, merge with optimize=False."
            )

    def _add(self, gradients: list[Any], slopes: Tensor, rows: Tensor) -> None:
        head, (to_hidden, to_weight, to_bias) = self.head, gradients
        if to_hidden is not None:
            to_hidden[rows] = widened(slopes @ head.cast)
        if to_weight is not None:
            hidden = head.hidden.detach()[rows].to(head.dtype)
            if to_weight.dtype is head.dtype:
                to_weight.addmm_(slopes.T, hidden)
            else:
                to_weight += slopes.T @ hidden
        if to_bias is not None:
            to_bias += slopes.sum(0, dtype=to_bias.dtype)


def _unit(factors: Tensor) -> tuple[Tensor, Tensor]:
    """Factors of at most 1, whose gradients half precision can hold, and what they were over."""
    largest = factors.abs().max()
    return factors / torch.where(largest > 0, largest, 1), largest


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: _ChunkedPass, factors: Tensor | None, measures: bool, *given: Any
    ) -> Any:
        ctx.own, ctx.factors = own, None if factors is None else _unit(factors)[0]
        ctx.save_for_backward(*given)
        sums, ctx.gradients = own.run(ctx.factors, ctx.needs_input_grad[3:], measures)
        return sums

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        ctx.own.check_unobserved()
        if torch.is_grad_enabled():
            return None, None, None, *ctx.own.differentiable(upstream, ctx.needs_input_grad[3:])
        given, (factors, scale) = ctx.saved_tensors, _unit(upstream)
        expected, gradients = ctx.factors, ctx.gradients
        ctx.factors = ctx.gradients = None
        slack = 8 * torch.finfo(factors.dtype).eps
        if expected is None or not torch.allclose(factors, expected.to(factors), slack, 0):
            del gradients
            gradients = ctx.own.run(factors, ctx.needs_input_grad[3:])[1]
        pairs = zip(gradients, given, strict=True)
        return None, None, None, *(x if x is None else x.mul_(scale).to(y.dtype) for x, y in pairs)


def compute_in_chunks(jobs: Sequence[ChunkedLoss]) -> list[tuple[Tensor, Any]]:
    """Each job's sum and measure. All the jobs have the same student's head."""
    own, head = _ChunkedPass(jobs), jobs[0].student.head
    trains = torch.is_grad_enabled() and jobs[0].student.requires_grad
    measures = trains and any(job.measure is not None for job in jobs)
    factors = None
    if trains and not measures:  # a measure changes its job's factor
        wide = torch.promote_types(head.dtype, torch.float32)
        factors = torch.stack([head.hidden.new_zeros((), dtype=wide) + x.factor for x in jobs])
    sums = _Fused.apply(own, factors, measures, head.hidden, head.weight, head.bias)
    return list(zip(sums.unbind(), own.measured, strict=True))
