"""One teacher's store: whether it is on, who the teacher is, and how its batches split."""

import sqlite3
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from distill.errors import InputError
from distill.graph import hooks, modes
from distill.graph.arguments import Arguments
from distill.graph.faster.speedups import Thresholds, microseconds
from distill.graph.passes.drop_dead_ops import drop_dead_ops
from distill.graph.program import Program
from distill.graph.recording.record import distinct_tensors
from distill.graph.recording.tracker import is_ordinary
from distill.graph.running import guards
from distill.graph.teacher import Teacher
from distill.store import identity
from distill.store.forms import Form
from distill.store.rows import Split, Values, find_split
from distill.store.serving import Order, Server
from distill.store.shelf import Shelf

# Unasked, a store starts at once if the teacher takes this many times as long as storing does.
# It then stops after so many bytes without a hit, and waits for an input that it has seen.
_CHEAP, _ON_TRIAL = 50, 2**28
_MOST_REMEMBERED = 2**17
# A teacher that changes this often between two hits is being trained or averaged.
_MOST_CHANGES = 3


class Use(NamedTuple):
    """How the losses read one value."""

    # An input mask outside which none of them does, if there is one.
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
        self._teacher, self.shelf, self._worth_it = teacher, shelf, worth_it
        self._server, self.state, self._repeats = Server(shelf, form), "has not been used", told
        self._program: Program | None = None
        self._wanted: dict[Any, _Wanted] = {}
        self._seen: set[bytes] = set()
        self._salt = self._identity = b""
        self._changes, self._ended = 0, False

    @property
    def hits(self) -> int:
        """How many samples were served."""
        return self._server.hits

    @property
    def misses(self) -> int:
        """How many the teacher ran on while the store was on."""
        return self._server.misses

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

    def _survey(self, arguments: Arguments, names: list[str]) -> _Wanted:
        teacher = self._teacher
        ops = drop_dead_ops(teacher.program, teacher.resolve(names)[0]).ops
        if any(op.random for op in ops):
            self._end("the teacher draws random numbers")
        variables = {x: own for x in names if (own := teacher.names.variable(x)) is not None}
        size = sum(abs(x.shape.numel()) * x.dtype.itemsize for x in variables.values())
        cost = 500 + (size + sum(x.nbytes for x in distinct_tensors(arguments))) / 1000
        axes = {name: max(x.layout.axes.find("b"), 0) for name, x in variables.items()}
        return _Wanted(
            Split.guess(arguments, teacher.names.batch_axis, axes),
            microseconds(ops) / cost,
            not identity.decides_by_values(teacher.program, ops) and len(axes) == len(names),
        )

    def _prepare(self, arguments: Arguments, uses: Mapping[str, Use]) -> _Wanted | None:
        """None if this call cannot be served."""
        if self._teacher.fickle:
            self._end(self._teacher.fickle)
        if self._ended or guards.unguardable(arguments):
            return None
        tensors = distinct_tensors(arguments)
        if not tensors or any(x.is_meta for x in tensors):
            return None
        key = tuple((name, use.mask is not None, use.is_logits) for name, use in uses.items())
        if key not in self._wanted:
            self._wanted[key] = self._survey(arguments, list(uses))
        return None if self._ended else self._wanted[key]

    def _is_on(self, wanted: _Wanted, arguments: Arguments) -> bool:
        if wanted.gain < Thresholds.storing and not self._worth_it:
            self.state = "is off, since the teacher is quicker"
            return False
        if not (self._repeats or self.hits):
            fits = wanted.by_sample and wanted.guess.count(distinct_tensors(arguments))
            split = wanted.guess if fits and wanted.split != Split() else Split()
            keys = split.keys(b"", arguments)
            self._repeats = not self._seen.isdisjoint(keys)
            self._seen.update(keys if len(self._seen) < _MOST_REMEMBERED else ())
        on_trial = wanted.gain >= _CHEAP and self._server.written < _ON_TRIAL
        on = bool(self._repeats or self.hits or on_trial)
        self.state = "is on" if on else "waits for an input to repeat"
        return on

    def _identify(self) -> bool:
        """Bring the teacher's identity up to date. False if it cannot be told just now."""
        teacher = self._teacher
        with modes.frozen(teacher.module):
            if self._program is None or not self._program.holds():
                if not teacher.program.holds() or hooks.user_hook(teacher.module):
                    return False
                # What changed may be a global, which the identity of its code would not show.
                changed = uuid.uuid4().bytes * (self._program is not None)
                self._salt = identity.of_code(teacher.module) + changed
                self._program = teacher.program
                self._weights = identity.weights_of(teacher.module, teacher.program)
            if hooks.has_global_hooks() or not all(map(is_ordinary, self._weights)):
                return False
        before = self._identity
        self._identity = xxhash.xxh3_128_digest(self._salt + identity.of_moment(self._weights))
        self._changes += before not in (b"", self._identity)
        if self._changes > _MOST_CHANGES:
            self._end("the teacher keeps changing")
        return not self._ended

    def _live(self, names: list[str], arguments: Arguments) -> Values:
        return self._teacher.run(arguments, names, once=True)[1]

    def _split(
        self,
        wanted: _Wanted,
        arguments: Arguments,
        uses: Mapping[str, Use],
        padding: Tensor | None,
        whole: Callable[[], Values],
    ) -> Split:
        tensors = distinct_tensors(arguments)
        if wanted.split is None and wanted.by_sample and (wanted.guess.count(tensors) or 0) > 1:
            masks = (*(use.mask for use in uses.values()), padding)
            mask = next((x for x in masks if any(x is own for own in tensors)), None)
            masked = {name for name, use in uses.items() if use.mask is mask}
            run = partial(self._live, list(uses))
            wanted.split = find_split(wanted.guess, arguments, whole(), mask, masked, run)
        return wanted.split if wanted.split and wanted.split.count(tensors) else Split()

    def run(
        self,
        arguments: Arguments,
        uses: Mapping[str, Use],
        padding: Tensor | None,
        whole: Callable[[], Values],
    ) -> Values:
        """What `whole` gives: the teacher's values. `padding` is the inputs' usual mask, if any."""
        wanted = self._prepare(arguments, uses)
        if wanted is None or not self._is_on(wanted, arguments) or not self._identify():
            return whole()
        whole, before = cache(whole), self.hits
        order = Order(
            arguments,
            self._split(wanted, arguments, uses, padding, whole),
            {name: use.is_logits for name, use in uses.items()},
            self._identity,
            (self._weights or distinct_tensors(arguments))[0].device,
            partial(self._live, list(uses)),
        )
        try:
            values = self._server.serve(order, whole)
        except (sqlite3.Error, InputError) as error:
            warnings.warn(f"The teacher's store is off from now on: {error}", stacklevel=2)
            self._end(str(error))
            return whole()
        if self.hits > before:
            self._changes = 0
        if self._server.faults > 1:
            self._end("its values did not hold up")
        return values
