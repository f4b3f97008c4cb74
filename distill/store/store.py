"""One teacher's store: whether it is on, and how it answers a batch."""

import math
import sqlite3
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from distill.arguments import Arguments
from distill.errors import DistillError
from distill.graph import Logits, Teacher, Thresholds, distinct_tensors, to_host, why_unguardable
from distill.store.compression import Compression
from distill.store.entries import EntryTable
from distill.store.proof import BatchKeys, PathProof, StoreRequest, sizes_of
from distill.store.proof_cache import ProofCache, why_never_stored
from distill.store.rows import Values, lengths_in, sample_keys, some_samples
from distill.store.sqlite import SqliteStore

# Unasked, a store starts at once on a CPU if the teacher takes this many times as long as
# storing. It then stops after so many bytes without a hit, and waits for an input that it has seen.
_GAIN_TO_START, _TRIAL_BYTES = 50, 2**28
_MAX_REMEMBERED = 2**17
# Looking for repeats waits for an accelerator, so only the first calls do, and then one in so many.
_FIRST_LOOKS, _CALLS_A_LOOK = 4, 32
# A teacher that changes this often between two hits is being trained or averaged.
_MAX_CHANGES = 3


class ValueUse(NamedTuple):
    """The way that the losses read one of the teacher's values."""

    # An input mask outside which none of them does, if there is one.
    mask: Tensor | None
    is_logits: bool
    # For each loss that follows the labels, what makes its mask. It may reach beyond `mask`.
    label_masks: tuple[Callable[[], Tensor], ...] = ()


@dataclass
class _Lookup:
    """One call of the teacher: its inputs, its keys, and the entries that were found for them."""

    arguments: Arguments
    # Runs the teacher, at most once.
    run: Callable[[], Values]
    proof: PathProof
    keys: BatchKeys
    table: EntryTable
    # The entries at hand, by their keys.
    entries: dict[bytes, bytes]

    @property
    def missing(self) -> list[int]:
        return [row for row, key in enumerate(self.keys.entries) if key not in self.entries]


def _request(
    tensors: list[Tensor],
    uses: Mapping[str, ValueUse],
    deferred: Collection[str],
    padding: Tensor | None,
) -> StoreRequest:
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    masks = (*(use.mask for use in uses.values()), padding)
    mask = next((x for x in masks if id(x) in places), None)
    masked = frozenset(name for name, use in uses.items() if mask is not None and use.mask is mask)
    return StoreRequest(tuple(uses), tuple(deferred), places.get(id(mask)), masked)


def _to_keep(values: Values, proof: PathProof) -> Values | None:
    """The values with each head's input in place of its logits. None unless all are tensors."""
    kept = {}
    for name, value in values.items():
        is_deferred = isinstance(value, Logits) and value.is_pending
        if not isinstance(value, Tensor) or is_deferred != (name in proof.heads):
            return None
        kept[name] = (
            value.results.hidden.view(proof.heads[name].shape)
            if isinstance(value, Logits)
            else value
        )
    return kept


