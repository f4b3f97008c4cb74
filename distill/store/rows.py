"""Split a batch into its samples: their keys, and their parts of each value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from distill import trees
from distill.arguments import Arguments
from distill.store.separation import BATCH, TOKENS, Shape, SymbolSizes

Values = dict[str, Tensor]


def _bytes(tensor: Tensor) -> Any:
    """A host tensor as an array with one more axis, for the bytes of each element."""
    resolved = tensor.detach().resolve_conj().resolve_neg()
    dense = resolved.clone(memory_format=torch.contiguous_format)
    return np.from_dlpack(dense.unsqueeze(-1).view(torch.uint8))


def lengths_in(mask: Tensor) -> Tensor:
    """The number of each sample's tokens, up to its last that is no padding."""
    return torch.where(mask != 0, torch.arange(1, mask.shape[1] + 1), 1).amax(1)


def sample_keys(
    salt: bytes, tensors: Sequence[Tensor], shapes: Sequence[Shape], lengths: Sequence[int | None]
) -> list[bytes]:
    """A hash of each sample's part of the tensors, up to its length."""
    shared, by_sample = xxhash.xxh3_128(salt), []
    for tensor, shape in zip(tensors, shapes, strict=True):
        if (BATCH,) in shape or (TOKENS,) in shape:
            by_sample.append((_bytes(tensor), shape))
        else:
            shared.update(_bytes(tensor))
    keys = []
    for row, length in enumerate(lengths):
        key, parts = shared.copy(), {(BATCH,): row, (TOKENS,): slice(length)}
        key.update(repr(length).encode())
        for array, shape in by_sample:
            index = tuple(parts.get(axis, slice(None)) for axis in shape)  # type: ignore[arg-type]
            key.update(array[index].tobytes())
        keys.append(key.digest())
    return keys


def some_samples(arguments: Arguments, sizes: SymbolSizes, rows: Sequence[int]) -> Arguments:
    """The host arguments for some of the samples, by a guess at their axes."""

    def take(tensor: Tensor) -> Tensor:
        shape = sizes.guess(tensor.shape)
        if (BATCH,) not in shape:
            return tensor
        return tensor.index_select(shape.index((BATCH,)), torch.tensor(rows))

    return trees.copy_tensors(arguments, take)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class SampleAxes:
    """The axes along which values split into entries. By default a batch is one entry."""

    # The axis of each value's samples.
    axes: Mapping[str, int] = field(default_factory=dict)
    # The values that have their tokens on axis 1, and are kept without the padding there.
    padded: frozenset[str] = frozenset()
    tokens: int = 0

    def part(self, name: str, tensor: Tensor, row: int, length: int | None) -> Tensor:
        """One sample's part of a value."""
        part = tensor.select(self.axes[name], row) if self.axes else tensor
        return part[:length] if name in self.padded else part

    def joined(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        """A batch's value from its samples' parts, with zeros for padding."""
        if name not in self.padded:
            return torch.stack(list(parts), self.axes[name]) if self.axes else parts[0]
        whole = parts[0].new_zeros(len(parts), self.tokens, *parts[0].shape[1:])
        for row, part in zip(whole, parts, strict=True):
            row[: len(part)] = part
        return whole
