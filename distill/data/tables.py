"""Readers of tables of text or numbers, and of lines of plain text."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distill.batch import IGNORED, INPUT, LABELS, Batch
from distill.data.fingerprints import digest
from distill.data.labels import Classes, plain, unlabelled_notes
from distill.data.rows import ABSENT, TextFile, rows_of
from distill.data.splits import Indices, Splits, read_splits
from distill.data.spool import Record, Spool
from distill.errors import DataError, InputError
from distill.tasks import BaseTask, as_task

_LABEL_NAMES = ("label", "labels")
Columns = str | Sequence[str] | None


def _names(columns: Columns) -> list[str]:
    if columns is None:
        return []
    return [plain(name) for name in (columns if isinstance(columns, list | tuple) else [columns])]


def _cell(row: dict[str, Any], column: str) -> Any:
    """A row's cell. Like the other functions of a row, it reports a fault as a ValueError."""
    if column not in row:
        raise ValueError(f"it has no column '{column}', only {list(row)[:12]}.")
    if row[column] is ABSENT:
        raise ValueError(f"it ends before '{column}'. Put quotes around a cell of several lines.")
    return row[column]


def _filled_cell(row: dict[str, Any], column: str) -> Any:
    cell = _cell(row, column)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        raise ValueError(f"'{column}' is empty.")
    return cell


def _text(row: dict[str, Any], column: str) -> str:
    cell = _filled_cell(row, column)
    if isinstance(cell, list | dict | bytes) or (isinstance(cell, float) and math.isnan(cell)):
        raise ValueError(f"'{column}' is {cell!r:.60}, which is no text.")
    return str(cell).strip()


def _number(cell: Any, column: str, decimal: str) -> float:
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    if decimal == "," and isinstance(cell, str):
        text = text.translate(str.maketrans(",.", ".,"))
    try:
        number = float(cell) if isinstance(cell, bool) else float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        fix = "Correct it, or pick the columns with text= or features=."
        if re.fullmatch(r"[-+\d.]*,[\d.,]*", text):
            fix = "Give decimal=',' for a decimal comma, and remove any thousands separators."
        raise ValueError(f"'{column}' is {cell!r:.60}, which is no finite number. {fix}")
    return number


def _numbers(row: dict[str, Any], columns: Sequence[str], decimal: str) -> list[float]:
    numbers = []
    for column in columns:
        cell = _filled_cell(row, column)
        if isinstance(cell, list):
            numbers += [_number(item, column, decimal) for item in cell]
        else:
            numbers.append(_number(cell, column, decimal))
    return numbers


def _label(row: dict[str, Any], column: str) -> str:
    cell = _cell(row, column)
    if isinstance(cell, list | dict):
        raise ValueError(f"the label {cell!r:.60} is no class. For numbers, give task=regression.")
    if isinstance(cell, bytes):  # as some writers of Parquet store text
        cell = cell.decode()
    return "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell).strip()


def _sample(value: Any) -> Batch:
    inputs, labels = value
    if inputs and isinstance(inputs[0], str):
        return {INPUT: inputs[0] if len(inputs) == 1 else tuple(inputs), LABELS: labels}
    return {INPUT: torch.tensor(inputs), LABELS: labels}


class _Rows(Spool):
    """A table's samples, and any classes, which are numbered only once all are read."""

    targets: Indices | None = None

    def __getitem__(self, index: int) -> Any:
        sample = super().__getitem__(index)
        return sample if self.targets is None else sample | {LABELS: int(self.targets[index])}

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), self.targets)