class Store:
    """A cache of one teacher's values, for the calls that a recording is proved to cover."""

    def __init__(
        self,
        teacher: Teacher,
        database: SqliteStore,
        compression: Compression,
        inputs_repeat: bool,
        always: bool = False,
    ) -> None:
        """With `always`, even a quick teacher is stored."""
        self._arguments = teacher, database, compression, inputs_repeat, always
        self._teacher, self.database, self._compression, self._always = (
            teacher,
            database,
            compression,
            always,
        )
        self.state, self._repeats, self._ended = "has not been used", inputs_repeat, False
        # The samples that were served, and those that had to be computed while the store was on.
        self.hits = self.misses = 0
        self._proofs, self._written = ProofCache(teacher), 0
        # For each set of values: the teacher's time over the store's.
        self._gains: dict[tuple[str, ...], float] = {}
        self._seen: set[bytes] = set()
        self._calls = 0
        # The last state of the weights under each proof's ops, and how often that has changed.
        self._states: dict[bytes, bytes] = {}
        self._changes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, self._arguments

    def __repr__(self) -> str:
        counts = (
            f", {self.hits:,} hits and {self.misses:,} misses" if self.hits + self.misses else ""
        )
        return self.state + counts + (", and is full" if self.database.is_full else "")

    def close(self) -> None:
        self.database.close()
        self.state, self._ended = "is closed", True

    def is_off_for(self, names: tuple[str, ...]) -> bool:
        """A quick test that it would surely leave these values to the teacher."""
        is_quick = not self._always and self._gains.get(names, math.inf) < Thresholds.storing
        return self._ended or is_quick

    def _end(self, reason: str) -> None:
        self.state, self._ended = f"is off, since {reason}", True

    def _gain(self, tensors: list[Tensor], request: StoreRequest) -> float:
        """The teacher's estimated time for this request, over the store's."""
        teacher, heads = self._teacher, self._teacher.heads(request.deferred)
        kept = [heads[x].hidden if x in heads else teacher.names.variable(x) for x in request.names]
        size = sum(abs(x.shape.numel()) * x.dtype.itemsize for x in kept if x is not None)
        cost = 500 + (size + sum(x.nbytes for x in tensors)) / 1000
        return teacher.microseconds(request.names) / cost

    def _note_repeats(self, tensors: list[Tensor], request: StoreRequest) -> None:
        """Note whether a sample was seen before. A guess at the axes does for starting."""
        tensors = to_host(tensors)
        sizes = sizes_of(tensors, self._teacher.names.batch_axis, request.mask)
        lengths: list[int | None] = [None] * sizes.batch
        if sizes.tokens is not None and request.mask is not None:
            lengths = lengths_in(tensors[request.mask]).tolist()
        keys = sample_keys(b"", tensors, [sizes.guess(x.shape) for x in tensors], lengths)
        self._repeats = not self._seen.isdisjoint(keys)
        self._seen.update(keys if len(self._seen) < _MAX_REMEMBERED else ())

    def _is_on(self, arguments: Arguments, request: StoreRequest) -> bool:
        """Whether to use the store for this call. It also updates `state`."""
        if reason := self._teacher.why_not_replayable or self.database.failure:
            self._end(reason)
        tensors = distinct_tensors(arguments)
        if self._ended or why_unguardable(arguments) or not tensors:
            return False
        if request.names not in self._gains:
            if reason := why_never_stored(self._teacher.program):
                self._end(reason)
                return False
            self._gains[request.names] = self._gain(tensors, request)
        if any(x.is_meta for x in tensors):
            return False
        gain = self._gains[request.names]
        if gain < Thresholds.storing and not self._always:
            self.state = "is off, since the teacher is quicker"
            return False
        on_cpu, self._calls = all(x.is_cpu for x in tensors), self._calls + 1
        looks = on_cpu or self._calls <= _FIRST_LOOKS or self._calls % _CALLS_A_LOOK == 0
        if looks and not self._repeats:
            self._note_repeats(tensors, request)
        is_on_trial = on_cpu and gain >= _GAIN_TO_START and self._written < _TRIAL_BYTES
        is_on = self._repeats or is_on_trial
        self.state = "is on" if is_on else "waits for an input to repeat"
        return is_on

    def _looked_up(
        self,
        proof: PathProof,
        arguments: Arguments,
        run: Callable[[], Values],
        uses: Mapping[str, ValueUse],
    ) -> _Lookup:
        read_padding = [
            (label_mask() & (use.mask == 0)).any()
            for use in uses.values()
            if use.mask is not None
            for label_mask in use.label_masks
        ]
        keys = proof.keys(distinct_tensors(arguments), self._teacher.checksums, read_padding)
        logits = {name: use.is_logits and name not in proof.heads for name, use in uses.items()}
        table = EntryTable(self.database, self._compression, logits)
        return _Lookup(arguments, run, proof, keys, table, table.get(keys))

    def _batch(
        self,
        request: StoreRequest,
        arguments: Arguments,
        run: Callable[[], Values],
        uses: Mapping[str, ValueUse],
        is_made_up: bool = False,
    ) -> _Lookup | None:
        """Look a call up. None unless the teacher's path for these very inputs is known.

        A made-up batch is only recorded, which is undone, since its path might write state.
        """
        for proof in self._proofs.admitting(request, arguments):
            batch = self._looked_up(proof, arguments, run, uses)
            if proof.is_checkable or not batch.missing:  # a whole batch's entry shows its path
                return batch
        followed = None
        if not is_made_up:
            run()
            followed = self._teacher.last_program
        proved = self._proofs.prove(request, arguments, followed, may_record=self._repeats)
        return None if proved is None else self._looked_up(proved, arguments, run, uses)

    def _compute(self, batch: _Lookup) -> dict[bytes, bytes]:
        """Run the teacher, and keep the entries that are missing."""
        values = _to_keep(batch.run(), batch.proof)
        fresh = {} if values is None else batch.table.put(batch.keys, values, batch.entries)
        self._written += sum(map(len, fresh.values()))
        return fresh

    def _compute_missing(
        self, batch: _Lookup, request: StoreRequest, uses: Mapping[str, ValueUse]
    ) -> None:
        """Run the teacher on a smaller batch, if that has the very keys that are missing."""
        missing, count = batch.missing, len(batch.keys.entries)
        size = max(1 << (len(missing) - 1).bit_length(), 2)  # few sizes need few recordings
        tensors = distinct_tensors(batch.arguments)
        if 2 * size > count or not all(x.is_cpu for x in tensors):  # its keys would be another wait
            return
        sizes = sizes_of(tensors, self._teacher.names.batch_axis, None)
        arguments = some_samples(batch.arguments, sizes, (missing * size)[:size])
        run = cache(
            lambda: self._teacher.run(arguments, request.names, request.deferred, once=True)[1]
        )
        try:
            part = self._batch(request, arguments, run, uses, is_made_up=True)
        except DistillError:  # the model refuses such a batch
            return
        if part is not None and set(part.keys.entries) == {batch.keys.entries[x] for x in missing}:
            batch.entries |= part.entries | self._compute(part)

    def _note_weights(self, batch: _Lookup) -> None:
        """Turn the store off if the teacher's weights keep changing between hits."""
        ops, state = batch.keys.ops, batch.keys.teacher
        self._changes += self._states.get(ops, state) != state
        self._states[ops] = state
        if batch.entries:
            self._changes = 0
        if self._changes > _MAX_CHANGES:
            self._end("the teacher keeps changing")

    def _serve(self, batch: _Lookup, request: StoreRequest, uses: Mapping[str, ValueUse]) -> Values:
        """A batch's values, from its entries where it has them and from the teacher elsewhere."""
        missing, keys, is_exact = len(batch.missing), batch.keys, not self._compression.is_lossy
        self.hits, self.misses = self.hits + len(keys.entries) - missing, self.misses + missing
        self._note_weights(batch)
        if batch.entries:
            self._repeats = True
            self._proofs.earn_credit()
            if missing:
                self._compute_missing(batch, request, uses)
        elif is_exact:  # else a miss must be as lossy as a later hit
            if not self.database.is_full:
                self._compute(batch)
            return batch.run()
        if batch.missing:
            batch.entries |= self._compute(batch)
        if batch.missing:
            return batch.run()
        device = batch.proof.device or distinct_tensors(batch.arguments)[0].device
        values = batch.table.values(keys, [batch.entries[key] for key in keys.entries], device)
        return values | {name: head.apply(values[name]) for name, head in batch.proof.heads.items()}

    def run(
        self,
        arguments: Arguments,
        uses: Mapping[str, ValueUse],
        deferred: Collection[str],
        padding: Tensor | None,
    ) -> Values:
        """The teacher's values, as it gives them itself. `padding` is the inputs' usual mask."""
        request = _request(distinct_tensors(arguments), uses, deferred, padding)
        run = cache(lambda: self._teacher.run(arguments, request.names, deferred)[1])
        if not self._is_on(arguments, request):
            return run()
        try:
            batch = self._batch(request, arguments, run, uses)
            return run() if batch is None else self._serve(batch, request, uses)
        except (sqlite3.Error, OSError) as error:
            warnings.warn(f"The teacher's store is off from now on: {error}", stacklevel=2)
            self._end(str(error))
            return run()
