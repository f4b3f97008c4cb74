"""Serve one batch: its hits from the shelf, and the rest from the teacher."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from safetensors.torch import load, save
from torch import Tensor

from distill.graph.arguments import Arguments
from distill.graph.recording.record import distinct_tensors
from distill.graph.running import guards
from distill.graph.teacher import CHECK_EVERY
from distill.store.forms import Form, unpacked
from distill.store.rows import Split, Values
from distill.store.shelf import Shelf

# How far a lossy value may be from a fresh one: a last digit can change a rounding, or a top-k.
_LOSSY_SLACK = 0.05


@dataclass(frozen=True)
class Order:
    """What a batch asks for."""

    arguments: Arguments
    split: Split
    # Each value's name, and whether it is logits.
    logits: Mapping[str, bool]
    # The teacher's identity and device, and its values for some of the samples.
    identity: bytes
    device: torch.device
    run: Callable[[Arguments], Values]


def _is_near(kept: Tensor, live: Tensor) -> bool:
    error, size = (x.float().nan_to_num(0, 0, 0).norm() for x in (kept - live, live))
    return bool(error <= _LOSSY_SLACK * size)


class Server:
    def __init__(self, shelf: Shelf, form: Form) -> None:
        self._shelf, self._form, self._trusted = shelf, form, {shelf.writer}
        # Samples served and samples computed; bytes written; and checks of hits that failed.
        self.hits = self.misses = self.written = self.faults = 0
        self._batches = 0

    def _blobs(self, order: Order, arguments: Arguments, values: Values) -> list[bytes]:
        parts = {
            (name, part): tensor.cpu()
            for name, value in values.items()
            for part, tensor in self._form.packed(value, order.logits[name]).items()
        }

        def blob(row: int, length: int | None) -> bytes:
            own = {f"{n} {p}": order.split.part(n, x, row, length) for (n, p), x in parts.items()}
            return save({k: x.clone(memory_format=torch.contiguous_format) for k, x in own.items()})

        return [blob(*each) for each in enumerate(order.split.lengths(distinct_tensors(arguments)))]

    def _computed(self, order: Order, rows: Sequence[int]) -> list[bytes]:
        own = order.split.taken(order.arguments, rows)
        return self._blobs(order, own, order.run(own))

    def _values(self, order: Order, arguments: Arguments, blobs: Sequence[bytes]) -> Values:
        rows, tensors = list(map(load, blobs)), distinct_tensors(arguments)
        parts = defaultdict[str, Values](dict)
        for key in rows[0]:
            name, _, part = key.rpartition(" ")
            whole = order.split.joined(name, [row[key] for row in rows], tensors)
            parts[name][part] = whole.to(order.device, non_blocking=order.device.type == "cuda")
        return {name: unpacked(own) for name, own in parts.items()}

    def _holds_up(self, order: Order, found: Mapping[int, tuple[bytes, bytes]]) -> bool:
        """Run the teacher on a few hits: now and then, and on the first from each other process."""
        self._batches += 1
        strangers = {x: row for row, (x, _) in found.items() if x not in self._trusted}
        if not strangers and self._batches % CHECK_EVERY != 1:
            return True
        rows = list(dict.fromkeys([*strangers.values(), min(found), max(found)]))
        own = order.split.taken(order.arguments, rows)
        kept = self._values(order, own, [found[row][1] for row in rows])
        live = self._values(order, own, self._computed(order, rows))
        agree = _is_near if self._form.is_lossy else guards.agree
        holds = all(kept[x].shape == live[x].shape and agree(kept[x], live[x]) for x in live)
        self._trusted.update(strangers if holds else ())
        return holds

    def _hits(self, order: Order, keys: Sequence[bytes]) -> dict[int, bytes]:
        found = {row: entry for row, key in enumerate(keys) if (entry := self._shelf.get(key))}
        if not found or self._holds_up(order, found):
            return {row: blob for row, (_, blob) in found.items()}
        self._shelf.forget(order.identity)
        self.faults += 1
        warnings.warn(
            "Stored values differ from the teacher's own, so they are dropped. It depends on "
            "something besides its weights and one sample's input.",
            stacklevel=2,
        )
        return {}

    def _put(self, order: Order, keys: Sequence[bytes], blobs: Mapping[int, bytes]) -> None:
        self._shelf.put(order.identity, {keys[row]: blob for row, blob in blobs.items()})
        self.written += sum(map(len, blobs.values()))

    def serve(self, order: Order, whole: Callable[[], Values]) -> Values:
        """`whole` gives the teacher's values for all of the batch."""
        wanted = list(order.logits.items()), self._form, sorted(order.split.padded_values)
        keys = order.split.keys(order.identity + repr(wanted).encode(), order.arguments)
        blobs = self._hits(order, keys)
        missing = [row for row in range(len(keys)) if row not in blobs]
        self.hits, self.misses = self.hits + len(blobs), self.misses + len(missing)
        if not blobs:
            values, is_exact = whole(), not self._form.is_lossy
            are_tensors = all(isinstance(x, Tensor) for x in values.values())
            if not are_tensors or (is_exact and self._shelf.is_full):
                return values
            blobs = dict(enumerate(self._blobs(order, order.arguments, values)))
            self._put(order, keys, blobs)
            if is_exact:  # else a miss must be as lossy as a later hit
                return values
        elif missing:
            fresh = dict(zip(missing, self._computed(order, missing), strict=True))
            self._put(order, keys, fresh)
            blobs |= fresh
        return self._values(order, order.arguments, [blobs[row] for row in range(len(keys))])
