"""The vision transformer of Dosovitskiy et al., "An Image is Worth 16x16 Words" (2020)."""

import torch
from torch import Tensor, nn

from distill.errors import InputError
from distill.models.sizes import require_sizes


class ViT(nn.Module):
    """A vision transformer with a class token and pre-norm layers, for squares of side `side`."""

    def __init__(
        self,
        width: int = 64,
        depth: int = 4,
        heads: int = 4,
        side: int = 32,
        patch: int = 4,
        in_channels: int = 3,
        classes: int = 10,
    ) -> None:
        super().__init__()
        require_sizes(width=width, depth=depth, heads=heads, side=side, patch=patch)
        if width % heads or side % patch:
            raise InputError("width must be a multiple of heads, and side a multiple of patch.")
        self.patches = nn.Conv2d(in_channels, width, patch, patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, 1 + (side // patch) ** 2, width) * 0.2)
        self.layers = nn.Sequential()
        for _ in range(depth):
            layer = nn.TransformerEncoderLayer(
                width,
                heads,
                2 * width,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            self.layers.append(layer)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(len(patches), -1, -1), patches], 1)
        logits: Tensor = self.head(self.norm(self.layers(tokens + self.positions)[:, 0]))
        return logits
