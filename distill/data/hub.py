"""A reader of Hugging Face data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distill.batch import IGNORED, INPUT, LABELS, Batch
from distill.data.labels import InferredClasses
from distill.data.pictures import PictureDataset
from distill.data.splits import Splits, read_splits
from distill.errors import DataError
from distill.optional import require

# The hub's label for a sample whose class is withheld, as in a test set.
_WITHHELD = -1


@dataclass(eq=False)
class _HubStream:
    """The samples in one split of a data set, in order."""

    rows: Any
    columns: list[str]
    label: str | None
    name: str

    def _input(self, row: dict[str, Any]) -> Any:
        values = tuple(row[column] for column in self.columns)
        return values[0] if len(values) == 1 else values

    def _sample(self, row: dict[str, Any]) -> Batch:
        label = row[self.label] if self.label else None
        is_withheld = type(label) is int and label == _WITHHELD
        return {INPUT: self._input(row), LABELS: IGNORED if is_withheld else label}

    def __iter__(self) -> Iterator[Batch]:
        return map(self._sample, self.rows)


class _HubTable(_HubStream):
    """The samples in one split of a data set, by their index."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> Any:
        """The column of classes, read without decoding any other. None if it holds no classes."""
        feature = self.rows.features.get(self.label)
        if not str(getattr(feature, "dtype", "")).startswith(("int", "uint")):
            return None
        column = self.rows.with_format("arrow")[self.label]
        labels = column.cast("int64").fill_null(IGNORED).to_numpy()
        return np.where(labels == _WITHHELD, IGNORED, labels)

    def where(self, index: int) -> str:
        return f"{self.name}, row {index}"

    def __getitem__(self, index: int) -> Batch:
        return self._sample(self.rows[index])


class _PictureStream(_HubStream, PictureDataset):
    def __init__(self, source: _HubStream, size: int | None) -> None:
        _HubStream.__init__(self, **vars(source))
        PictureDataset.__init__(self, size)

    def _input(self, row: dict[str, Any]) -> Any:
        return self.fitted(row[self.columns[0]])


class _PictureTable(_PictureStream, _HubTable):
    pass


def huggingface_dataset(
    name: str,
    input: str | Sequence[str] = "text",
    label: str | None = "label",
    train: str = "train",
    validation: str | float | None = 0.05,
    test: str | None = None,
    size: int | None = None,
    task: str = "auto",
    **options: Any,
) -> Splits:
    """Reads a data set by its name or folder. `train`, `validation` and `test` name its splits.

    `input` is its column of text, images or numbers, or two of text. `options` go to
    `datasets.load_dataset`; `config` is its second argument.
    """
    library, config = require("datasets"), options.pop("config", None)
    columns, class_names = [input] if isinstance(input, str) else list(input), []

    def read(split: str) -> _HubStream:
        try:
            rows = library.load_dataset(name, config, split=split, **options)
        except (OSError, ValueError, RuntimeError, library.exceptions.DatasetsError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"Cannot load the split '{split}' of '{name}': {reason}") from error
        # A stream may not know its columns before it is read.
        features: dict[str | None, Any] = rows.features or next(iter(rows), {})
        if missing := [x for x in (*columns, label) if x is not None and x not in features]:
            raise DataError(
                f"'{name}' has no column '{missing[0]}', only {list(features)}. Set input= and "
                "label=."
            )
        class_names.append(getattr(features.get(label), "names", None))
        is_table, first = hasattr(rows, "__len__"), features[columns[0]]
        samples = (_HubTable if is_table else _HubStream)(rows, columns, label, f"{name} ({split})")
        if isinstance(first, library.Image) or hasattr(first, "draft"):
            return (_PictureTable if is_table else _PictureStream)(samples, size)
        return samples

    datasets = read_splits(read, train, validation, test)
    classes = None if class_names[0] is None else InferredClasses(class_names[0])
    return Splits(**datasets, classes=classes, task=task)
