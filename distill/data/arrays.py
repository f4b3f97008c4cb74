"""NumPy arrays and IDX files, mapped from disk."""

import gzip
import math
import struct
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distill.data.splits import Splits, read_splits
from distill.errors import DataError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MOST_UNPACKED = 2**36


def read_idx(path: Path) -> Any:
    """The array in an IDX file, which is gzipped if its name ends in `.gz`."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            zero, kind, rank = struct.unpack(">HBB", file.read(4))
            if zero or kind not in _IDX_TYPES or not rank:
                raise ValueError("its header is not that of an IDX file")
            shape, dtype = (
                struct.unpack(f">{rank}I", file.read(4 * rank)),
                np.dtype(_IDX_TYPES[kind]),
            )
            size = math.prod(shape) * dtype.itemsize
            if not 0 < size <= _MOST_UNPACKED:
                raise ValueError(f"its header announces {size:,} bytes")
            with tempfile.TemporaryFile() as unpacked:
                while unpacked.tell() <= size and (chunk := file.read(2**20)):
                    unpacked.write(chunk)
                if unpacked.tell() != size:
                    raise ValueError(f"it does not hold the {shape[0]} samples that it announces")
                unpacked.flush()
                return np.memmap(unpacked, dtype, "r", shape=shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DataError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error


def _array(source: Any) -> Any:
    if not isinstance(source, str | Path):
        return np.asarray(source)
    path = Path(source).expanduser()
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_idx(path)
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"Cannot read {path} as a NumPy array: {error}") from error
    if not isinstance(array, np.ndarray):
        raise DataError(f"{path} is an archive, which cannot be mapped. Save each array as .npy.")
    return array


class _Arrays:
    def __init__(self, sources: Any) -> None:
        sources = sources if isinstance(sources, list | tuple) else [sources]
        self._name = sources[0] if isinstance(sources[0], str | Path) else "the array"
        self._arrays = list(map(_array, sources))
        shapes = [list(array.shape) for array in self._arrays]
        numeric = all(array.dtype.kind in "biuf" and array.ndim for array in self._arrays)
        if len(shapes) > 2 or not numeric or shapes[0][0] != shapes[-1][0]:
            raise DataError(
                f"{self._name} needs numbers, and at most one array of labels with as many rows. "
                f"The shapes are {shapes}."
            )

    def __len__(self) -> int:
        return len(self._arrays[0])

    def where(self, index: int) -> str:
        return f"{self._name}, row {index}"

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        given, *labels = (np.array(x[index], x.dtype.newbyteorder("=")) for x in self._arrays)
        if given.dtype == np.uint8 and given.ndim == 2:
            given = given[None]
        elif given.dtype == np.uint8 and given.ndim == 3 and given.shape[2] <= 3 < given.shape[0]:
            given = given.transpose(2, 0, 1)
        return given, *(x if x.dtype.kind == "f" else x.astype(np.int64) for x in labels)


def arrays(
    train: Any,
    validation: Any = 0.05,
    test: Any = None,
    classes: Sequence[str] | int | None = None,
    task: str = "auto",
) -> Splits:
    """Each source is `inputs` or `[inputs, labels]`: arrays, `.npy` files or IDX files.

    Bytes with two or three axes a sample are images, and become channels first, from 0 to 1.
    """
    return Splits(**read_splits(_Arrays, train, validation, test), classes=classes, task=task)
