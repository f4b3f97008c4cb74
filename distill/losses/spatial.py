"""Losses on where in a map or a sequence each channel is active."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from distill.losses import masks
from distill.losses.base import Loss, Tally, by_channel, unit
from distill.losses.divergence import softened, summed_kl
from distill.schedules import Setting


class AT(Loss):
    """The mean squared difference of each side's energy over positions, at unit length.

    Zagoruyko and Komodakis, "Paying More Attention to Attention" (2017).
    """

    same_width, least_positions = False, 1
    count_unit = "positions"

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        # A sum over the channels serves for their mean, since the length is divided out.
        ours, theirs = (unit(x.square().sum(axis).flatten(1), 1) for x in (student, teacher))
        total = functional.mse_loss(ours, theirs, reduction="sum")
        return Tally(total, masks.positions(student, keep, axis))


class NST(Loss):
    """The squared MMD, with kernel (x·y)², between the two sets of unit-length channel maps.

    Huang and Wang, "Like What You Like: Knowledge Distill via Neuron Selectivity Transfer" (2017).
    """

    same_width, least_positions = False, 1
    count_unit = "samples"

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        ours, theirs = (unit(by_channel(side, axis), 2) for side in (student, teacher))
        # The same number from products over positions or over channels, whichever are smaller.
        if ours.shape[2] <= max(ours.shape[1], theirs.shape[1]):
            first, second = (side.mT @ side / side.shape[1] for side in (ours, theirs))
            total = functional.mse_loss(first, second, reduction="sum")
        else:
            pairs = (ours, ours), (theirs, theirs), (ours, theirs)
            first, second, across = ((a @ b.mT).square().mean((1, 2)) for a, b in pairs)
            total = (first + second - 2 * across).sum()
        return Tally(total, masks.samples(student, keep))


class CWD(Loss):
    """T² KL(teacher ‖ student) of each channel's softmax over positions, averaged over channels.

    Shu et al., "Channel-wise Knowledge Distillation for Dense Prediction" (2021).
    """

    least_positions = 1
    count_unit = "samples"

    def __init__(self, temperature: Setting = 1.0, axis: int | None = None) -> None:
        super().__init__(axis)
        self.temperature = self._positive("temperature", temperature)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        sides = [by_channel(side, axis) for side in (student, teacher)]
        if keep is not None:
            kept = by_channel(keep, axis)
            # A sample with nothing kept stays zero on both sides, and so adds nothing.
            padding = kept.any(2, keepdim=True) & ~kept
            sides = [torch.where(padding, -math.inf, side) for side in sides]
        ours, theirs = (softened(side, self.temperature, 2) for side in sides)
        scale = self.temperature**2 / student.shape[axis]
        return Tally(summed_kl(theirs, ours), masks.samples(student, keep), scale)
