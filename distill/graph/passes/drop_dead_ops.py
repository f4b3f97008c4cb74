"""Drop the ops that no tap needs.

Dataflow alone is not enough: an op with no users may write through a view, or draw random
numbers that the student would draw otherwise, or be a guard. Even a guard after the last
needed op counts, since the path that it rules out might write state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from distill.graph import sites
from distill.graph.loops import SourceLoop
from distill.graph.naming.taps import Tap
from distill.graph.program import Body, Mark, Op, Program, Value, values_in


class KeepGuards(Enum):
    """What to keep beside the ops that the taps' values come from."""

    # For a path that is known in some other way to be the one taken.
    NO_GUARDS = auto()
    # For a model whose code after the last needed op is proved to write nothing.
    EARLIER_GUARDS = auto()
    GUARDS = auto()
    EVERYTHING = auto()


@dataclass
class KeptOps:
    """The ops and values of a program that are to be copied."""

    taps: Sequence[Tap]
    # At each mark: the index of a tap, and the part of the value that it takes.
    tapped: Mapping[Mark, list[tuple[int, Any]]]
    ops: set[Op] = field(default_factory=set)
    values: set[Value] = field(default_factory=set)
    # The storages that its ops write to.
    written: set[int] = field(default_factory=set)
    # Tapped values that change later, and so must be copied at their mark.
    overwritten: set[tuple[Mark, Value]] = field(default_factory=set)


def _find_marks(program: Program, taps: Sequence[Tap]) -> dict[Mark, list[tuple[int, Any]]]:
    marks: dict[tuple[str, str], dict[Any, Mark]] = {(tap.key, tap.side): {} for tap in taps}
    for step in program.body.walk():
        if isinstance(step, Mark) and (step.call.key, step.side) in marks:
            marks[step.call.key, step.side][step.call] = step
    tapped: dict[Mark, list[tuple[int, Any]]] = {}
    for index, tap in enumerate(taps):
        by_call = marks[tap.key, tap.side]
        for call in tap.select(by_call):
            tapped.setdefault(by_call[call], []).append((index, tap.part(call)))
    return tapped


def _can_fail(op: Op) -> bool:
    """Whether it is a guard, or holds one, or holds a body that could not be traced."""
    inner = (step for body in op.bodies for step in body.steps if isinstance(step, Op))
    is_untraced = any(body.outputs is None for body in op.bodies)
    return op.guard is not None or is_untraced or any(map(_can_fail, inner))


class _Liveness:
    """Walks a program backwards, and adds each op that is needed to a `KeptOps`."""

    def __init__(self, kept: KeptOps, program: Program, keep: KeepGuards) -> None:
        self._kept = kept
        self._keep = keep
        self._read: set[int] = set()
        # The student or its optimiser may change a stored tensor while a tap is still held.
        self._written = {value.storage for value in program.stored}
        # A later guard also matters if it could bring more calls of a tap.
        reached_taps = {index for parts in kept.tapped.values() for index, _ in parts}
        self._every_guard = keep is KeepGuards.GUARDS or len(reached_taps) < len(kept.taps)
        self._tapped_loops: set[SourceLoop] = {
            loop
            for mark, parts in kept.tapped.items()
            if any(kept.taps[index].looped for index, _ in parts)
            for loop in sites.loops_around(mark.call.site)
        }

    def _need(self, values: Sequence[Value]) -> None:
        self._kept.values.update(values)
        self._read.update(value.storage for value in values)

    def _is_needed(self, op: Op) -> bool:
        kept = self._kept
        if self._keep is KeepGuards.EVERYTHING or op.random or op.opaque or op.writes & self._read:
            return True
        if not kept.values.isdisjoint((*op.results, *op.layers, *op.parts.values())):
            return True
        inner = [step for body in op.bodies for step in body.walk()]
        if any(step in kept.tapped for step in inner):
            return True
        if self._keep is KeepGuards.NO_GUARDS or not _can_fail(op):
            return False
        return self._every_guard or bool(self._tapped_loops & set(sites.loops_around(op.site)))

    def sweep(self, body: Body) -> None:
        self._need(values_in(body.outputs))
        for step in reversed(body.steps):
            if isinstance(step, Mark):
                if step in self._kept.tapped:
                    values = values_in([part for _, part in self._kept.tapped[step]])
                    self._need(values)
                    self._kept.overwritten |= {
                        (step, value) for value in values if value.storage in self._written
                    }
                    self._every_guard = True
            elif self._is_needed(step):
                self._kept.ops.add(step)
                self._every_guard = True
                self._written |= step.writes
                self._kept.written |= step.writes
                self._need(step.reads)
                for inner in step.bodies:
                    self.sweep(inner)


def drop_dead_ops(
    program: Program,
    taps: Sequence[Tap],
    keep: KeepGuards = KeepGuards.GUARDS,
    cut_at: Mapping[str, Op] | None = None,
) -> KeptOps:
    """The ops that the taps need, and those that `keep` adds.

    `cut_at` has, by a tap's name, an op whose first operand to take in place of the tap.
    """
    tapped = _find_marks(program, taps)
    if cut_at:
        for parts in tapped.values():
            for place, (index, _) in enumerate(parts):
                if taps[index].name in cut_at:
                    parts[place] = index, cut_at[taps[index].name].reads[0]
    kept = KeptOps(taps, tapped)
    _Liveness(kept, program, keep).sweep(program.body)
    return kept
