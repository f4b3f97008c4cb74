"""The networks of the CIFAR-100 distillation benchmark of Tian, Krishnan and Isola (2020)."""

import re
from itertools import pairwise

from torch import Tensor, nn

from distill.errors import InputError
from distill.models.resnet import ResNet

_VGG_WIDTHS = (3, 64, 128, 256, 512, 512)


def _normalised(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


class _Preactivated(nn.Module):
    """The block of Zagoruyko and Komodakis, "Wide Residual Networks" (2016)."""

    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.before = nn.Sequential(*_normalised(width_in))
        self.body = nn.Sequential(
            nn.Conv2d(width_in, width, 3, stride, 1, bias=False),
            *_normalised(width),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )
        self.skip = nn.Conv2d(width_in, width, 1, stride, bias=False) if width_in != width else None

    def forward(self, features: Tensor) -> Tensor:
        ready = self.before(features)
        summed: Tensor = self.body(ready) + (features if self.skip is None else self.skip(ready))
        return summed


class _Staged(nn.Module):
    def __init__(self, stages: list[list[nn.Module]], head: nn.Linear) -> None:
        super().__init__()
        self.stages, self.head = nn.Sequential(*(nn.Sequential(*x) for x in stages)), head

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.stages(images).mean((2, 3)))
        return logits


def _wide(blocks: int, factor: int, classes: int) -> nn.Module:
    stages: list[list[nn.Module]] = [[nn.Conv2d(3, 16, 3, padding=1, bias=False)]]
    for index, (before, width) in enumerate(pairwise([16, *(x * factor for x in (16, 32, 64))])):
        rest = (_Preactivated(width, width, 1) for _ in range(blocks - 1))
        stages.append([_Preactivated(before, width, 2 if index else 1), *rest])
    stages[-1] += _normalised(64 * factor)
    head = nn.Linear(64 * factor, classes)
    nn.init.zeros_(head.bias)
    return _Staged(stages, head)


def _vgg(convolutions: int, classes: int) -> nn.Module:
    stages: list[list[nn.Module]] = []
    for index, (before, width) in enumerate(pairwise(_VGG_WIDTHS)):
        stages.append([nn.MaxPool2d(2)] if 0 < index < 4 else [])
        for width_in in (before, width)[:convolutions]:
            stages[-1] += [nn.Conv2d(width_in, width, 3, padding=1), *_normalised(width)]
    head = nn.Linear(_VGG_WIDTHS[-1], classes)
    nn.init.normal_(head.weight, std=0.01)
    nn.init.zeros_(head.bias)
    return _Staged(stages, head)


def cifar(name: str, classes: int = 100) -> nn.Module:
    """One of the benchmark's networks by name: `resnet20`, `resnet32x4`, `wrn_40_2`, `vgg13`..."""
    model: nn.Module
    if match := re.fullmatch(r"resnet(\d+)(x4)?", name):
        widths, stem = ((64, 128, 256), 32) if match[2] else ((16, 32, 64), 16)
        model = ResNet(int(match[1]), widths, classes=classes, stem=stem)
    elif match := re.fullmatch(r"wrn_(16|22|28|40)_([1-9]\d?)", name):
        model = _wide((int(match[1]) - 4) // 6, int(match[2]), classes)
    elif name in ("vgg8", "vgg13"):
        model = _vgg(1 if name == "vgg8" else 2, classes)
    else:
        raise InputError(f"name is like resnet20, resnet8x4, wrn_16_2, vgg8 or vgg13: {name!r}.")
    for layer in (x for x in model.modules() if isinstance(x, nn.Conv2d)):
        nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return model
