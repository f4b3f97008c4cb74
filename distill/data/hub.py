"""Hugging Face data sets."""

from collections.abc import Iterator, Sequence
from typing import Any

from distill.data.images import squared
from distill.data.splits import Splits, read_splits
from distill.errors import DataError
from distill.optional import require


class _Stream:
    def __init__(
        self, rows: Any, columns: list[str], label: str | None, size: int, name: str
    ) -> None:
        self._rows, self._columns, self._label, self._size, self._name = (
            rows,
            columns,
            label,
            size,
            name,
        )

    def _sample(self, row: dict[str, Any]) -> dict[str, Any]:
        values = [row[name] for name in self._columns]
        if hasattr(values[0], "draft"):
            values = [squared(values[0], self._size)]
        label = row[self._label] if self._label else None
        # The hub hides a test set's labels as -1.
        return {
            "input": values[0] if len(values) == 1 else tuple(values),
            "labels": -100 if label == -1 and type(label) is int else label,
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._sample, self._rows)


class _Indexed(_Stream):
    def __len__(self) -> int:
        return len(self._rows)

    def where(self, index: int) -> str:
        return f"{self._name}, row {index}"

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._sample(self._rows[index])


def huggingface_dataset(
    name: str,
    input: str | Sequence[str] = "text",
    label: str | None = "label",
    train: str = "train",
    validation: str | float | None = 0.05,
    test: str | None = None,
    size: int = 224,
    task: str = "auto",
    **options: Any,
) -> Splits:
    """A data set by its name or folder. `train`, `validation` and `test` name its splits.

    `input` is its column of text, images or numbers, or two of text. `options` go to
    `datasets.load_dataset`; `config` is its second argument.
    """
    library, config = require("datasets"), options.pop("config", None)
    columns, classes = [input] if isinstance(input, str) else list(input), []

    def read(split: str) -> _Stream:
        try:
            rows = library.load_dataset(name, config, split=split, **options)
        except (OSError, ValueError, RuntimeError, library.exceptions.DatasetsError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"Cannot load the split '{split}' of '{name}': {reason}") from error
        known = rows.features or {}
        for column in (x for x in (*columns, label) if known and x is not None and x not in known):
            raise DataError(
                f"'{name}' has no column '{column}', only {list(known)}. Set input= and label=."
            )
        classes.append(getattr(known.get(label), "names", None))
        kind = _Indexed if hasattr(rows, "__len__") else _Stream
        return kind(rows, columns, label, size, f"{name} ({split})")

    found = read_splits(read, train, validation, test)
    return Splits(**found, classes=classes[0], task=task)
