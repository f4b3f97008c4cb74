"""Fingerprints of data sets, by which a run notices that its data has changed."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from distill.data.batches import is_stream
from distill.data.seeds import seed_everything
from distill.data.splits import Selection, spread, targets_of, where
from distill.data.views import checked_sample
from distill.graph import preserved_random_state

_SAMPLES_LOOKED_AT = 64
# Of a memory-mapped array, no more than about this is read.
_MOST_MAPPED_BYTES = 2**28
_BYTES_AT_ONCE = 2**24


def _add_array(hasher: xxhash.xxh3_128, array: Any) -> None:
    """Hashes an array's or a tensor's values, whatever their layout in memory."""
    is_tensor = isinstance(array, torch.Tensor)
    kind = str(array.dtype).removeprefix("torch.") if is_tensor else array.dtype.name
    hasher.update(f"{kind}{list(array.shape)}".encode())
    rows = array if array.ndim else array[None]
    row_bytes = max(rows[:1].nbytes, 1)
    parts: Iterator[Any]
    if isinstance(rows, np.memmap) and rows.nbytes > _MOST_MAPPED_BYTES:
        indices = spread(len(rows), min(max(_MOST_MAPPED_BYTES // row_bytes, 2), 4096))
        parts = (rows[index : index + 1] for index in indices)
    else:
        step = max(_BYTES_AT_ONCE // row_bytes, 1)
        parts = (rows[start : start + step] for start in range(0, len(rows), step))
    for part in parts:
        if is_tensor:
            flat = torch.empty(part.numel(), dtype=part.dtype)
            flat.view(part.shape).copy_(part.detach())
            hasher.update(flat.view(torch.uint8).numpy().data)
        else:
            hasher.update(part.astype(part.dtype.newbyteorder("<"), copy=False).tobytes())


def _add(hasher: xxhash.xxh3_128, value: Any) -> None:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | bytes | int | float):
        hasher.update(f"{value!a},".encode())
    elif isinstance(value, torch.Tensor):
        _add_array(hasher, value if value.layout is torch.strided else value.to_dense())
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        _add_array(hasher, value)
    elif isinstance(value, np.ndarray):
        _add(hasher, value.tolist())
    elif isinstance(value, Mapping):
        _add(hasher, sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        hasher.update(f"[{len(value)}]".encode())
        for item in value:
            _add(hasher, item)
    elif hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
        _add(hasher, np.asarray(value))
    else:  # its repr may hold an address
        _add(hasher, type(value).__name__)


def digest(*values: Any) -> str:
    """A hash of numbers, text, tensors, arrays and pictures, and of lists and dicts of those."""
    hasher = xxhash.xxh3_128()
    _add(hasher, values)
    return hasher.hexdigest()


def _without_folders(value: Any) -> Any:
    """Samples with each path to a file cut to the file's name, since the folder may move."""
    if isinstance(value, Mapping):
        return {key: _without_folders(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    is_path = isinstance(value, str) and os.path.isabs(value) and os.path.isfile(value)
    return os.path.basename(value) if is_path or isinstance(value, PurePath) else value


def _digests(sample: Any) -> dict[str, str]:
    if not isinstance(sample, Mapping):
        sample = dict(enumerate(sample if isinstance(sample, tuple) else [sample]))
    return {str(key): digest(_without_folders(value)) for key, value in sample.items()}


def _look_at(samples: Any, index: int) -> dict[str, str]:
    """A digest of each part of a sample, which is loaded with seeded generators."""
    seed_everything(index)
    return checked_sample(lambda: samples[index], lambda: where(samples, index), _digests)


def _repeatable_parts(samples: Any) -> list[dict[str, str]]:
    """Digests of a spread of samples, less any part that an unseeded generator changes."""
    indices = spread(len(samples), _SAMPLES_LOOKED_AT).tolist()
    # Enough second looks that a rare augmentation shows in a small data set too.
    repeats = max(_SAMPLES_LOOKED_AT // max(len(indices), 1), 1)
    with preserved_random_state():
        looks = list(map(partial(_look_at, samples), indices))
        changing = {
            key
            for index, look in list(zip(indices, looks, strict=True)) * repeats
            for key, _ in look.items() ^ _look_at(samples, index).items()
        }
    return [{key: x for key, x in look.items() if key not in changing} for look in looks]


def fingerprint(samples: Any) -> str:
    """A hash of a data set's samples, labels and order, which is the same in any process.

    A data set may give its own, from a method `fingerprint()`. Otherwise tensors, arrays and lists
    are hashed whole, and other indexed data sets by their length, their `targets` and a spread of
    samples. A stream is never read, since it may not start anew: only its length counts.
    """
    if callable(getattr(type(samples), "fingerprint", None)):
        return str(samples.fingerprint())
    if isinstance(samples, Selection):
        return digest(fingerprint(samples.samples), samples.indices)
    if type(samples) is Subset:
        return digest(fingerprint(samples.dataset), np.asarray(samples.indices, np.int64))
    if type(samples) is ConcatDataset:
        return digest(*map(fingerprint, samples.datasets))
    if type(samples) is TensorDataset:
        return digest(*samples.tensors)
    if isinstance(samples, torch.Tensor | np.ndarray) or type(samples) in (list, tuple):
        return digest(_without_folders(samples))
    if is_stream(samples):
        return digest("stream", len(samples) if hasattr(samples, "__len__") else None)
    return digest(len(samples), targets_of(samples), _repeatable_parts(samples))
