"""Checksums of weights, which show a write that version counters miss: through `.data` or NumPy."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from distill.errors import ReplayMismatch
from distill.graph import private
from distill.graph.speedups.transfers import to_host

# On an accelerator, words are summed along both axes of a table of this width.
_COLUMNS = 1024
# Weights that are taken to be left alone are still read this many times at first.
_FIRST_CHECKS = 8


def _memory(tensor: Tensor) -> Tensor:
    """All the bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _hash(memory: Tensor) -> bytes:
    # Through DLPack, since `numpy()` would forbid the storage ever to be resized.
    return xxhash.xxh3_128_digest(np.from_dlpack(memory).data)


@lru_cache(maxsize=256)
def _multipliers(count: int, device: torch.device) -> Tensor:
    """Odd numbers that look random, by the mixing steps of SplitMix64."""
    mixed = torch.arange(1, count + 1, device=device) * -0x61C8864680B583EB
    mixed = (mixed ^ (mixed >> 30)) * -0x40A7B892E31B1A47
    return (mixed ^ (mixed >> 27)) * -0x6B2FB644ECCEEE15 | 1


def summary(memory: Tensor) -> Tensor:
    """Sixteen bytes that stand for `memory`, made on its device. Moving a word changes them too."""
    whole = len(memory) // (4 * _COLUMNS) * (4 * _COLUMNS)
    table = memory[:whole].view(torch.int32).view(-1, _COLUMNS)
    sums = torch.cat([table.sum(0), memory[whole:], table.sum(1)])
    parts = (sums * _multipliers(len(sums), sums.device)).split(
        [len(sums) - len(table), len(table)]
    )
    return torch.stack([part.sum() for part in parts]).view(torch.uint8)


def _digests(
    tensors: Sequence[Tensor], carried: Sequence[Tensor] = ()
) -> tuple[list[bytes], list[Tensor]]:
    """A hash of each tensor's storage; and `carried` on the host, at no further wait."""
    memories = {(x.device, x.untyped_storage().data_ptr()): _memory(x) for x in tensors}
    hashed = [memory if memory.is_cpu else summary(memory) for memory in memories.values()]
    on_host = to_host([*hashed, *carried])
    digests = dict(zip(memories, map(_hash, on_host[: len(hashed)]), strict=True))
    by_tensor = [digests[x.device, x.untyped_storage().data_ptr()] for x in tensors]
    return by_tensor, on_host[len(hashed) :]


def _joined(tensors: Iterable[Tensor], digests: Iterable[bytes]) -> bytes:
    pairs = zip(digests, tensors, strict=True)
    parts = [(digest, x.dtype, x.shape, x.stride(), x.storage_offset()) for digest, x in pairs]
    return xxhash.xxh3_128_digest(repr(parts).encode())


class WeightsWatch:
    """Tells whether some weights are still as they were when it was made."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._layout, self._sums = self._read()

    def _read(self) -> tuple[bytes, list[Tensor]]:
        """A hash of all that the host can see, and the summaries of the rest."""
        weights = self._weights
        digests = (_hash(_memory(x)) if x.is_cpu else str(x.device).encode() for x in weights)
        return _joined(weights, digests), [summary(_memory(x)) for x in weights if not x.is_cpu]

    def holds(self, also: Tensor) -> bool:
        """Whether they are, and the boolean `also` is true. It waits for a device once."""
        layout, sums = self._read()
        if layout != self._layout:
            return False
        is_same = [(new == old).all() for new, old in zip(sums, self._sums, strict=True)]
        return all(to_host([also, *is_same]))


@dataclass
class _CachedHash:
    """A tensor's last hash, with its version and address then, and how often it was the same."""

    tensor: Tensor
    stamp: tuple[int, int]
    digest: bytes
    count: int = 1


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return private.version(tensor), tensor.untyped_storage().data_ptr()


class Checksums:
    """Gives the checksum of one model's weights, read anew each time unless they are `owned`."""

    def __init__(self) -> None:
        self._cache: dict[int, _CachedHash] | None = None
        self.is_owned = False

    @contextmanager
    def owned(self) -> Iterator[None]:
        """A context in which hashes are cached, since nobody is expected to write.

        Call `verify` before keeping anything that was computed inside.
        """
        self._cache, self.is_owned = {}, True
        try:
            yield
        finally:
            self._cache, self.is_owned = None, False

    def of(
        self, weights: Sequence[Tensor], carried: Sequence[Tensor] = ()
    ) -> tuple[bytes, list[Tensor]]:
        """The weights' checksum; and `carried` on the host, so that one wait serves for both."""
        cache = self._cache
        due = weights if cache is None else [x for x in weights if self._is_due(cache.get(id(x)))]
        digests, on_host = _digests(due, carried)
        if cache is None:
            return _joined(weights, digests), on_host
        for tensor, digest in zip(due, digests, strict=True):
            last = cache.get(id(tensor))
            if last is None or last.stamp != _stamp(tensor):
                cache[id(tensor)] = _CachedHash(tensor, _stamp(tensor), digest)
            elif last.digest == digest:
                last.count += 1
            else:  # someone does write, as an average of the student would
                self._cache = None
                return self.of(weights, on_host)
        return _joined(weights, (cache[id(tensor)].digest for tensor in weights)), on_host

    @staticmethod
    def _is_due(last: _CachedHash | None) -> bool:
        return last is None or last.count < _FIRST_CHECKS or last.stamp != _stamp(last.tensor)

    def verify(self, role: str) -> None:
        """Raise if owned weights have been written without a sign."""
        trusted = [x for x in (self._cache or {}).values() if not self._is_due(x)]
        if _digests([x.tensor for x in trusted])[0] != [x.digest for x in trusted]:
            raise ReplayMismatch(
                f"The weights of {role} were changed through `.data` or NumPy during the training, "
                "so the steps since the last checkpoint are not kept. Change them under "
                "torch.no_grad() without `.data`, or train with optimize=False."
            )
