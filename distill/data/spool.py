"""Checked samples kept in a temporary file, so that a large table needs little memory."""

import json
import mmap
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import xxhash

from distill.errors import DataError, WriteError

# A sample's row in its file, its value in JSON's types, and its length.
Record = tuple[int, Any, int]


class _UnnamedFile:
    """A temporary file, mapped for reading.

    It has no name in any folder, so it goes with the last process that has it open, however that
    ends. A process that is spawned inherits it, and any other pickle holds its bytes.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.contents = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Callable[[Any], "_UnnamedFile"], tuple[object]]:
        if os.name == "posix" and context.get_spawning_popen() is not None:
            return _inherit, (reduction.DupFd(self._descriptor),)
        return _write, ([self.contents[:]],)


def _inherit(duplicate: Any) -> _UnnamedFile:
    return _UnnamedFile(duplicate.detach())


def _write(chunks: Iterable[bytes]) -> _UnnamedFile:
    try:
        with tempfile.TemporaryFile(prefix="distill-") as file:
            file.writelines(chunks)
            file.flush()
            return _UnnamedFile(os.dup(file.fileno()))
    except OSError as error:
        raise WriteError(
            f"Cannot keep the samples in the temporary folder: {error}. Set TMPDIR to another."
        ) from error


class Spool:
    """An indexed data set in a temporary file. It holds 20 bytes a sample in memory."""

    def __init__(
        self, source: Path, records: Iterable[Record], finish: Callable[[Any], Any]
    ) -> None:
        """Writes the records of the file `source`. `finish` makes a sample of a record's value."""
        self._path, self._finish = source, finish
        self._offsets, self._rows = array("q", [0]), array("q")
        lengths, hasher = array("i"), xxhash.xxh3_128()

        def encoded() -> Iterable[bytes]:
            for row, value, length in records:
                line = json.dumps(value).encode() + b"\n"
                hasher.update(line)
                self._offsets.append(self._offsets[-1] + len(line))
                self._rows.append(row)
                lengths.append(length)
                yield line
            if not lengths:
                raise DataError(f"{source} has no samples.")

        self._file = _write(encoded())
        self._digest = hasher.hexdigest()
        if min(lengths) != max(lengths):
            self.lengths = lengths

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, index: int) -> str:
        return f"{self._path}, row {self._rows[index]}"

    def fingerprint(self) -> str:
        return self._digest

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        start, end = self._offsets[index], self._offsets[index + 1]
        return self._finish(json.loads(self._file.contents[start:end]))
