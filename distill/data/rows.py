"""The rows of CSV, TSV, JSON Lines and Parquet files, one at a time, each with its line."""

import csv
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from distill.data.labels import plain
from distill.errors import DataError
from distill.optional import require

# A row's number, and its cells by their columns' plain names.
Row = tuple[int, dict[str, Any]]
_LINES_ABOVE_HEADER = 50
_LONGEST_CELL = 2**24


def lines_of(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _split(line: str, marks: str) -> tuple[str, list[str]]:
    """By whichever separator gives the most cells."""
    ways = (next(csv.reader([line], delimiter=x, skipinitialspace=True), []) for x in marks)
    mark, cells = max(zip(marks, ways, strict=True), key=lambda way: len(way[1]))
    return mark, list(map(plain, cells))


def _header(path: Path, wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line that names the columns, below any title: its number, separator and cells."""
    marks = "\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|"
    top = enumerate(islice(lines_of(path), _LINES_ABOVE_HEADER), 1)
    lines = [(number, *_split(line, marks)) for number, line in top if line.strip(marks + " \r\n")]
    if wanted:
        found = [line for line in lines if set(wanted) <= set(line[2])]
    else:
        # By the usual names. Else it is the first line as full as the rows are.
        usual = statistics.mode([sum(map(bool, line[2])) for line in reversed(lines)] or [0])
        full = [x for x in lines if sum(map(bool, x[2])) in (usual, usual - (not x[2][0]))]
        named = [x for x in lines if {"text", "label", "labels"}.intersection(x[2])]
        found = named or [x for x in full[:1] if re.search(r"[^\W\de]", "".join(x[2]))]
    if not found:
        which = f"the columns {list(wanted)}" if wanted else "its columns' names"
        first = lines[0][2][:12] if lines else "nothing"
        raise DataError(f"{path} has no header with {which}. It starts with {first}.")
    return found[0]


def _by_plain_name(cells: Sequence[tuple[str, Any]], where: str) -> dict[str, Any]:
    """A row's cells by their columns' plain names, which must differ."""
    row: dict[str, Any] = {}
    for name, cell in cells:
        if (key := plain(name)) in row:
            raise DataError(
                f"{where} has the column '{key}' twice, if case is ignored. Rename one."
            )
        row[key] = cell
    return row


def _delimited(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    start, mark, names = _header(path, wanted)
    _by_plain_name([(name, None) for name in names if name], f"{path}, line {start}")
    lines = islice(lines_of(path), start, None)
    if mark == "\t":
        records: Iterator[tuple[int, list[str]]] = enumerate(map(_tab_cells, lines), start + 1)
    else:
        records = _records(path, lines, mark, start)
    for number, cells in records:
        if not "".join(cells).strip() or list(map(plain, cells)) == names:
            continue
        if "".join(cells[len(names) :]).strip():
            raise DataError(
                f"{path}, line {number} has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes around a cell that holds {mark!r}."
            )
        cells += [""] * (len(names) - len(cells))
        yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _tab_cells(line: str) -> list[str]:
    """In a TSV file a quote is text, unless a spreadsheet has put it round a whole cell."""
    cells = line.rstrip("\r\n").split("\t")
    return [
        cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell
        for cell in cells
    ]


def _records(
    path: Path, lines: Iterator[str], mark: str, above: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=True)
    number = above + 1
    try:
        for cells in reader:
            yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {number}: {error}. Look for a stray quote.") from None


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines_of(path), 1):
        if line.strip():
            try:
                cells = list(json.loads(line).items())
            except (ValueError, AttributeError, RecursionError):
                raise DataError(f"{path}, line {number} is not one JSON object.") from None
            yield number, _by_plain_name(cells, f"{path}, line {number}")


def _parquet(path: Path) -> Iterator[Row]:
    parquet = require("pyarrow.parquet")
    try:
        parts = parquet.ParquetFile(path).iter_batches(1024)
        for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
            cells = [(key, x) for key, x in row.items() if not key.startswith("__index_")]
            yield number, _by_plain_name(cells, str(path))
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from None


def rows_of(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """The suffix tells the format. `wanted` are plain names that the header must have."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_lines(path)
    return _parquet(path) if suffix in (".parquet", ".pq") else _delimited(path, wanted)
