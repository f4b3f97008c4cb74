"""Write a batch's values to the database as entries, and make a batch's values from entries."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import xxhash
from safetensors.torch import load, save

from distill.graph import to_host
from distill.store.compression import Compression, unpacked
from distill.store.proof import BatchKeys
from distill.store.rows import Values
from distill.store.sqlite import SqliteStore


class EntryTable:
    """Reads and writes the entries for one set of values, under one compression."""

    def __init__(
        self, database: SqliteStore, form: Compression, logits: Mapping[str, bool]
    ) -> None:
        """`logits` has each value's name, and whether it is logits."""
        self._database, self._form, self._logits = database, form, logits
        self._salt = repr((list(logits.items()), form)).encode()

    def _key(self, entry: bytes) -> bytes:
        return xxhash.xxh3_128_digest(entry + self._salt)

    def get(self, keys: BatchKeys) -> dict[bytes, bytes]:
        """The data of those of a batch's entries that are in the database."""
        by_key = {self._key(entry): entry for entry in keys.entries}
        return {by_key[key]: data for key, data in self._database.get(keys.teacher, by_key).items()}

    def put(
        self, keys: BatchKeys, values: Values, known: Mapping[bytes, bytes]
    ) -> dict[bytes, bytes]:
        """Keep the entries that are not `known`, and return them."""
        packed = {
            (name, part): tensor
            for name, value in values.items()
            for part, tensor in self._form.packed(value, self._logits[name]).items()
        }
        parts = dict(zip(packed, to_host(list(packed.values())), strict=True))

        def data(row: int, length: int | None) -> bytes:
            pieces = {}
            for (name, part), tensor in parts.items():
                piece = keys.split.part(name, tensor, row, length)
                pieces[f"{name} {part}"] = piece.clone(memory_format=torch.contiguous_format)
            return save(pieces)

        rows = enumerate(zip(keys.entries, keys.lengths, strict=True))
        fresh = {entry: data(row, length) for row, (entry, length) in rows if entry not in known}
        self._database.put(keys.teacher, {self._key(entry): x for entry, x in fresh.items()})
        return fresh

    @staticmethod
    def values(keys: BatchKeys, entries: Sequence[bytes], device: torch.device) -> Values:
        """A batch's values on `device`, from the data of all its entries."""
        rows, parts = list(map(load, entries)), defaultdict[str, Values](dict)
        for key in rows[0]:
            name, _, part = key.rpartition(" ")
            parts[name][part] = keys.split.joined(name, [row[key] for row in rows])
        return {name: unpacked(pieces, device) for name, pieces in parts.items()}
