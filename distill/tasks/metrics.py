"""What a metric is, and metrics that are made of sums."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class Metric(Protocol):
    """A score over a whole data set, as in torchmetrics.

    It may have `higher_is_better`, which is taken as True otherwise.
    """

    def update(self, predictions: Any, targets: Any, /) -> None: ...

    def compute(self) -> Any: ...

    def reset(self) -> None: ...


class Summed:
    """A metric whose whole state is one tensor, `sums`, that adds up over batches and ranks."""

    higher_is_better = True
    sums: Tensor | None = None

    def add(self, sums: Tensor) -> None:
        self.sums = sums if self.sums is None else self.sums + sums

    def reset(self) -> None:
        self.sums = None


class Mean(Summed):
    """The mean of all the values that `function(predictions, targets)` gives."""

    def __init__(self, function: Callable[[Any, Any], Any], higher_is_better: bool = True) -> None:
        self._function, self.higher_is_better = function, higher_is_better

    def update(self, predictions: Any, targets: Any) -> None:
        values = torch.as_tensor(self._function(predictions, targets))
        wide = torch.float32 if values.device.type == "mps" else torch.float64
        total = values.sum(dtype=wide)
        self.add(torch.stack([total, torch.full_like(total, values.numel())]))

    def compute(self) -> float | None:
        """None if there was nothing to score."""
        if self.sums is None or not self.sums[1]:
            return None
        return float(self.sums[0] / self.sums[1])
