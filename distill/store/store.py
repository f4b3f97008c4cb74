"""One teacher's store: when it is used, and how a batch is served from it."""

import sqlite3
import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors.torch import load, save
from torch import Tensor

from distill.errors import InputError
from distill.graph import guards, hooks, modes
from distill.graph.arguments import Arguments
from distill.graph.passes.drop_dead_ops import drop_dead_ops
from distill.graph.program import Program
from distill.graph.record import distinct_tensors
from distill.graph.speedups import Thresholds, microseconds
from distill.graph.teacher import CHECK_EVERY, Teacher
from distill.graph.tracker import is_ordinary
from distill.store import identity
from distill.store.forms import Form, unpacked
from distill.store.rows import Split, Values, find_split
from distill.store.shelf import Shelf

# Unasked, a store starts at once if the teacher takes this many times as long as storing does.
# It then stops after so many bytes without a hit, and waits for an input that it has seen.
_CHEAP, _ON_TRIAL = 50, 2**28
_MOST_REMEMBERED = 2**17
# A teacher that changes this often between two hits is being trained or averaged.
_MOST_CHANGES = 3


class Use(NamedTuple):
    """How the losses read one value."""

    # The mask that all of them apply to it, if there is one.
    mask: Tensor | None
    is_logits: bool


@dataclass
class _Wanted:
    """What is known about one set of values."""

    guess: Split
    # The teacher's time over the store's.
    gain: float
    # Whether a sample's values might depend on it alone; and how a batch splits, once tried.
    by_sample: bool
    split: Split | None = None


