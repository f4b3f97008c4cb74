"""The adapter for a pruned student: nothing to learn, only the teacher's channels to pick."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn


class ChannelSelector(nn.Module):
    """Picks from a teacher's variable the channels that a pruned student kept."""

    def __init__(self, kept: Mapping[int, Sequence[int]], shape: Sequence[int]) -> None:
        """`kept` has the indices for each axis that the student has fewer of."""
        super().__init__()
        self._axes = {axis: (f"kept{axis}", shape[axis]) for axis in kept}
        for axis, indices in kept.items():
            self.register_buffer(self._axes[axis][0], torch.tensor(indices), persistent=False)

    def forward(self, teacher: Tensor) -> Tensor:
        for axis, (name, _) in self._axes.items():
            teacher = teacher.index_select(axis, self.get_buffer(name))
        return teacher

    def __repr__(self) -> str:
        counts = (f"{len(self.get_buffer(name))} of {size}" for name, size in self._axes.values())
        return f"the teacher's kept channels, {' and '.join(counts)}"
