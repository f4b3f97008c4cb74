"""The reader of NumPy arrays and IDX files, which it maps from disk."""

import gzip
import math
import struct
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distill.batch import IGNORED
from distill.data.fingerprints import digest
from distill.data.labels import Classes, is_scale, listed, signed_classes, unlabelled_notes
from distill.data.splits import Indices, Splits, read_splits
from distill.errors import DataError, InputError
from distill.tasks import AutoTask, BaseTask, as_task

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MOST_UNPACKED = 2**36


def read_idx(path: Path) -> NDArray[Any]:
    """The array in an IDX file, which is gzipped if its name ends in `.gz`."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            zero, kind, rank = struct.unpack(">HBB", file.read(4))
            if zero or kind not in _IDX_TYPES or not rank:
                raise ValueError("its header is not that of an IDX file")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            dtype = np.dtype(_IDX_TYPES[kind])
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


def _array(source: Any) -> NDArray[Any]:
    if not isinstance(source, str | Path):
        return source if isinstance(source, np.memmap) else np.asarray(source)
    path = Path(source).expanduser()
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_idx(path)
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        fix = " Save it with .astype(str) or .astype(float)." if "objects" in str(error) else ""
        raise DataError(f"Cannot read {path} as a NumPy array: {error}{fix}") from error
    if not isinstance(array, np.ndarray):
        raise DataError(f"{path} is an archive, which cannot be mapped. Save each array as .npy.")
    return array


class _Arrays:
    """A data set of an array of inputs, and any array of labels."""

    def __init__(self, name: str, arrays: list[NDArray[Any]], targets: Indices | None) -> None:
        self._name, self._arrays, self.targets = name, arrays, targets

    def __len__(self) -> int:
        return len(self._arrays[0])

    def where(self, index: int) -> str:
        return f"{self._name}, row {index}"

    def fingerprint(self) -> str:
        return digest(*self._arrays)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], ...]:
        sample, *labels = (np.array(x[index], x.dtype.newbyteorder("=")) for x in self._arrays)
        if sample.dtype == np.uint8 and sample.ndim == 2:
            sample = sample[None]
        elif sample.dtype == np.uint8 and sample.ndim == 3 and sample.shape[2] <= 3 < len(sample):
            sample = sample.transpose(2, 0, 1)
        return sample, *(x if x.dtype.kind == "f" else x.astype(np.int64) for x in labels)


class _ArrayReader:
    """Reads the arrays of each split, and numbers their classes as those of the first."""

    def __init__(self, classes: Sequence[str] | int | None, task: BaseTask) -> None:
        self.classes, self._task = classes, task
        self.notes: list[str] = []
        # Set by the first labels, unless those are numbers that stand for themselves.
        self._numbering: Classes | None = None
        self._settled = False

    def _are_classes(self, labels: NDArray[Any]) -> bool:
        is_column = labels.ndim == 1 or labels.shape[1:] == (1,)
        if not is_column or self._task.label_kind != "classes":
            return False
        if labels.dtype.kind == "O":  # as pandas holds text
            return all(isinstance(label, str) for label in labels.flat)
        if labels.dtype.kind != "f":
            return labels.dtype.kind in "biuSU"
        # Whole floats may as well be amounts, unless the task or `classes` says otherwise.
        is_told = self.classes is not None or not isinstance(self._task, AutoTask)
        return is_told and bool(np.all(np.isnan(labels) | (labels % 1 == 0)))

    def _settle(self, places: dict[Any, str]) -> None:
        """Decides how labels become classes, from the first place of each in the training data."""
        names = list(map(str, self.classes)) if isinstance(self.classes, Sequence) else None
        if any(isinstance(label, str) for label in places):
            self._numbering = Classes(names)
            return
        numbers = {label: place for label, place in places.items() if label != IGNORED}
        if self.classes is None:
            order = signed_classes(numbers)
        elif names is not None and min(numbers, default=0) < 0 and str(min(numbers)) in names:
            self._numbering = Classes(names)
            return
        else:
            count = self.classes if names is None else len(names)
            order = sorted(numbers) if is_scale(numbers) and len(numbers) == count else None
        if order is not None:
            self._numbering = Classes(order)
            self.notes.append(f"The labels {listed(order)} are the classes from 0, in that order.")

    def _class(self, label: int | str, place: str) -> int:
        if self._numbering is not None:
            return self._numbering.index(str(label))
        if isinstance(label, str) or (label < 0 and label not in (-1, IGNORED)):
            raise DataError(
                f"{place} has the label {label!r}, which is no class. Write -100 for no label."
            )
        return IGNORED if label < 0 else label

    def _targets(self, labels: NDArray[Any], name: str) -> Indices:
        if labels.dtype.kind == "S":
            labels = np.char.decode(labels, "utf-8", "backslashreplace")
        if labels.dtype.kind in "OU":
            labels = np.char.strip(labels.astype(str))
        else:
            labels = np.nan_to_num(labels, nan=IGNORED).astype(np.int64)
        values, rows, codes = np.unique(labels, return_index=True, return_inverse=True)
        places = {x: f"{name}, row {row}" for x, row in zip(values.tolist(), rows, strict=True)}
        if not self._settled:
            self._settle(places)
            self._settled = True
        if self._numbering is not None:
            for label, place in places.items():
                self._numbering.note(str(label), place)
            self._numbering.close()
            if not isinstance(self.classes, Sequence):
                self.classes = self._numbering.names
        return np.array([self._class(*item) for item in places.items()], np.int64)[codes]

    def __call__(self, sources: Any) -> _Arrays:
        sources = sources if isinstance(sources, list | tuple) else [sources]
        names = [str(x) if isinstance(x, str | Path) else "the array" for x in sources]
        arrays = list(map(_array, sources))
        classified = len(arrays) == 2 and self._are_classes(arrays[1])
        if classified:
            arrays[1] = self._targets(arrays[1].reshape(-1), names[1])
            self.notes += unlabelled_notes(names[1], arrays[1])
        shapes = [list(array.shape) for array in arrays]
        numeric = all(array.dtype.kind in "biuf" and array.ndim for array in arrays)
        if len(shapes) not in (1, 2) or not numeric or shapes[0][0] != shapes[-1][0]:
            raise DataError(
                f"{names[0] if names else 'A source'} needs numbers, and at most one array of "
                f"labels with as many rows. The shapes are {shapes}."
            )
        if not classified:
            return _Arrays(names[0], arrays, targets=None)
        if (arrays[1] == IGNORED).all():  # as a test set's hidden labels are
            return _Arrays(names[0], arrays[:1], targets=None)
        return _Arrays(names[0], arrays, targets=arrays[1])


def arrays(
    train: Any,
    validation: Any = 0.05,
    test: Any = None,
    classes: Sequence[str] | int | None = None,
    task: str | BaseTask = "auto",
) -> Splits:
    """Reads `inputs` or `[inputs, labels]` for each split: arrays, `.npy` files or IDX files.

    Bytes with two or three axes a sample are images, and become channels first, from 0 to 1.
    Labels of one class a sample are read as in a table.
    """
    if isinstance(classes, str):
        raise InputError(f"classes is their number, or a list of their names, not {classes!r}.")
    reader = _ArrayReader(classes, as_task(task))
    datasets = read_splits(reader, train, validation, test)
    return Splits(**datasets, classes=reader.classes or None, task=task, notes=tuple(reader.notes))
