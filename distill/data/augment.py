"""Random changes to training images. Teacher and student get the same view."""

import math
from copy import copy
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distill.batch import IGNORED
from distill.data.cropping import Region
from distill.data.seeds import Draws
from distill.errors import InputError
from distill.schedules import is_number

_WIDEST_ASPECT = 4 / 3
# How many random numbers a sample's matrix takes.
_MATRIX_DRAWS = 13


class AugmentDraws(NamedTuple):
    """The random numbers of each stage of augmenting, so that the stages can run apart."""

    move: Draws
    partner: Draws
    partner_move: Draws
    mix: Draws


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor of the host's on the device, without waiting for that."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _are_maps(labels: Tensor, images: Tensor) -> bool:
    """Whether labels are for an image's pixels: at its size, or at one stride each way."""
    if labels.ndim < 3:
        return False
    smaller, larger = sorted([labels.shape[-2:], images.shape[2:]])
    stride = max(round(larger[0] / max(smaller[0], 1)), 1)
    sides = zip(smaller, larger, strict=True)
    return all(small in (large // stride, math.ceil(large / stride)) for small, large in sides)


@dataclass(frozen=True)
class Augment:
    """How training images are cropped, moved, flipped and mixed at random."""

    # The least share of the area that a random crop keeps. 1 is no crop.
    crop: float = 1.0
    # The most pixels that an image moves each way.
    shift: int = 0
    # The most that each entry of its affine matrix moves: shift, shear and scale.
    warp: float = 0.0
    flip: bool = False
    # The alpha of the Beta distribution for each way to mix two samples. With both, half each.
    mixup: float = 0.0
    cutmix: float = 0.0
    # What comes in from outside the image.
    fill: float = 0.0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name not in ("flip", "fill")):
            value = getattr(self, name)
            limit = 1 if name in ("crop", "warp") else math.inf
            if not is_number(value) or not 0 <= value <= limit or (name == "crop" and not value):
                limits = "from 0 up to 1" if limit == 1 else "from 0"
                raise InputError(f"{name} is a number {limits}, not {value!r}.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def moves(self) -> bool:
        return bool(self.crop < 1 or self.shift or self.warp or self.flip)

    @property
    def has_regions(self) -> bool:
        """Whether it crops, and every view is an upright rectangle within its image."""
        return self.crop < 1 and not (self.shift or self.warp)

    def stages(self, draw: Draws, picks_partners: bool) -> AugmentDraws:
        """Divides a batch's random numbers among the stages, in their order."""
        move = _MATRIX_DRAWS if self.moves else 0
        starts = []
        for count in (move, 1, move) if picks_partners else (move, 0, 0):
            starts.append(copy(draw))
            draw(count)
        return AugmentDraws(starts[0], starts[1], starts[2], draw)

    def _matrices(self, draw: Draws, height: int, width: int) -> Tensor:
        """A random affine matrix for every sample."""
        noise = draw(_MATRIX_DRAWS)
        matrices = torch.eye(2, 3) + self.warp * (2 * noise[:, :6].view(-1, 2, 3) - 1)
        if self.crop < 1:
            area = self.crop + (1 - self.crop) * noise[:, 6:7]
            aspect = _WIDEST_ASPECT ** ((2 * noise[:, 7:8] - 1) * torch.tensor([1, -1]))
            sides = (area * aspect).sqrt().clamp(max=1)
            matrices = matrices * sides.unsqueeze(2)
            matrices[:, :, 2] += (1 - sides) * (2 * noise[:, 8:10] - 1)
        pixels = (noise[:, 10:12] * (2 * self.shift + 1)).floor() - self.shift
        matrices[:, :, 2] += 2 * pixels / torch.tensor([width, height])
        if self.flip:
            matrices[:, :, 0] *= torch.where(noise[:, 12:] < 0.5, -1, 1)
        return matrices

    def regions(self, draw: Draws) -> list[Region]:
        """The part of each image that `moved` would show, if it `has_regions`."""
        return [
            Region(
                left=(1 + across - abs(width)) / 2,
                top=(1 + down - height) / 2,
                right=(1 + across + abs(width)) / 2,
                bottom=(1 + down + height) / 2,
                mirrored=width < 0,
            )
            for (width, _, across), (_, height, down) in self._matrices(draw, 1, 1).tolist()
        ]

    def moved(
        self, images: Tensor, labels: Tensor | None, draw: Draws
    ) -> tuple[Tensor, Tensor | None]:
        """Crop, shift, warp and flip. Labels for each pixel move along."""
        if not self.moves:
            return images, labels
        if images.ndim != 4 or not images.is_floating_point():
            raise InputError(
                f"Augmenting needs [channels, height, width] images, not {list(images.shape[1:])}."
            )
        matrices = _sent(self._matrices(draw, *images.shape[2:]).to(images.dtype), images.device)
        grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
        edge = "zeros" if self.shift or self.warp else "border"
        sample = partial(functional.grid_sample, padding_mode=edge, align_corners=False)
        if self.fill:
            views = sample(images - self.fill, grid, mode="bilinear").add_(self.fill)
        else:
            views = sample(images, grid, mode="bilinear")
        if labels is not None and _are_maps(labels, images):
            outside = 0 if labels.is_floating_point() else IGNORED
            planes = (labels.long() if outside else labels).sub(outside).to(grid.dtype)
            planes = planes.reshape(len(labels), -1, *labels.shape[-2:])
            grid = functional.affine_grid(matrices, list(planes.shape), align_corners=False)
            planes = sample(planes, grid, mode="nearest")
            labels = (
                (planes + outside).reshape(labels.shape).to(torch.long if outside else labels.dtype)
            )
        return views, labels

    def mixed(self, images: Tensor, partners: Tensor, draw: Draws) -> tuple[Tensor, Tensor]:
        """Each sample mixed with its partner, and the share of it that is left."""
        from scipy.special import betaincinv

        noise = draw(4)
        cuts = noise[:, 0] < (0.5 if self.mixup and self.cutmix else float(not self.mixup))
        alphas = torch.where(cuts, self.cutmix, self.mixup).double().numpy()
        shares = torch.from_numpy(betaincinv(alphas, alphas, noise[:, 1].numpy())).to(images.dtype)
        weights = _sent(shares, images.device).view(-1, *[1] * (images.ndim - 1))
        if self.cutmix:
            if images.ndim != 4:
                raise InputError(
                    f"cutmix needs images, not samples of shape {list(images.shape[1:])}."
                )
            rows, columns = (
                ((torch.arange(size) + 0.5) / size - centre[:, None]).abs()
                < (1 - shares[:, None]).sqrt() / 2
                for size, centre in zip(images.shape[2:], noise[:, 2:].T, strict=True)
            )
            rows, columns, cuts = (_sent(x, images.device) for x in (rows, columns, cuts))
            outside = ~(rows[:, None, :, None] & columns[:, None, None])
            weights = torch.where(cuts.view(-1, 1, 1, 1), outside, weights)
        return torch.lerp(partners, images, weights), weights.flatten(1).mean(1)
