"""The lines of a text file, and the rows of CSV, TSV, JSON Lines and Parquet files."""

import csv
import json
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from distill.data.labels import plain
from distill.errors import DataError, InputError
from distill.optional import require

# A row's number, and its cells by their columns' plain names.
Row = tuple[int, dict[str, Any]]
# The cell of a column that a row ends before, as opposed to an empty one.
ABSENT = object()
_USUAL_COLUMNS = frozenset(["text", "label", "labels", "prompt", "question"])
_LINES_ABOVE_HEADER = 50
_LONGEST_LINE = 2**24
# A row, with its cells run together, that has only this word and numbers.
_TOTALS = re.compile(r"\s*(?:grand )?(?:totals?|sum)\b[\W\d]*", re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class TextFile:
    """A text file, read a line at a time. Lines end in `\\n`, however they were saved."""

    path: Path
    encoding: str

    def pieces(self, size: int) -> Iterator[str]:
        """The lines, with any that has over `size` characters in several pieces."""
        try:
            with self.path.open(encoding=self.encoding) as file:
                yield file.readline(size).removeprefix("\N{BYTE ORDER MARK}")
                yield from iter(partial(file.readline, size), "")
        except UnicodeError:
            raise DataError(
                f"{self.path} is not {self.encoding} text. Save it as UTF-8, or give its encoding, "
                "such as encoding='cp1252' or encoding='utf-16'."
            ) from None
        except (LookupError, TypeError):
            raise InputError(
                f"encoding is a name such as utf-8 or cp1252, not {self.encoding!r}."
            ) from None
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from None

    def lines(self) -> Iterator[str]:
        """The whole lines. One that is too long to be a sample is refused."""
        for number, line in enumerate(self.pieces(_LONGEST_LINE + 2), 1):
            if len(line) > _LONGEST_LINE:
                raise DataError(
                    f"{self.path}, line {number} has over {_LONGEST_LINE:,} characters. Put each "
                    "sample on a line of its own, or read running text with data=packed_text."
                )
            yield line


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _as_header(number: int, line: str, separators: str) -> _Header:
    """A line, split by whichever separator gives the most cells."""
    ways = {x: next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in separators}
    separator = max(ways, key=lambda x: len(ways[x]))
    return _Header(number, separator, list(map(plain, ways[separator])))


def _header(file: TextFile, wanted: Sequence[str]) -> _Header:
    """The line that names the columns, below any title."""
    separators = "\t,;|" if file.path.suffix.lower() == ".tsv" else ",\t;|"
    top = enumerate(islice(file.lines(), _LINES_ABOVE_HEADER), 1)
    lines = [_as_header(number, x, separators) for number, x in top if x.strip(separators + " \n")]
    if wanted:
        headers = [line for line in lines if set(wanted) <= set(line.names)]
    else:
        # By the usual names. Else it is the first line as full as the rows are, or with only
        # its first cell empty, as pandas leaves it.
        usual = statistics.mode([sum(map(bool, line.names)) for line in reversed(lines)] or [0])
        full = [
            x for x in lines if usual in (sum(map(bool, x.names)), 1 + sum(map(bool, x.names[1:])))
        ]
        named = [line for line in lines if _USUAL_COLUMNS.intersection(line.names)]
        headers = named or [x for x in full[:1] if re.search(r"[^\W\de]", "".join(x.names))]
    if not headers:
        which = f"the columns {list(wanted)}" if wanted else "its columns' names"
        first = [name[:40] for name in lines[0].names[:12]] if lines else "nothing"
        raise DataError(f"{file.path} has no header with {which}. It starts with {first}.")
    return headers[0]


@lru_cache(maxsize=16)
def _plain_names(names: tuple[str, ...]) -> list[str]:
    return list(map(plain, names))


def _require_distinct(names: list[str], where: str) -> None:
    if len(set(names)) < len(names):
        twice = statistics.mode(names)
        raise DataError(f"{where} has the column '{twice}' twice, if case is ignored. Rename one.")


def _by_plain_name(cells: dict[str, Any], where: str) -> dict[str, Any]:
    names = _plain_names(tuple(cells))
    _require_distinct(names, where)
    return dict(zip(names, cells.values(), strict=True))


class _StrayQuote(DataError):
    """A file breaks CSV's rules for quotes."""


def _csv_records(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, by CSV's rules for quotes, with its first line."""
    lines, padded = islice(file.lines(), header.line, None), header.separator != "\t"
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=padded, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise _StrayQuote(f"{file.path}, line {number}: {error}. Look for a stray quote.") from None


def _tsv_is_quoted(file: TextFile, header: _Header) -> bool:
    """Whether a TSV file quotes as spreadsheets and pandas do. Many corpora have quotes as text.

    It is refused if a quoted cell would join lines that are whole rows as they stand.
    """
    width, doubtful = len(header.names), None
    try:
        for number, cells in _csv_records(file, header):
            if doubtful is None and "\n" in (row := "\t".join(cells)):
                ends = row.partition("\n")[0], row.rpartition("\n")[2]
                if all(x.count("\t") >= width - 1 and not x.startswith("\t") for x in ends):
                    doubtful = number
    except _StrayQuote:
        return False
    if doubtful is not None:
        raise DataError(
            f"{file.path}, line {doubtful} has a quote that may be text, or may open a cell of "
            "several lines. Give quoted=False if each line is a row, or else quoted=True."
        )
    return True


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell


def _records(
    file: TextFile, header: _Header, quoted: bool | None
) -> Iterable[tuple[int, list[str]]]:
    if quoted or (quoted is None and (header.separator != "\t" or _tsv_is_quoted(file, header))):
        return _csv_records(file, header)
    lines = islice(file.lines(), header.line, None)
    rows = (line.removesuffix("\n").split(header.separator) for line in lines)
    if quoted is None:  # quotes round a whole cell are still no part of it
        rows = (list(map(_unquoted, cells)) for cells in rows)
    return enumerate(rows, header.line + 1)


def _delimited(file: TextFile, wanted: Sequence[str], quoted: bool | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    header = _header(file, wanted)
    names = header.names
    _require_distinct(list(filter(None, names)), f"{file.path}, line {header.line}")
    last, first_totals = header.line, None
    for number, cells in _records(file, header, quoted):
        if not (joined := " ".join(cells)).strip():
            continue
        if len(cells) == len(names) and all(map(str.__eq__, map(plain, cells), names)):
            continue  # the header again, where files were joined
        if "".join(cells[len(names) :]).strip():
            raise DataError(
                f"{file.path}, line {number} has {len(cells)} cells, but the header has "
                f"{len(names)}. Put quotes around a cell that holds {header.separator!r}."
            )
        row = dict(zip(names, cells + [ABSENT] * (len(names) - len(cells)), strict=False))
        row.pop("", None)
        last = number
        if first_totals is None and _TOTALS.fullmatch(joined):
            first_totals = number
        yield number, row
    if last == first_totals:  # where other rows are like it, the word is a class or a text
        raise DataError(
            f"{file.path}, line {last} looks like a row of totals. Delete it; or, if it is a "
            "sample, move it above another row."
        )


def _json_lines(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            try:
                cells = json.loads(line)
            except (ValueError, RecursionError):
                cells = None
            if not isinstance(cells, dict):
                raise DataError(
                    f"{file.path}, line {number} is not one JSON object. JSON Lines has one on "
                    "each line, with no commas between them and no array around them."
                )
            yield number, _by_plain_name(cells, f"{file.path}, line {number}")


def _parquet(path: Path) -> Iterator[Row]:
    parquet = require("pyarrow.parquet")
    try:
        parts = parquet.ParquetFile(path).iter_batches(1024)
        for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
            cells = {name: cell for name, cell in row.items() if not name.startswith("__index_")}
            yield number, _by_plain_name(cells, str(path))
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from None


def rows_of(file: TextFile, wanted: Sequence[str], quoted: bool | None) -> Iterator[Row]:
    """A table's rows, in the format that its suffix tells.

    `wanted` are plain names that the header must have. `quoted` says whether CSV's rules for
    quotes hold. By default they do, except in a TSV file that breaks them.
    """
    if not isinstance(quoted, bool | None):
        raise InputError(f"quoted is true, false or null, not {quoted!r}.")
    suffix = file.path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_lines(file)
    if suffix in (".parquet", ".pq"):
        return _parquet(file.path)
    return _delimited(file, wanted, quoted)
