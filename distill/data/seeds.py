"""Random numbers that depend only on seed, epoch and sample, so a view can be remade."""

import random

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_STEP = np.uint64(0x9E3779B97F4A7C15)


def _scrambled(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), on an array."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def mixed(*keys: ArrayLike) -> NDArray[np.uint64]:
    """A 64-bit hash of each combination of the keys, which broadcast."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = _scrambled(state + np.array(key, np.uint64, ndmin=1) + _STEP)
    return state


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Seeds Python's, NumPy's and PyTorch's default generators: the CPU's, and `device`'s."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


class Draws:
    """A random generator for each sample of a batch. A call gives new numbers from 0 up to 1."""

    def __init__(self, keys: NDArray[np.uint64]) -> None:
        self.keys, self._used = keys, 0

    def __call__(self, count: int) -> Tensor:
        columns = np.arange(self._used, self._used + count)
        self._used += count
        return torch.from_numpy((mixed(self.keys[:, None], columns) >> np.uint64(11)) / 2.0**53)
