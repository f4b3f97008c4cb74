"""What a run's `data` section must build."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(frozen=True)
class Splits:
    """Data sets of `(input, class index)` pairs."""

    train: Dataset[Any]
    test: Dataset[Any]
    validation: Dataset[Any] | None = None
    # Makes a new view of a training batch, drawing only from the generator.
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None
