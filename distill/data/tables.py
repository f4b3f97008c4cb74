"""Tables of text or numbers, and plain text."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from distill.data.labels import Classes, plain
from distill.data.rows import lines_of, rows_of
from distill.data.splits import Splits, read_splits
from distill.data.spool import Spool
from distill.errors import DataError, InputError
from distill.tasks import as_task

_LABEL_NAMES = ("label", "labels")


def _names(columns: Any) -> list[str]:
    if columns is None:
        return []
    return [plain(name) for name in (columns if isinstance(columns, list | tuple) else [columns])]


class _Reader:
    """Reads the files of one table, with the columns and classes of the first."""

    def __init__(
        self, text: Any, features: Any, label: Any, classes: Any, task: str, decimal: str
    ) -> None:
        self._text, self._features, self._label = _names(text), _names(features), label
        self._labels = [] if label == "auto" else _names(label)
        self._decimal, self._numeric = decimal, as_task(task).label_kind == "numbers"
        self._task, self._settled = task, False
        self.classes = Classes(classes)

    def _settle(self, columns: Sequence[str]) -> None:
        if self._label == "auto" and as_task(self._task).label_kind != "inputs":
            self._labels = [name for name in _LABEL_NAMES if name in columns][:1]
        self._numeric |= len(self._labels) > 1
        if not self._text and not self._features:
            rest = [name for name in columns if name not in self._labels]
            self._text, self._features = (["text"], []) if "text" in rest else ([], rest)
        if not self._text and not self._features:
            raise DataError(f"The table has no column of text or numbers, only {list(columns)}.")
        self._settled = True

    def _number(self, cell: Any, column: str, where: str) -> float:
        text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
        if self._decimal == "," and isinstance(cell, str):
            text = text.translate(str.maketrans(",.", ".,"))
        try:
            number = float(cell) if isinstance(cell, bool) else float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            fix = "Correct it, or pick the columns with text= or features=."
            if re.fullmatch(r"[-+\d.,]*,[\d.,]*", text):
                fix = "Give decimal=',' for a decimal comma, and remove any thousands separators."
            raise DataError(f"{where}: '{column}' is {cell!r}, which is no finite number. {fix}")
        return number

    def _class(self, cell: Any, where: str) -> str:
        name = str(int(cell) if isinstance(cell, bool) else cell).strip()
        if re.fullmatch(r"\d+([.,]0*)?", name):
            name = str(int(re.split("[.,]", name)[0]))
        elif re.fullmatch(r"-?\d*[.,]\d+", name) or isinstance(cell, list | dict):
            raise DataError(
                f"{where}: the label {cell!r} is no class. For numbers, give task=regression."
            )
        self.classes.note(name, where)
        return name

    def _cell(self, row: dict[str, Any], column: str, where: str) -> Any:
        if column not in row:
            raise DataError(f"{where} has no column '{column}', only {list(row)[:12]}.")
        if row[column] is None or not str(row[column]).strip():
            raise DataError(f"{where}: '{column}' is empty.")
        return row[column]

    def _numbers(self, row: dict[str, Any], columns: Sequence[str], where: str) -> list[float]:
        cells = ((name, self._cell(row, name, where)) for name in columns)
        return [
            self._number(x, name, where)
            for name, cell in cells
            for x in (cell if isinstance(cell, list) else [cell])
        ]

    def _refuse_late_label(self, new_columns: set[str], where: str) -> None:
        """Stop at a label in a file whose first row had none, as rows of JSON may."""
        late = [name for name in _LABEL_NAMES if name in new_columns]
        if late and self._label == "auto" and as_task(self._task).label_kind != "inputs":
            raise DataError(
                f"{where} has a '{late[0]}', but the first row has none. Give every row one, "
                "or give label=null to use none."
            )

    def _records(self, path: Path) -> Iterator[tuple[int, Any, int]]:
        labelled, first_columns = None, set[str]()
        for number, row in rows_of(
            path,
            self._text + self._features + _names(None if self._label == "auto" else self._label),
        ):
            if not self._settled:
                self._settle(list(row))
            where = f"{path}, row {number}"
            # A test file often comes without its labels.
            if labelled is None:
                labelled = bool(self._labels) and (self._label != "auto" or self._labels[0] in row)
                first_columns = set(row)
            if not labelled:
                self._refuse_late_label(row.keys() - first_columns, where)
            texts = [str(self._cell(row, name, where)).strip() for name in self._text]
            value = texts or self._numbers(row, self._features, where)
            label: Any = None
            if labelled and self._numeric:
                label = self._numbers(row, self._labels, where)
            elif labelled:
                label = self._class(self._cell(row, self._labels[0], where), where)
            yield number, [value, label], sum(map(len, texts))
        self.classes.close()

    def _sample(self, record: Any) -> Any:
        value, label = record
        given = (
            (value[0] if len(value) == 1 else tuple(value)) if self._text else torch.tensor(value)
        )
        if isinstance(label, str):
            label = self.classes.index(label)
        return {"input": given, "labels": label}

    def __call__(self, path: str) -> Spool:
        source = Path(path).expanduser()
        return Spool(source, self._records(source), self._sample)


def table(
    train: str,
    validation: str | float | None = 0.05,
    test: str | None = None,
    text: str | Sequence[str] | None = None,
    features: Sequence[str] | None = None,
    label: str | Sequence[str] | None = "auto",
    classes: Sequence[str] | None = None,
    task: str = "auto",
    decimal: str = ".",
) -> Splits:
    """CSV, TSV, JSON Lines or Parquet files. Every row is checked before training.

    Args:
        text: The column of text, or two for pairs. By default, `text` if there is one.
        features: The columns of numbers. By default, all but the label.
        label: Its column, or several for numbers; None for no labels. By default, `label` or
            `labels` if there is one.
        classes: Their names in the teacher's order. By default, whole numbers stand for
            themselves, and names are sorted.
    """
    if decimal not in (".", ",") or len(_names(text)) > 2 or (text and features):
        raise InputError("Give text= (one or two columns) or features=, and decimal='.' or ','.")
    read = _Reader(text, features, label, classes, task, decimal)
    found = read_splits(read, train, validation, test)
    return Splits(**found, classes=read.classes.names or None, task=task)


def _lines(path: str) -> Spool:
    source = Path(path).expanduser()
    lines = enumerate(map(str.strip, lines_of(source)), 1)
    return Spool(source, ((number, line, len(line)) for number, line in lines if line), str)


def text_lines(
    train: str,
    validation: str | float | None = 0.05,
    test: str | None = None,
    task: str = "language_model",
) -> Splits:
    """Each line that is not empty is a sample. With `task="auto"` it has no labels."""
    return Splits(**read_splits(_lines, train, validation, test), task=task)
