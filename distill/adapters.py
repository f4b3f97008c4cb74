"""Learned maps from a student's variable to the width of a teacher's."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

_CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


class Projection(nn.Module):
    """Changes the size of one axis: a 1x1 convolution on channels, otherwise a linear layer."""

    def __init__(self, rank: int, axis: int, width_in: int, width_out: int) -> None:
        super().__init__()
        self.axis, self.width_in, self.width_out = axis, width_in, width_out
        self.layer: nn.Module
        if axis == 1 and rank in _CONVOLUTIONS:
            self.layer = _CONVOLUTIONS[rank](width_in, width_out, kernel_size=1)
        else:
            self.layer = nn.Linear(width_in, width_out)

    def forward(self, features: Tensor) -> Tensor:
        if features.is_meta or not torch.is_autocast_enabled(features.device.type):
            features = features.to(self.layer.get_parameter("weight").dtype)
        if isinstance(self.layer, nn.Linear) and self.axis != features.ndim - 1:
            projected: Tensor = self.layer(features.movedim(self.axis, -1))
            return projected.movedim(-1, self.axis)
        return cast(Tensor, self.layer(features))

    def __repr__(self) -> str:
        kind = "linear" if isinstance(self.layer, nn.Linear) else "1x1"
        return f"{kind} {self.width_in} -> {self.width_out}"


def width_axis(
    student: Sequence[int], teacher: Sequence[int], feature_axis: int | None
) -> int | None:
    """The axis on which two shapes differ in width, if they do.

    Where no op told the feature axis, it is the last, or axis 1 of a map that differs only there.
    A projection over time or space would mix positions, so no other axis will do.
    """
    if len(student) != len(teacher):
        return None
    differing = [axis for axis, size in enumerate(student) if size != teacher[axis]]
    if feature_axis is not None:
        return feature_axis if feature_axis in differing else None
    if len(student) > 1 and differing == [len(student) - 1]:
        return differing[0]
    return 1 if len(student) >= 4 and differing == [1] else None
