"""Park et al., "Relational Knowledge Distillation" (2019)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import InputError, Unsupported
from distill.losses.base import Tally
from distill.losses.relational import Relational, gram

# The angles take time with the cube of the batch.
MOST_SAMPLES = 8192
# How many triplets to hold at once: what fits a CPU's cache, or keeps a GPU busy.
_TRIPLETS_ON_CPU, _TRIPLETS_ELSEWHERE = 2**18, 2**24


def _distances(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances, and 1 / distance; both are 0 between samples that are the same."""
    products = gram(rows - rows.mean(0))
    lengths = products.diagonal()
    both = lengths + lengths.unsqueeze(1)
    squares = torch.add(both, products, alpha=-2)
    apart = squares > both * (8 * torch.finfo(rows.dtype).eps)
    return squares * apart, torch.where(apart, squares, 1).rsqrt() * apart


def _over_their_mean(squares: Tensor, inverses: Tensor) -> Tensor:
    distances = squares * inverses
    total = distances.sum()
    return distances * (inverses.count_nonzero() / (total + (total == 0)))


def _cosines(squares: Tensor, inverses: Tensor, apexes: slice) -> Tensor:
    """Twice the cosine at each apex i between j and k, by the law of cosines: `[i, j, k]`."""
    sides, scales = squares[apexes], inverses[apexes]
    doubled = (sides.unsqueeze(2) + sides.unsqueeze(1)).sub_(squares)
    return doubled.mul_(scales.unsqueeze(2)).mul_(scales.unsqueeze(1))


class _Angles(torch.autograd.Function):
    """The summed smooth L1 over all triplets, with its gradient made a few apexes at a time.

    Memory then grows with the square of the batch, and time does not grow with the width.
    """

    @staticmethod
    def forward(ctx: Any, squares: Tensor, inverses: Tensor, *teacher: Tensor) -> Tensor:
        count, wanted = len(squares), ctx.needs_input_grad[0]
        step = max(1, (_TRIPLETS_ON_CPU if squares.is_cpu else _TRIPLETS_ELSEWHERE) // count**2)
        total = squares.new_zeros(())
        by_squares, by_inverses = torch.zeros_like(squares), torch.zeros_like(squares)
        for apexes in (slice(start, start + step) for start in range(0, count, step)):
            ours = _cosines(squares, inverses, apexes)
            gaps = _cosines(teacher[0], teacher[1], apexes).sub_(ours).mul_(-0.5)
            slopes = gaps.clamp(-1, 1)
            total += gaps.sub_(slopes, alpha=0.5).mul_(slopes).sum()
            if wanted:
                scales = inverses[apexes]
                by_inverses[apexes] = ours.mul_(slopes).sum(2)
                slopes.mul_(scales.unsqueeze(2)).mul_(scales.unsqueeze(1))
                by_squares[apexes] += slopes.sum(2)
                by_squares.sub_(slopes.sum(0), alpha=0.5)
        ctx.save_for_backward(by_squares, by_inverses / (inverses + (inverses == 0)))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Unsupported("RKD's angles have no second derivative. Use RKD(angle=0) for one.")
        return *(saved * gradient for saved in ctx.saved_tensors), None, None


class RKD(Relational):
    """Smooth L1 on pairs' distances over their mean, and on the cosines of triplets' angles."""

    def __init__(self, distance: float = 25.0, angle: float = 50.0) -> None:
        super().__init__()
        self.distance, self.angle = self._within("distance", distance), self._within("angle", angle)

    def _related(self, student: Tensor, teacher: Tensor) -> Tally:
        count = len(student)
        if self.angle and count > MOST_SAMPLES:
            raise InputError(
                f"RKD's angles take at most {MOST_SAMPLES} samples, not {count}. Use RKD(angle=0)."
            )
        ours, theirs = _distances(student), _distances(teacher.detach())
        pair = _over_their_mean(*ours), _over_their_mean(*theirs)
        total = functional.smooth_l1_loss(*pair, reduction="sum") * (self.distance / count)
        if self.angle:
            total = total + _Angles.apply(*ours, *theirs) * (self.angle / count**2)
        return Tally(total, count)
