"""Losses on how the samples of a batch relate to each other. The two sides may have any shapes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import ShapeMismatch
from distill.losses import masks
from distill.losses.base import Loss, Tally, cleaned, full_precision, unit

# Below this many multiplications, a backward in Python costs more than it saves.
_LARGE_PRODUCT = 2**22


def kept_samples(student: Tensor, teacher: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """Each side as one row a sample, zero under the mask, less the samples wholly under it."""
    if not student.ndim or student.shape[:1] != teacher.shape[:1]:
        raise ShapeMismatch(
            f"The student's {list(student.shape)} and the teacher's {list(teacher.shape)} need the "
            "same batch on axis 0."
        )
    sides = [student, teacher]
    if mask is not None:
        mask = masks.as_booleans(mask, student)
        counted = mask.flatten(1).any(1) if mask.ndim > 1 else mask
        # A vector sums up a whole sequence, so only the side that has positions is masked by them.
        keeps = [masks.spread(mask if x.ndim > 2 else counted, x) for x in sides]
        sides = [masks.zeroed(x, keep)[counted] for x, keep in zip(sides, keeps, strict=True)]
    ours, theirs = (x.flatten(1) if x.ndim > 1 else x.unsqueeze(1) for x in sides)
    return cleaned(ours, theirs, None)


class Relational(Loss):
    """A mean over pairs or triplets of samples. Its count is the number of samples."""

    same_width = same_positions = False
    depends_on_batch = ignores_masked = True

    def __init__(self) -> None:
        super().__init__()

    def tally(self, student: Tensor, teacher: Tensor, mask: Any = None, **_: Any) -> Tally:
        student, teacher = kept_samples(student, teacher, mask)
        if len(student) < 2:
            return Tally(student.sum() * 0, len(student))
        with full_precision(student):
            return self._related(student, teacher)

    def _related(self, student: Tensor, teacher: Tensor) -> Tally:
        """The loss on two or more rows a side."""
        raise NotImplementedError


class _Gram(torch.autograd.Function):
    """x xᵀ, whose backward needs one matrix product where autograd would make two."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor) -> Tensor:
        return rows @ rows.T

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        with full_precision(gradient):
            product: Tensor = (gradient + gradient.T) @ ctx.saved_tensors[0]
        return product


def gram(rows: Tensor) -> Tensor:
    """The products of all pairs of rows."""
    pays = rows.requires_grad and rows.is_cpu and rows.numel() * len(rows) > _LARGE_PRODUCT
    product: Tensor = _Gram.apply(rows) if pays else rows @ rows.T
    return product


class SP(Relational):
    """The mean squared difference of the batch's Gram matrices, with rows at unit length.

    Tung and Mori, "Similarity-Preserving Knowledge Distillation" (2019).
    """

    def _related(self, student: Tensor, teacher: Tensor) -> Tally:
        ours, theirs = unit(gram(student), 1), unit(gram(teacher), 1)
        return Tally(functional.mse_loss(ours, theirs), len(student), len(student))


class PKT(Relational):
    """The KL divergence between each sample's cosine affinities to the others, over B².

    Passalis and Tefas, "Learning Deep Representations with Probabilistic Knowledge Transfer"
    (2018).
    """

    @staticmethod
    def _affinities(rows: Tensor) -> Tensor:
        affinities = gram(unit(rows, 1)) + 1
        affinities.detach().clamp_(min=0)  # only rounding goes below
        return affinities / affinities.sum(1, keepdim=True)

    def _related(self, student: Tensor, teacher: Tensor) -> Tally:
        ours, theirs = self._affinities(student), self._affinities(teacher)
        logs = ((ours + 1e-7) / (theirs + 1e-7)).log()
        return Tally(torch.dot(theirs.flatten(), logs.flatten()), len(student), -1 / len(student))
