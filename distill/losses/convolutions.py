"""What the losses with convolutions of their own share."""

from torch import Tensor, nn

from distill.errors import ShapeMismatch

_BY_POSITIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def convolution(
    positions: int, width_in: int, width_out: int, kernel: int, bias: bool = True
) -> nn.Module:
    """A convolution over 1 to 3 axes of positions that keeps their sizes."""
    if positions not in _BY_POSITIONS:
        raise ShapeMismatch(f"This loss takes 1 to 3 axes of positions, not {positions}.")
    layer: nn.Module = _BY_POSITIONS[positions](
        width_in, width_out, kernel, padding=kernel // 2, bias=bias
    )
    return layer


def channels_first(tensor: Tensor, axis: int) -> Tensor:
    return tensor if axis == 1 else tensor.movedim(axis, 1)
