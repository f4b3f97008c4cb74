"""The JSON files of pruning: entries with a format, a version and a checksum of their content."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from distill.errors import InputError


def _checksum(entries: Mapping[str, Any]) -> str:
    """A hash that ignores what an editor may change: spacing, the order of keys, 1.0 for 1."""
    content = json.loads(json.dumps(entries), parse_int=float)
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class JsonFormat:
    """One kind of file. A file without a checksum opens too, as the first release wrote none."""

    name: str
    version: int
    # The entries that a file may have.
    keys: Collection[str]
    # For messages: what such a file is called, and what to do with a damaged one.
    title: str
    remedy: str

    def dumps(self, entries: Mapping[str, Any]) -> str:
        content = {"format": self.name, "version": self.version, **entries}
        return json.dumps(content | {"checksum": _checksum(content)}, separators=(",", ":"))

    def damaged(self, path: Path, fault: str) -> InputError:
        return InputError(f"The {self.title} '{path}' is damaged: {fault}. {self.remedy}")

    def read(self, path: Path) -> dict[str, Any]:
        """The file's entries, less its format, version and checksum."""
        try:
            entries = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read the {self.title} '{path}': {error}") from error
        except (ValueError, RecursionError) as error:
            raise self.damaged(path, f"it is cut short, or is not JSON ({error})") from error
        if not isinstance(entries, dict) or entries.get("format") != self.name:
            raise InputError(f"'{path}' is no {self.title}: its format is not '{self.name}'.")
        version = entries.get("version")
        if type(version) is not int or version < self.version:
            raise self.damaged(path, f"its version is {version!r}")
        if version > self.version:
            raise InputError(
                f"'{path}' has format version {version}, but this distill reads {self.version}. "
                "Upgrade it."
            )
        if "checksum" in entries and entries.pop("checksum") != _checksum(entries):
            raise self.damaged(
                path, 'it does not match its "checksum" (if you edited it, delete that entry)'
            )
        del entries["format"], entries["version"]
        if unknown := entries.keys() - self.keys:
            raise self.damaged(path, f"it has an unknown entry {min(unknown)!r}")
        return entries