class _TableReader:
    """Reads the files of one table, with the columns and classes of the first."""

    def __init__(
        self,
        *,
        text: Columns,
        features: Columns,
        label: Columns,
        classes: Sequence[str] | None,
        label_kind: str,
        decimal: str,
        encoding: str,
        quoted: bool | None,
    ) -> None:
        self._text, self._features = _names(text), _names(features)
        self._labels = [] if label == "auto" else _names(label)
        self._finds_label = label == "auto" and label_kind != "inputs"
        self._has_classes = label_kind != "numbers" and len(self._labels) < 2
        self._decimal, self._encoding, self._quoted = decimal, encoding, quoted
        self._settled = False
        self.classes = Classes(classes)
        self.notes: list[str] = []

    def _settle(self, columns: Sequence[str]) -> None:
        """Chooses the columns that the user did not name, from those of the first row."""
        if self._finds_label:
            self._labels = [name for name in _LABEL_NAMES if name in columns][:1]
        if not self._text and not self._features:
            rest = [name for name in columns if name not in self._labels]
            self._text, self._features = (["text"], []) if "text" in rest else ([], rest)
        if not self._text and not self._features:
            raise DataError(f"The table has no column of text or numbers, only {list(columns)}.")
        self._settled = True

    def _records(self, path: Path, codes: dict[str, int], coded: "array[int]") -> Iterator[Record]:
        """The rows. Each different label gets a number in `codes`, and each row's is in `coded`."""
        wanted = self._text + self._features + ([] if self._finds_label else self._labels)
        labelled, unexpected = None, list[str]()
        for number, row in rows_of(TextFile(path, self._encoding), wanted, self._quoted):
            if not self._settled:
                self._settle(list(row))
            if labelled is None:  # a test file often comes without its labels
                labelled = bool(self._labels) and (not self._finds_label or self._labels[0] in row)
                if self._finds_label and not labelled:
                    unexpected = [name for name in _LABEL_NAMES if name not in row]
            if late := [name for name in unexpected if name in row]:  # as rows of JSON may
                raise DataError(
                    f"{path}, row {number} has a '{late[0]}', but the first row has none. Give "
                    "every row one, or give label=null to use none."
                )
            try:
                texts = [_text(row, column) for column in self._text]
                inputs, amounts = texts or _numbers(row, self._features, self._decimal), None
                if labelled and self._has_classes:
                    if (label := _label(row, self._labels[0])) not in codes:
                        self.classes.note(label, f"{path}, row {number}")
                    coded.append(codes.setdefault(label, len(codes)))
                elif labelled:
                    amounts = _numbers(row, self._labels, self._decimal)
            except ValueError as error:
                raise DataError(f"{path}, row {number}: {error}") from None
            yield number, [inputs, amounts], sum(map(len, texts))

    def __call__(self, name: str) -> _Rows:
        path, codes, coded = Path(name).expanduser(), dict[str, int](), array("i")
        rows = _Rows(path, self._records(path, codes, coded), _sample)
        self.classes.close()
        targets = np.array(list(map(self.classes.index, codes)), np.int64)[np.asarray(coded)]
        self.notes += unlabelled_notes(path, targets)
        if (targets != IGNORED).any():
            rows.targets = targets
        return rows


def table(
    train: str,
    validation: str | float | None = 0.05,
    test: str | None = None,
    text: Columns = None,
    features: Sequence[str] | None = None,
    label: Columns = "auto",
    classes: Sequence[str] | None = None,
    task: str | BaseTask = "auto",
    decimal: str = ".",
    encoding: str = "utf-8",
    quoted: bool | None = None,
) -> Splits:
    """Reads CSV, TSV, JSON Lines or Parquet files. Every row is checked before training.

    Args:
        text: The column of text, or two for pairs. By default, `text` if there is one.
        features: The columns of numbers. By default, all but the label.
        label: Its column, or several for numbers; None for no labels. By default, `label` or
            `labels` if there is one. An empty cell, NA or -100 is a sample without a class.
        classes: Their names in the teacher's order. By default, whole numbers stand for
            themselves, and names are sorted.
        quoted: Whether quotes work as in CSV, or are text. By default they work so, except in a
            TSV file that breaks CSV's rules.
    """
    if decimal not in (".", ",") or len(_names(text)) > 2 or (text and features):
        raise InputError("Give text= (one or two columns) or features=, and decimal='.' or ','.")
    reader = _TableReader(
        text=text,
        features=features,
        label=label,
        classes=classes,
        label_kind=as_task(task).label_kind,
        decimal=decimal,
        encoding=encoding,
        quoted=quoted,
    )
    datasets = read_splits(reader, train, validation, test)
    names = reader.classes.names or None
    return Splits(**datasets, classes=names, task=task, notes=tuple(reader.notes))


def _lines(name: str, encoding: str) -> Spool:
    file = TextFile(Path(name).expanduser(), encoding)
    lines = enumerate(map(str.strip, file.lines()), 1)
    return Spool(file.path, ((number, line, len(line)) for number, line in lines if line), str)


def text_lines(
    train: str,
    validation: str | float | None = 0.05,
    test: str | None = None,
    task: str | BaseTask = "language_model",
    encoding: str = "utf-8",
) -> Splits:
    """Reads each line that is not empty as a sample. With `task="auto"` it has no labels."""
    read = partial(_lines, encoding=encoding)
    return Splits(**read_splits(read, train, validation, test), task=task)
