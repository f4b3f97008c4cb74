"""An image classifier whose loop depends on its input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distill.errors import InputError
from distill.models.sizes import require_widths


class SkimRNN(nn.Module):
    """GRU cells that read an image's rows, and pass over those that are like the last one read.

    Each sample has its own place, and the loop runs until all have reached their end. `change` is
    the least mean difference of a row that is worth reading.
    """

    def __init__(
        self, hidden: Sequence[int], columns: int = 28, classes: int = 10, change: float = 0.3
    ) -> None:
        super().__init__()
        require_widths(hidden=hidden)
        if not hidden:
            raise InputError("hidden needs the width of at least one cell.")
        # A step gets its row and how far down that is.
        self.cells = nn.ModuleList(map(nn.GRUCell, [columns + 1, *hidden], hidden))
        self.head, self.widths, self.change = nn.Linear(hidden[-1], classes), list(hidden), change

    def forward(self, images: Tensor) -> Tensor:
        rows = images.mean(1)
        height, samples = rows.shape[1], torch.arange(len(rows), device=rows.device)
        numbers, place = torch.arange(height, device=rows.device), torch.zeros_like(samples)
        states = [rows.new_zeros(len(rows), width) for width in self.widths]
        while (reading := place < height).any():
            row = rows[samples, place.clamp(max=height - 1)]
            hidden = torch.cat([row, place.unsqueeze(1) / height], 1)
            for depth, cell in enumerate(self.cells):
                hidden = cell(hidden, states[depth])
                states[depth] = torch.where(reading.unsqueeze(1), hidden, states[depth])
            differs = (rows - row.unsqueeze(1)).abs().mean(2) > self.change
            place = torch.where(differs & (numbers > place.unsqueeze(1)), numbers, height).amin(1)
        logits: Tensor = self.head(states[-1])
        return logits
