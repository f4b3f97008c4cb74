"""Put a batch's values on the shelf as entries, and make a batch's values from entries."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import xxhash
from safetensors.torch import load, save

from distill.store.forms import Form, unpacked
from distill.store.proof import Keys
from distill.store.rows import Values
from distill.store.sqlite import SqliteStore


class Server:
    """Reads and writes the entries for one set of values, in one form."""

    def __init__(self, shelf: SqliteStore, form: Form, logits: Mapping[str, bool]) -> None:
        """`logits` has each value's name, and whether it is logits."""
        self._shelf, self._form, self._logits = shelf, form, logits
        self._salt = repr((list(logits.items()), form)).encode()

    def _key(self, entry: bytes) -> bytes:
        return xxhash.xxh3_128_digest(entry + self._salt)

    def get(self, keys: Keys) -> dict[bytes, bytes]:
        """Those of the entries that are on the shelf."""
        found = {entry: self._shelf.get(keys.teacher, self._key(entry)) for entry in keys.entries}
        return {entry: data for entry, data in found.items() if data is not None}

    def put(self, keys: Keys, values: Values, known: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        """Keep the entries that are not `known`, and return them."""
        parts = {
            (name, part): tensor.cpu()
            for name, value in values.items()
            for part, tensor in self._form.packed(value, self._logits[name]).items()
        }

        def data(row: int, length: int | None) -> bytes:
            pieces = {f"{n} {p}": keys.split.part(n, x, row, length) for (n, p), x in parts.items()}
            return save(
                {k: x.clone(memory_format=torch.contiguous_format) for k, x in pieces.items()}
            )

        rows = enumerate(zip(keys.entries, keys.lengths, strict=True))
        fresh = {entry: data(row, length) for row, (entry, length) in rows if entry not in known}
        self._shelf.put(keys.teacher, {self._key(entry): x for entry, x in fresh.items()})
        return fresh

    @staticmethod
    def values(keys: Keys, entries: Sequence[bytes], device: torch.device) -> Values:
        rows, parts = list(map(load, entries)), defaultdict[str, Values](dict)
        for key in rows[0]:
            name, _, part = key.rpartition(" ")
            whole = keys.split.joined(name, [row[key] for row in rows])
            parts[name][part] = whole.to(device, non_blocking=device.type == "cuda")
        return {name: unpacked(pieces) for name, pieces in parts.items()}
