"""An image classifier that reads row by row."""

from collections.abc import Sequence

from torch import Tensor, nn

from distill.errors import InputError
from distill.models.sizes import require_widths


class RowRNN(nn.Module):
    """An image classifier: convolutions, then a stack of LSTM cells that loops over the rows.

    Takes `[batch, in_channels, rows, columns]` and returns `[batch, classes]`. `channels` has a
    width for each convolution, and `hidden` one for each cell.
    """

    def __init__(
        self,
        channels: Sequence[int],
        hidden: Sequence[int],
        in_channels: int = 1,
        columns: int = 8,
        classes: int = 10,
    ) -> None:
        super().__init__()
        require_widths(channels=channels, hidden=hidden)
        if not hidden:
            raise InputError("hidden needs the width of at least one cell.")
        self.features = nn.Sequential()
        width = in_channels
        for out in channels:
            self.features.append(nn.Conv2d(width, out, 3, padding=1, bias=False))
            self.features.extend([nn.BatchNorm2d(out), nn.ReLU()])
            width = out
        widths = [width * columns, *hidden]
        self.cells = nn.ModuleList(map(nn.LSTMCell, widths, hidden))
        self.head = nn.Linear(hidden[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        states: list[tuple[Tensor, Tensor] | None] = [None] * len(self.cells)
        for row in self.features(images).transpose(1, 2).flatten(2).unbind(1):
            hidden = row
            for depth, cell in enumerate(self.cells):
                states[depth] = state = cell(hidden, states[depth])
                hidden = state[0]
        logits: Tensor = self.head(hidden)
        return logits
