"""A small HRNet, after Sun et al., "Deep High-Resolution Representation Learning" (2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.models.resnet import Residual, convolution
from distill.models.sizes import require_sizes, require_widths


def _bridge(widths: Sequence[int], start: int, end: int) -> nn.Module:
    """From one branch to another: a stride for each halving, or a 1x1 layer before resizing."""
    if start >= end:
        return nn.Sequential(
            *(convolution(widths[start], widths[end], 1, 1) if start > end else ())
        )
    layers = []
    for _ in range(end - start - 1):
        layers += [*convolution(widths[start], widths[start], 3, 2), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *convolution(widths[start], widths[end], 3, 2))


def _resized(features: Tensor, like: Tensor) -> Tensor:
    if features.shape[2:] == like.shape[2:]:
        return features
    resized: Tensor = functional.interpolate(features, like.shape[2:])
    return resized


class _Stage(nn.Module):
    """A stage that adds a branch, runs a block on every branch, and gives each the sum of all."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        count = len(widths)
        self.branch = nn.Sequential(_bridge(widths, count - 2, count - 1), nn.ReLU(inplace=True))
        self.blocks = nn.ModuleList(Residual(width, width, 1) for width in widths)
        self.bridges = nn.ModuleList(
            _bridge(widths, start, end) for end in range(count) for start in range(count)
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [*maps, self.branch(maps[-1])]
        maps = [block(x) for block, x in zip(self.blocks, maps, strict=True)]
        bridges = iter(self.bridges)
        sums = ([_resized(next(bridges)(x), like) for x in maps] for like in maps)
        return [sum(terms[1:], terms[0]).relu() for terms in sums]


class HRNet(nn.Module):
    """An image classifier with a branch for each width, at half the last branch's size.

    The head concatenates them all.
    """

    def __init__(
        self,
        widths: Sequence[int] = (16, 32, 64),
        in_channels: int = 3,
        classes: int = 10,
        stride: int = 1,
    ) -> None:
        super().__init__()
        require_widths(widths=widths)
        require_sizes(branches=len(widths), in_channels=in_channels, classes=classes, stride=stride)
        self.stem = nn.Sequential(
            *convolution(in_channels, widths[0], 3, stride), nn.ReLU(inplace=True)
        )
        self.stages = nn.Sequential(*(_Stage(widths[:n]) for n in range(2, len(widths) + 1)))
        self.join = nn.Sequential(
            *convolution(sum(widths), sum(widths), 1, 1), nn.ReLU(inplace=True)
        )
        self.head = nn.Linear(sum(widths), classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.stages([self.stem(images)])
        joined = torch.cat([_resized(x, maps[0]) for x in maps], 1)
        logits: Tensor = self.head(self.join(joined).mean((2, 3)))
        return logits
