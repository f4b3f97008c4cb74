"""The store's file: an SQLite database, which any number of processes may share or be killed over.

Format 1 has one table, `entries`: a `key`, the `teacher` and the `writer` that it came from, and
the `data`, a safetensors blob, with its `checksum`. The version is SQLite's `user_version`.
"""

import shutil
import sqlite3
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from distill.errors import InputError
from distill.schedules import is_number

VERSION = 1
GIGABYTES = 8.0
_APPLICATION = int.from_bytes(b"dstl")
# Seconds to wait for another process's write.
_LOCK_TIMEOUT = 60


class SqliteStore:
    """A table of entries in an SQLite file. Without a path, the file is a temporary one."""

    def __init__(self, path: str | Path | None = None, gigabytes: float | None = None) -> None:
        if gigabytes is not None and not (is_number(gigabytes) and gigabytes > 0):
            raise InputError(
                f"A store's limit is a positive number of gigabytes, not {gigabytes!r}."
            )
        self.path = None if path is None else Path(path).expanduser().absolute()
        self._gigabytes, self.writer = gigabytes, uuid.uuid4().bytes
        self._connection: sqlite3.Connection | None = None
        self._teachers: set[bytes] = set()
        self.is_full = False
        # Why the file cannot be used, where its folder is to blame.
        self.failure: str | None = None
        if self.path is not None:
            self._open_or_give_up(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return SqliteStore, (self.path, self._gigabytes)

    def _open_or_give_up(self, path: Path) -> None:
        """Raise if the path is wrong. Only warn of a folder without locks, room or rights."""
        try:
            self._open()
        except (sqlite3.Error, OSError) as error:
            is_wrong_file = type(error) is sqlite3.DatabaseError or path.is_dir()
            if is_wrong_file or not path.parent.is_dir():
                raise InputError(f"Cannot use '{path}' as a teacher store: {error}.") from error
            self.failure = f"SQLite cannot use '{path}': {error}"
            warnings.warn(
                f"The run goes on without the teacher's store, since {self.failure}. A store needs "
                "a folder with file locks that can be written to, such as one on a local disk.",
                stacklevel=5,
            )

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            connection = sqlite3.connect(
                self.path or "", timeout=_LOCK_TIMEOUT, check_same_thread=False
            )
            weakref.finalize(self, connection.close)
            self._prepare(connection)
            self._connection = connection
        return self._connection

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _prepare(self, connection: sqlite3.Connection) -> None:
        """Create the table or check its format, and set the limit on the file's size."""

        def read(name: str) -> int:
            return int(connection.execute(f"PRAGMA {name}").fetchone()[0])

        # Without waiting for the disk, a kill loses nothing, and a power cut spoils checksums.
        connection.executescript("PRAGMA page_size = 16384; PRAGMA synchronous = OFF;")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if not read("schema_version") and not read("application_id"):
                columns = (
                    "key BLOB PRIMARY KEY, teacher BLOB, writer BLOB, checksum BLOB, data BLOB"
                )
                connection.execute(f"CREATE TABLE entries ({columns})")
                connection.execute(f"PRAGMA application_id = {_APPLICATION}")
                connection.execute(f"PRAGMA user_version = {VERSION}")
        if read("application_id") != _APPLICATION:
            raise sqlite3.DatabaseError("it is another program's database")
        if read("user_version") != VERSION:
            raise sqlite3.DatabaseError(
                f"its format {read('user_version')} is from a newer distill"
            )
        page = read("page_size")
        free = shutil.disk_usage(self.path.parent if self.path else tempfile.gettempdir()).free
        # Checkpoints need room too.
        usual = min(GIGABYTES * 1e9, read("page_count") * page + free / 2)
        limit = int(usual if self._gigabytes is None else self._gigabytes * 1e9)
        connection.execute(f"PRAGMA max_page_count = {max(limit // page, 1)}")
        connection.execute(f"PRAGMA mmap_size = {limit}")

    def get(self, teacher: bytes, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """The data by key, less what is missing or damaged. It locks the file once for all."""
        self._teachers.add(teacher)
        query = "SELECT key, checksum, data FROM entries WHERE key = ?"
        with self._open() as connection:
            connection.execute("BEGIN")
            rows = [row for key in keys for row in connection.execute(query, (key,)).fetchall()]
        return {
            key: data for key, checksum, data in rows if checksum == xxhash.xxh3_64_digest(data)
        }

    def put(self, teacher: bytes, entries: Mapping[bytes, bytes]) -> None:
        """Write all or none. At the limit, other teachers' entries go, and then no more come."""
        self._teachers.add(teacher)
        digest = xxhash.xxh3_64_digest
        rows = [(key, teacher, self.writer, digest(data), data) for key, data in entries.items()]
        while not self.is_full:
            try:
                with self._open() as connection:
                    connection.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", rows)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                    raise
                self.is_full = not self._delete_others()

    def _delete_others(self) -> int:
        """Drop the entries of the teachers that this process has not used. Returns their number."""
        used = list(self._teachers)
        query = f"DELETE FROM entries WHERE teacher NOT IN ({', '.join('?' * len(used))})"
        with self._open() as connection:
            return connection.execute(query, used).rowcount