class Store:
    def __init__(
        self, teacher: Teacher, shelf: Shelf, form: Form, told: bool, worth_it: bool = False
    ) -> None:
        """`told` says that inputs will repeat. With `worth_it`, even a quick teacher is stored."""
        self._arguments = teacher, shelf, form, told, worth_it
        self._teacher, self.shelf, self._form, self._told, self._worth_it = self._arguments
        # How many samples were served, and how many the teacher ran on while the store was on.
        self.hits = self.misses = 0
        self.state, self._repeats = "has not been used", told
        self._program: Program | None = None
        self._wanted: dict[Any, _Wanted] = {}
        self._seen: set[bytes] = set()
        self._trusted = {shelf.writer}
        self._salt = self._identity = b""
        self._written = self._changes = self._served = self._faults = 0
        self._ended = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, self._arguments

    def __repr__(self) -> str:
        counts = f", {self.hits:,} hits and {self.misses:,} misses" * bool(self.hits + self.misses)
        return self.state + counts + ", and is full" * self.shelf.is_full

    def close(self) -> None:
        self.shelf.close()
        self.state, self._ended = "is closed", True

    def _end(self, reason: str) -> None:
        self.state, self._ended = f"is off, since {reason}", True

    def _prepare(self, arguments: Arguments, uses: Mapping[str, Use]) -> _Wanted | None:
        """None if this call cannot be served."""
        teacher, tensors = self._teacher, distinct_tensors(arguments)
        if teacher.fickle:
            self._end(teacher.fickle)
        if self._ended or guards.unguardable(arguments) or any(x.is_meta for x in tensors):
            return None
        key = tuple((name, use.mask is not None, use.is_logits) for name, use in uses.items())
        if key not in self._wanted:
            ops = drop_dead_ops(teacher.program, teacher.resolve(list(uses))[0]).ops
            variables = {x: own for x in uses if (own := teacher.names.variable(x)) is not None}
            if any(op.random for op in ops):
                self._end("the teacher draws random numbers")
                return None
            size = sum(abs(x.shape.numel()) * x.dtype.itemsize for x in variables.values())
            cost = 500 + (size + sum(x.nbytes for x in tensors)) / 1000
            axes = {name: max(x.layout.axes.find("b"), 0) for name, x in variables.items()}
            self._wanted[key] = _Wanted(
                Split.guess(arguments, teacher.names.batch_axis, axes),
                microseconds(ops) / cost,
                not identity.decides_by_values(teacher.program, ops) and len(axes) == len(uses),
            )
        return self._wanted[key]

    def _is_on(self, wanted: _Wanted, arguments: Arguments) -> bool:
        if wanted.gain < Thresholds.storing and not self._worth_it:
            self.state = "is off, since the teacher is quicker"
            return False
        if not (self._repeats or self.hits):
            fits = wanted.by_sample and wanted.guess.count(distinct_tensors(arguments))
            keys = (wanted.guess if fits and wanted.split != Split() else Split()).keys(
                b"", arguments
            )
            self._repeats = not self._seen.isdisjoint(keys)
            self._seen.update(keys if len(self._seen) < _MOST_REMEMBERED else ())
        on = self._repeats or self.hits or (wanted.gain >= _CHEAP and self._written < _ON_TRIAL)
        self.state = "is on" if on else "waits for an input to repeat"
        return bool(on)

    def _identify(self) -> bool:
        """Bring the teacher's identity up to date. False if it cannot be told just now."""
        teacher = self._teacher
        with modes.frozen(teacher.module):
            if self._program is None or not self._program.holds():
                if not teacher.program.holds() or hooks.user_hook(teacher.module):
                    return False
                # What changed may be a global, which the identity of its code would not show.
                changed = uuid.uuid4().bytes * (self._program is not None)
                self._program, self._salt = (
                    teacher.program,
                    identity.of_code(teacher.module) + changed,
                )
                self._weights = identity.weights_of(teacher.module, teacher.program)
            if hooks.has_global_hooks() or not all(map(is_ordinary, self._weights)):
                return False
        before = self._identity
        self._identity = xxhash.xxh3_128_digest(self._salt + identity.of_moment(self._weights))
        self._changes += before not in (b"", self._identity)
        if self._changes > _MOST_CHANGES:
            self._end("the teacher keeps changing")
        return not self._ended

    def _live(self, arguments: Arguments, names: Sequence[str], once: bool = False) -> Any:
        return self._teacher.run(arguments, names, once=once)[1]

    def _blobs(
        self, split: Split, values: Values, uses: Mapping[str, Use], lengths: Sequence[Any]
    ) -> list[bytes]:
        parts = {
            (name, part): tensor.cpu()
            for name, value in values.items()
            for part, tensor in self._form.packed(value, uses[name].is_logits).items()
        }
        layout = torch.contiguous_format
        return [
            save(
                {
                    f"{name} {part}": split.part(name, x, row, length).clone(memory_format=layout)
                    for (name, part), x in parts.items()
                }
            )
            for row, length in enumerate(lengths)
        ]

    def _values(self, split: Split, blobs: Sequence[bytes], arguments: Arguments) -> Values:
        rows, tensors, parts = (
            list(map(load, blobs)),
            distinct_tensors(arguments),
            dict[str, Values](),
        )
        device = next(iter(self._weights or tensors)).device
        for key in rows[0]:
            name, _, part = key.rpartition(" ")
            whole = split.joined(name, [row[key] for row in rows], tensors)
            parts.setdefault(name, {})[part] = whole.to(device, non_blocking=device.type == "cuda")
        return {name: unpacked(own) for name, own in parts.items()}

    def _computed(
        self, split: Split, arguments: Arguments, uses: Mapping[str, Use], rows: Sequence[int]
    ) -> list[bytes]:
        own = split.taken(arguments, rows)
        lengths = split.lengths(distinct_tensors(own))
        return self._blobs(split, self._live(own, list(uses), once=True), uses, lengths)

    def _holds_up(
        self,
        split: Split,
        arguments: Arguments,
        uses: Mapping[str, Use],
        found: Mapping[int, tuple[bytes, bytes]],
    ) -> bool:
        """Run the teacher on a few hits: now and then, and on the first from each other process."""
        self._served += 1
        strangers = {
            writer: row for row, (writer, _) in found.items() if writer not in self._trusted
        }
        if not strangers and self._served % CHECK_EVERY != 1:
            return True
        rows = list(dict.fromkeys([*strangers.values(), min(found), max(found)]))
        own = split.taken(arguments, rows)
        blobs = [found[row][1] for row in rows], self._computed(split, arguments, uses, rows)
        kept, live = (self._values(split, each, own) for each in blobs)
        if self._form.is_lossy:  # a last digit can change a rounding, or which logits are kept
            errors = (
                (kept[x] - live[x]).float().nan_to_num(0).norm()
                / live[x].float().nan_to_num(0, 0, 0).norm()
                for x in live
            )
            agrees = not any(error > 0.05 for error in errors)
        else:
            agrees = all(guards.agree(kept[name], live[name]) for name in live)
        self._trusted.update(strangers if agrees else ())
        return agrees

    def _serve(
        self, split: Split, arguments: Arguments, uses: Mapping[str, Use], values: Any
    ) -> Values:
        """`values` are the teacher's own for this batch, if it has run already."""
        salt = (
            self._identity
            + repr(
                (
                    [(x, use.is_logits) for x, use in uses.items()],
                    self._form,
                    sorted(split.padded_values),
                )
            ).encode()
        )
        keys = split.keys(salt, arguments)
        found = {row: entry for row, key in enumerate(keys) if (entry := self.shelf.get(key))}
        if found and not self._holds_up(split, arguments, uses, found):
            self.shelf.forget(self._identity)
            found, self._faults = {}, self._faults + 1
            warnings.warn(
                "Stored values differ from the teacher's own, so they are dropped. It depends on "
                "something besides its weights and one sample's input.",
                stacklevel=2,
            )
            if self._faults > 1:
                self._end("its values did not hold up")
        missing = [row for row in range(len(keys)) if row not in found]
        self.hits, self.misses = self.hits + len(found), self.misses + len(missing)
        self._changes *= not found
        blobs = {row: blob for row, (_, blob) in found.items()}
        if not found:
            values = values or self._live(arguments, list(uses))
            if not all(isinstance(x, Tensor) for x in values.values()) or (
                self.shelf.is_full and not self._form.is_lossy
            ):
                return values  # type: ignore[no-any-return]
            lengths = split.lengths(distinct_tensors(arguments))
            blobs = dict(enumerate(self._blobs(split, values, uses, lengths)))
        elif missing:
            blobs.update(zip(missing, self._computed(split, arguments, uses, missing), strict=True))
        if missing:
            self.shelf.put(self._identity, {keys[row]: blobs[row] for row in missing})
            self._written += sum(len(blobs[row]) for row in missing)
        if not found and not self._form.is_lossy:
            return values  # type: ignore[no-any-return]
        return self._values(split, [blobs[row] for row in range(len(keys))], arguments)

    def run(self, arguments: Arguments, uses: Mapping[str, Use]) -> dict[str, Any]:
        """The teacher's values of these names."""
        wanted, names, values = self._prepare(arguments, uses), list(uses), None
        if wanted is None or not self._is_on(wanted, arguments) or not self._identify():
            return self._live(arguments, names)  # type: ignore[no-any-return]
        count = wanted.guess.count(distinct_tensors(arguments)) if wanted.by_sample else None
        if wanted.split is None and count and count > 1:
            values = self._live(arguments, names)
            mask = next((use.mask for use in uses.values() if use.mask is not None), None)
            masked = {name for name, use in uses.items() if use.mask is mask}
            wanted.split = find_split(
                wanted.guess,
                arguments,
                values,
                mask,
                masked,
                lambda own: self._live(own, names, True),
            )
        split = (
            wanted.split
            if wanted.split and wanted.split.count(distinct_tensors(arguments))
            else Split()
        )
        try:
            return self._serve(split, arguments, uses, values)
        except (sqlite3.Error, InputError) as error:
            warnings.warn(f"The teacher's store is off from now on: {error}", stacklevel=2)
            self._end(str(error))
        return values or self._live(arguments, names)  # type: ignore[no-any-return]
