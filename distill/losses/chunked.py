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
from distill.graph import Head, Logits, apply_row_steps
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
    """What a teacher's logits are read from: their head, unless they are computed already."""
    return teacher.head if isinstance(teacher, Logits) else teacher


def _raw(source: Head | Tensor, rows: Tensor) -> Tensor:
    """Some rows of the logits, before any op that follows the head."""
    if isinstance(source, Tensor):
        return source.detach().flatten(0, -2)[rows]
    bias = None if source.bias is None else source.bias.detach().to(source.dtype)
    return torch.nn.functional.linear(
        source.hidden.detach()[rows].to(source.dtype), source.cast, bias
    )


class _ChunkedPass:
    """One pass over the rows of a head, for all the losses on its logits."""

    def __init__(self, losses: Sequence[ChunkedLoss]) -> None:
        self._losses, self.head = losses, losses[0].student.head
        self._rows = torch.stack([loss.keep for loss in losses]).any(0).nonzero().squeeze(1)
        self._teachers = {id(x): x for loss in losses if (x := _source(loss.teacher)) is not None}
        self.measured: list[Any] = [0] * len(losses)

    def _sums(
        self, ours: Tensor, theirs: dict[int, Tensor], rows: Tensor, measures: bool
    ) -> Tensor:
        sums = []
        for index, loss in enumerate(self._losses):
            logits = apply_row_steps(ours, loss.student.steps)
            other = theirs.get(id(_source(loss.teacher)))
            if other is not None and isinstance(loss.teacher, Logits):
                other = apply_row_steps(other, loss.teacher.steps)
            sums.append(loss.summed(logits, other, rows))
            if measures and loss.measure is not None:
                (gradient,) = torch.autograd.grad(sums[-1], logits, retain_graph=True)
                self.measured[index] += loss.measure(gradient, logits.detach())
        return torch.stack(sums)

    def run(self, factors: Tensor | None, needed: Sequence[bool], measures: bool = False) -> Any:
        """Each loss's sum; and, given `factors`, the gradients of hidden, weight and bias."""
        head, classes = self.head, len(self.head.weight)
        wide = torch.promote_types(head.dtype, torch.float32)
        inputs = head.hidden, head.weight, head.bias
        gradients: list[Any] = [
            torch.zeros_like(tensor, dtype=wide)
            if factors is not None and wanted and tensor is not None
            else None
            for tensor, wanted in zip(inputs, needed, strict=True)
        ]
        sums = head.hidden.new_zeros(len(self._losses), dtype=wide)
        count = max(_PRODUCT.get(head.weight.device.type, _PRODUCT["cuda"]) // classes, 1)
        piece = max(_CACHED // classes, 1) if head.weight.is_cpu else count
        for rows in self._rows.tensor_split(max(-(-len(self._rows) // count), 1)):
            with full_precision(head.weight):
                ours = _raw(head, rows)
                theirs = {key: _raw(source, rows) for key, source in self._teachers.items()}
                for start in range(0, len(rows), piece):
                    span = slice(start, start + piece)
                    with torch.set_grad_enabled(factors is not None or measures):
                        part = ours[span].detach().requires_grad_()
                        others = {key: x[span] for key, x in theirs.items()}
                        part_sums = self._sums(part, others, rows[span], measures)
                    sums += part_sums.detach()
                    if factors is not None:  # the logits' memory now holds their gradient
                        ours[span] = torch.autograd.grad(part_sums, part, factors.to(part_sums))[0]
                self._add_gradients(gradients, ours, rows)
            del ours, theirs
        return sums, gradients

    def differentiable(self, upstream: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of hidden, weight and bias, with a graph of their own."""
        head, rows = self.head, self._rows
        with full_precision(head.weight):
            theirs = {key: _raw(source, rows) for key, source in self._teachers.items()}
            sums = self._sums(head.whole()[rows], theirs, rows, measures=False)
        inputs: Any = head.hidden, head.weight, head.bias
        wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(sums, wanted, upstream.to(sums), create_graph=True))
        return [next(gradients) if is_needed else None for is_needed in needed]

    def check_unobserved(self) -> None:
        """Raise if a hook waits for the gradient of the logits, which never exists."""
        if any(loss.student.has_gradient_hook for loss in self._losses):
            raise Unsupported(
                "The logits were computed with their losses, in chunks, so no gradient passes "
                "through `result.output`. To see it, merge with optimize=False."
            )

    def _add_gradients(self, gradients: list[Any], slopes: Tensor, rows: Tensor) -> None:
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
    """Factors scaled to at most 1, so that half precision holds their gradients; and the scale."""
    largest = factors.abs().max()
    return factors / torch.where(largest > 0, largest, 1), largest


class _ChunkedSums(torch.autograd.Function):
    """The sums of a pass, as a function of the head's hidden states, weight and bias."""

    @staticmethod
    def forward(
        ctx: Any, chunks: _ChunkedPass, factors: Tensor | None, measures: bool, *inputs: Any
    ) -> Any:
        ctx.chunks, ctx.factors = chunks, None if factors is None else _unit(factors)[0]
        ctx.save_for_backward(*inputs)
        sums, ctx.gradients = chunks.run(ctx.factors, ctx.needs_input_grad[3:], measures)
        return sums

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        ctx.chunks.check_unobserved()
        if torch.is_grad_enabled():
            return None, None, None, *ctx.chunks.differentiable(upstream, ctx.needs_input_grad[3:])
        inputs, (factors, scale) = ctx.saved_tensors, _unit(upstream)
        expected, gradients = ctx.factors, ctx.gradients
        ctx.factors = ctx.gradients = None
        slack = 8 * torch.finfo(factors.dtype).eps
        if expected is None or not torch.allclose(factors, expected.to(factors), slack, 0):
            del gradients
            gradients = ctx.chunks.run(factors, ctx.needs_input_grad[3:])[1]
        pairs = zip(gradients, inputs, strict=True)
        return None, None, None, *(x if x is None else x.mul_(scale).to(y.dtype) for x, y in pairs)


def compute_in_chunks(losses: Sequence[ChunkedLoss]) -> list[tuple[Tensor, Any]]:
    """Each loss's sum and measure. All the losses have the same student's head."""
    chunks, head = _ChunkedPass(losses), losses[0].student.head
    trains = torch.is_grad_enabled() and losses[0].student.requires_grad
    measures = trains and any(loss.measure is not None for loss in losses)
    factors = None
    if trains and not measures:  # a measure changes its loss's factor
        wide = torch.promote_types(head.dtype, torch.float32)
        factors = torch.stack([head.hidden.new_zeros((), dtype=wide) + x.factor for x in losses])
    sums = _ChunkedSums.apply(chunks, factors, measures, head.hidden, head.weight, head.bias)
    return list(zip(sums.unbind(), chunks.measured, strict=True))
