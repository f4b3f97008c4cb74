"""The small-image networks of He et al., "Deep Residual Learning" (2015)."""

from collections.abc import Sequence

from torch import Tensor, nn

from distill.errors import InputError
from distill.models.sizes import require_sizes, require_widths


def convolution(width_in: int, width: int, kernel: int, stride: int) -> list[nn.Module]:
    """A convolution that is padded to keep the size, and its batch norm."""
    layer = nn.Conv2d(width_in, width, kernel, stride, kernel // 2, bias=False)
    return [layer, nn.BatchNorm2d(width)]


class Residual(nn.Module):
    """A residual block: two convolutions, added to their input."""

    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        first, second = convolution(width_in, width, 3, stride), convolution(width, width, 3, 1)
        self.body = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
        changes = width_in != width or stride != 1
        self.skip = nn.Sequential(*(convolution(width_in, width, 1, stride) if changes else ()))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.body(features)
        return residual.add_(self.skip(features)).relu_()


class ResNet(nn.Module):
    """A ResNet: a stem, then a stage of blocks for each width, at half the last stage's size.

    `depth` counts the stem, two convolutions a block, and the head: 8, 14, 20 and so on for three
    stages. `stem` is the stem's width, by default the first stage's, and `stride` its stride.
    """

    def __init__(
        self,
        depth: int = 20,
        widths: Sequence[int] = (16, 32, 64),
        in_channels: int = 3,
        classes: int = 10,
        stem: int | None = None,
        stride: int = 1,
    ) -> None:
        super().__init__()
        require_widths(widths=widths)
        require_sizes(depth=depth, stride=stride, classes=classes, stages=len(widths))
        blocks, rest = divmod(depth - 2, 2 * len(widths))
        if rest or blocks < 1:
            raise InputError(f"depth is 2 more than a multiple of {2 * len(widths)}, not {depth}.")
        width_in = stem or widths[0]
        self.stem = nn.Sequential(
            *convolution(in_channels, width_in, 3, stride), nn.ReLU(inplace=True)
        )
        self.stages = nn.Sequential()
        for index, width in enumerate(widths):
            first = Residual(width_in, width, 2 if index else 1)
            others = (Residual(width, width, 1) for _ in range(blocks - 1))
            self.stages.append(nn.Sequential(first, *others))
            width_in = width
        self.head = nn.Linear(width_in, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.stages(self.stem(images)).mean((2, 3)))
        return logits
