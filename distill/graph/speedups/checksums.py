"""Checksums of weights, which show a write that version counters miss: through `.data` or NumPy."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from distill.errors import ReplayMismatch
from distill.graph import private

# On an accelerator, words are summed along both axes of a table of this width.
_COLUMNS = 1024
# Weights that are taken to be left alone are still read this many times at first.
_FIRST_CHECKS = 8


def _memory(tensor: Tensor) -> Tensor:
    """All the bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _hash(memory: Tensor) -> bytes:
    # Through DLPack, since `numpy()` would forbid the storage ever to be resized.
    return xxhash.xxh3_128_digest(np.from_dlpack(memory.cpu()).data)


def summary(memory: Tensor) -> Tensor:
    """A few sums of some bytes, made on their own device. Moving a word changes them too."""
    whole = len(memory) // (4 * _COLUMNS) * (4 * _COLUMNS)
    table = memory[:whole].view(torch.int32).view(-1, _COLUMNS)
    sums = torch.cat([table.sum(0), table.sum(1), memory[whole:]])
    return sums.view(torch.uint8)


def _digests(tensors: Sequence[Tensor]) -> list[bytes]:
    """A hash of each tensor's storage. Each accelerator is waited for once."""
    memories = {(x.device, x.untyped_storage().data_ptr()): _memory(x) for x in tensors}
    digests = {key: _hash(memory) for key, memory in memories.items() if memory.is_cpu}
    for device in {device for device, _ in memories.keys() - digests.keys()}:
        sums = {key: summary(memory) for key, memory in memories.items() if key[0] == device}
        on_host = torch.cat(list(sums.values())).cpu().split([len(x) for x in sums.values()])
        digests |= dict(zip(sums, map(_hash, on_host), strict=True))
    return [digests[x.device, x.untyped_storage().data_ptr()] for x in tensors]


def _joined(tensors: Iterable[Tensor], digests: Iterable[bytes]) -> bytes:
    pairs = zip(digests, tensors, strict=True)
    parts = [(digest, x.dtype, x.shape, x.stride(), x.storage_offset()) for digest, x in pairs]
    return xxhash.xxh3_128_digest(repr(parts).encode())


def checksum(tensors: Sequence[Tensor]) -> bytes:
    """A hash of the tensors as they are now, made on their own devices."""
    return _joined(tensors, _digests(tensors))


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

    @contextmanager
    def owned(self) -> Iterator[None]:
        """A context in which hashes are cached, since nobody is expected to write.

        Call `verify` before keeping anything that was computed inside.
        """
        self._cache = {}
        try:
            yield
        finally:
            self._cache = None

    def of(self, tensors: Sequence[Tensor]) -> bytes:
        cache = self._cache
        if cache is None:
            return checksum(tensors)
        due = [tensor for tensor in tensors if self._is_due(cache.get(id(tensor)))]
        for tensor, digest in zip(due, _digests(due), strict=True):
            last = cache.get(id(tensor))
            if last is None or last.stamp != _stamp(tensor):
                cache[id(tensor)] = _CachedHash(tensor, _stamp(tensor), digest)
            elif last.digest == digest:
                last.count += 1
            else:  # someone does write, as an average of the student would
                self._cache = None
                return checksum(tensors)
        return _joined(tensors, (cache[id(tensor)].digest for tensor in tensors))

    @staticmethod
    def _is_due(last: _CachedHash | None) -> bool:
        return last is None or last.count < _FIRST_CHECKS or last.stamp != _stamp(last.tensor)

    def verify(self, role: str) -> None:
        """Raise if owned weights have been written without a sign."""
        trusted = [x for x in (self._cache or {}).values() if not self._is_due(x)]
        if _digests([x.tensor for x in trusted]) != [x.digest for x in trusted]:
            raise ReplayMismatch(
                f"The weights of {role} were changed through `.data` or NumPy during the training, "
                "so the steps since the last checkpoint are not kept. Change them under "
                "torch.no_grad() without `.data`, or train with optimize=False."
            )
