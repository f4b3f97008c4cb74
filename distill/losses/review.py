"""Chen et al., "Distilling Knowledge via Knowledge Review" (2021)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.errors import ShapeMismatch
from distill.losses.base import LazyLoss, Tally, full_precision, through
from distill.losses.convolutions import convolution
from distill.losses.several import FeaturePair, feature_pairs

_POOLED_SIZES = (4, 2, 1)
_WIDEST = 512
_POOLS = {
    3: functional.adaptive_avg_pool1d,
    4: functional.adaptive_avg_pool2d,
    5: functional.adaptive_avg_pool3d,
}


def pyramid_error(student: Tensor, teacher: Tensor) -> Tensor:
    """MSE at full size, and pooled to each smaller size of 4, 2 and 1 at half the last weight."""
    pooled = gaps = student - teacher
    sizes = [size for size in _POOLED_SIZES if size < student.shape[2]]
    weights = [0.5**level for level in range(len(sizes) + 1)]
    pyramid = [gaps]
    for size in sizes:
        # Where its windows divide evenly, the last level is cheaper to pool than the whole map.
        even = all(
            n % m == 0 and m % size == 0
            for n, m in zip(gaps.shape[2:], pooled.shape[2:], strict=True)
        )
        pooled = _POOLS[gaps.ndim](pooled if even else gaps, size)
        pyramid.append(pooled)
    total = gaps.new_zeros(())
    for level, weight in zip(pyramid, weights, strict=True):
        flat = level.flatten()
        total = total.add(torch.dot(flat, flat), alpha=weight / sum(weights) / len(flat))
    return total


class _Normed(nn.Module):
    """A convolution and a BatchNorm."""

    def __init__(self, positions: int, width_in: int, width: int, kernel: int) -> None:
        super().__init__()
        self.convolution = convolution(positions, width_in, width, kernel, bias=False)
        nn.init.kaiming_uniform_(self.convolution.get_parameter("weight"), a=1)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """The maps may differ in size, and are normalised together."""
        convolved = [through(self.convolution, batch) for batch in maps]
        if len(convolved) == 1:
            rows = [convolved[0].flatten(2)]
        else:
            rows = [batch.transpose(0, 1).flatten(1)[None] for batch in convolved]
        joined, norm = torch.cat(rows, 2) if len(rows) > 1 else rows[0], self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        statistics = [x.to(joined.dtype) for x in (norm.running_mean, norm.running_var)]
        scale, shift = (x.to(joined.dtype) for x in (norm.weight, norm.bias))
        training = self.training and joined.numel() > joined.shape[1]
        normed = functional.batch_norm(joined, statistics[0], statistics[1], scale, shift, training)
        if norm.running_mean.dtype is not joined.dtype:
            norm.running_mean.copy_(statistics[0])
            norm.running_var.copy_(statistics[1])
        if len(convolved) == 1:
            return [normed.view_as(convolved[0])]
        parts = normed[0].split([row.shape[2] for row in rows], 1)
        pairs = zip(parts, convolved, strict=True)
        return [part.unflatten(1, x[:, 0].shape).transpose(0, 1) for part, x in pairs]


class _Fusion(nn.Module):
    """Mixes a stage with what the deeper stages hand down, by a learned gate at each position."""

    def __init__(
        self, positions: int, width_in: int, middle: int, width: int, deepest: bool
    ) -> None:
        super().__init__()
        self.entry = _Normed(positions, width_in, middle, 1)
        self.gate = None if deepest else convolution(positions, 2 * middle, 2, 1)
        self.exit = _Normed(positions, middle, width, 3)

    def _mixed(self, stage: Tensor, deeper: Tensor) -> Tensor:
        assert self.gate is not None
        weight, bias = (
            self.gate.get_parameter(name).to(stage.dtype) for name in ("weight", "bias")
        )
        # The gate is a 1x1 convolution of both, so the deeper half needs no upsampling first.
        halves = zip(weight.flatten(1).chunk(2, 1), (stage, deeper), strict=True)
        ours, theirs = (
            torch.bmm(half.expand(len(maps), -1, -1), maps.flatten(2)).unflatten(2, maps.shape[2:])
            for half, maps in halves
        )
        size = stage.shape[2:]
        gates = (
            ours + functional.interpolate(theirs, size) + bias.view(2, *[1] * len(size))
        ).sigmoid()
        first, second = gates.chunk(2, 1)
        return torch.addcmul(stage * first, functional.interpolate(deeper, size), second)

    def forward(
        self, maps: list[Tensor], deeper: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        fused = self.entry(maps)
        if self.gate is not None:
            fused = list(map(self._mixed, fused, deeper))
        return self.exit(fused), fused


def _unpadded(stages: Sequence[FeaturePair]) -> list[list[FeaturePair]]:
    """Each stage as a list of batches that hold no padding. Samples of one extent share a batch."""
    if all(stage.keep is None for stage in stages):
        return [[stage] for stage in stages]
    keeps = [
        torch.ones_like(student[:, :1], dtype=torch.bool) if keep is None else keep
        for student, _, keep in stages
    ]
    groups: dict[tuple[tuple[bool, ...], ...], list[int]] = {}
    lines = [_kept_lines(keep[:, 0].cpu()) for keep in keeps]
    for sample in range(len(keeps[0])):
        extent = tuple(tuple(axis[sample].tolist()) for stage in lines for axis in stage)
        if all(map(any, extent)):
            groups.setdefault(extent, []).append(sample)

    def cropped(features: Tensor, stage_lines: list[Tensor], samples: list[int]) -> Tensor:
        features = features[samples]
        for axis, kept in enumerate(stage_lines, 2):
            features = features.index_select(
                axis, kept[samples[0]].nonzero()[:, 0].to(features.device)
            )
        return features

    return [
        [
            FeaturePair(
                cropped(ours, stage_lines, samples), cropped(theirs, stage_lines, samples), None
            )
            for samples in groups.values()
        ]
        for (ours, theirs, _), stage_lines in zip(stages, lines, strict=True)
    ]


def _kept_lines(keep: Tensor) -> list[Tensor]:
    """For each axis of positions, which of its lines hold a kept position: `[batch, size]`."""
    lines = [
        keep.movedim(axis, 1).reshape(len(keep), size, -1).any(2)
        for axis, size in enumerate(keep.shape[1:], 1)
    ]
    if (torch.stack([line.sum(1) for line in lines]).prod(0) != keep.flatten(1).sum(1)).any():
        raise ShapeMismatch("ReviewKD takes a mask for padding, which drops whole rows or columns.")
    return lines


class ReviewKD(LazyLoss):
    """Fuses the student's stages from deep to shallow, and compares each with the teacher's.

    Takes a list of stages a side, shallow first. The stages' errors are added up.
    """

    same_width, least_positions = False, 1
    depends_on_batch = ignores_masked = True
    takes_list = 1, math.inf

    def _make_weights(self, student: Sequence[int], teacher: Sequence[int], positions: int) -> None:
        middle, last = min(student[-1], _WIDEST), len(student) - 1
        self.fusions = nn.ModuleList(
            _Fusion(positions, student[index], middle, teacher[index], deepest=index == last)
            for index in range(len(student))
        )

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: Any = None, **_: Any
    ) -> Tally:
        stages = feature_pairs(self, student, teacher, mask, axis)
        first = stages[0].student
        if any(stage.student.ndim != first.ndim for stage in stages):
            raise ShapeMismatch("ReviewKD needs all its stages to be maps, or all to be sequences.")
        widths = [x.student.shape[1] for x in stages], [x.teacher.shape[1] for x in stages]
        self.size_for(*widths, first.ndim - 2, first)
        batches = _unpadded(stages)
        size = sum(len(batch.student) for batch in batches[0])
        if not size:
            return Tally(torch.stack([stage.student[:0].sum() for stage in stages]).sum(), 0)
        errors, deeper = [], list[Tensor]()
        with full_precision(first):
            for fusion, stage in zip(reversed(self.fusions), reversed(batches), strict=True):
                made, deeper = fusion([batch.student for batch in stage], deeper)
                pairs = zip(made, stage, strict=True)
                errors += [pyramid_error(ours, batch.teacher) * len(ours) for ours, batch in pairs]
        return Tally(torch.stack(errors).sum(), size)
