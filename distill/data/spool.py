"""Checked samples kept in a temporary file, so that a large table needs little memory."""

import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from distill.errors import DataError


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        os.unlink(path)


class Spool:
    """Holds 20 bytes a sample in memory."""

    def __init__(
        self, source: Path, records: Iterable[tuple[int, Any, int]], finish: Callable[[Any], Any]
    ) -> None:
        """Each record has its line, its JSON value and its length. `finish` makes it a sample."""
        self._source, self._finish = source, finish
        self._offsets, self._lines, lengths = array("q", [0]), array("q"), array("i")
        handle, self._path = tempfile.mkstemp(prefix="distill-")
        weakref.finalize(self, _remove, self._path, os.getpid())
        with open(handle, "wb") as file:
            for line, value, length in records:
                self._offsets.append(self._offsets[-1] + file.write(json.dumps(value).encode()))
                self._lines.append(line)
                lengths.append(length)
        if not lengths:
            raise DataError(f"{source} has no samples.")
        if min(lengths) != max(lengths):
            self.lengths = lengths

    def __len__(self) -> int:
        return len(self._lines)

    def where(self, index: int) -> str:
        return f"{self._source}, row {self._lines[index]}"

    def __getitem__(self, index: int) -> Any:
        start, end = self._offsets[index], self._offsets[index + 1]
        with open(self._path, "rb", buffering=0) as file:
            file.seek(start)
            return self._finish(json.loads(file.read(end - start)))
