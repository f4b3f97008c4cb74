"""Find the loops of a function in its control-flow graph.

Where a compiler lays out a loop's code differs between versions of Python: handlers move to the
end, and tests to the top or the bottom. So only the graph's edges and source lines are used.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

from distill.graph.instructions import Instruction

Edges = Callable[[int], Iterable[int]]


@dataclass(eq=False)
class SourceLoop:
    """A `for` or `while` in the source, and how it uses its variables."""

    # The place at which it is entered, and a place on its first line.
    start: int
    header: int
    # What the source has inside it, including what runs just before a `break` or `return`.
    places: frozenset[int]
    # The jumps that end a trip, each as its own place and its target.
    back_edges: frozenset[tuple[int, int]]
    # The variables that a `for` assigns.
    targets: list[str] = field(default_factory=list)
    # Dotted names, such as ("self", "layers"), that it indexes by one of its own variables.
    indexed: list[tuple[str, ...]] = field(default_factory=list)
    # It gives one of its variables to `getattr` or the like.
    looks_up: bool = False
    # Its targets that it uses as something other than an index.
    passed_on: set[str] = field(default_factory=set)

    def contains(self, other: "SourceLoop") -> bool:
        """Whether `other` is nested in this loop. On Python 3.11 they may start at one place."""
        return other.start in self.places and len(other.places) < len(self.places)


def reachable(roots: Iterable[int], edges: Edges, avoid: Container[int] = ()) -> set[int]:
    """The roots and all that their edges lead to, never passing through `avoid`."""
    reached: set[int] = set()
    waiting = list(roots)
    while waiting:
        place = waiting.pop()
        if place not in reached and place not in avoid:
            reached.add(place)
            waiting += edges(place)
    return reached


class ControlFlowGraph:
    """The graph of which instruction can follow which."""

    def __init__(self, items: Sequence[Instruction]) -> None:
        self._items = items
        self._predecessors: dict[int, list[int]] = defaultdict(list)
        for place in range(len(items)):
            for successor in self.successors_or_handler(place):
                self._predecessors[successor].append(place)

    def successors(self, place: int) -> list[int]:
        """What can follow `place` if it raises nothing."""
        instruction = self._items[place]
        following = (
            [place + 1] if instruction.falls_through and place + 1 < len(self._items) else []
        )
        return following if instruction.target is None else [*following, instruction.target]

    def successors_or_handler(self, place: int) -> list[int]:
        handler = self._items[place].handler
        return self.successors(place) + ([] if handler is None else [handler])

    def _line(self, place: int) -> int:
        return self._items[place].positions.lineno or 0

    def _first(self, places: Iterable[int]) -> int:
        """The one of `places` that stands highest in the source."""
        return min(places, key=lambda place: (not self._line(place), self._line(place), place))

    def find_loops(self) -> list[SourceLoop]:
        """Every loop, outer ones first."""
        items = self._items
        heads = {x.target for p, x in enumerate(items) if x.target is not None and x.target <= p}
        cycles: dict[tuple[str, int], set[int]] = defaultdict(set)
        back_edges: dict[tuple[str, int], set[tuple[int, int]]] = defaultdict(set)
        for head in heads:
            outside = reachable([0], self.successors_or_handler, avoid={head})
            for latch in set(self._predecessors[head]) - outside:
                cycle = reachable([latch], self._predecessors.__getitem__, avoid={head}) | {head}
                # A `while` may have two heads, one for `continue`. Its first line identifies it.
                is_for = items[head].opname == "FOR_ITER"
                key = ("for", head) if is_for else ("while", self._line(self._first(cycle)))
                cycles[key] |= cycle
                back_edges[key].add((latch, head))
        loops = []
        for key, cycle in cycles.items():
            start = min(head for _, head in back_edges[key])
            trip = reachable([start], self.successors, avoid=set(range(len(items))) - cycle)
            # One that only goes round after an exception is a retry, and makes no steps.
            if any(latch in trip for latch, _ in back_edges[key]):
                places = frozenset(cycle | self._ways_out(start, cycle))
                header = self._first(cycle)
                loops.append(SourceLoop(start, header, places, frozenset(back_edges[key])))
        return sorted(loops, key=lambda loop: (loop.start, -len(loop.places)))

    def _ways_out(self, start: int, cycle: set[int]) -> set[int]:
        """The places that the source has inside a loop, but from which no further trip follows."""
        first, last = self._line(self._first(cycle)), max(map(self._line, cycle))
        outside = reachable([0], self.successors_or_handler, avoid={start})
        # A handler that covers the loop's start belongs to a `try` or `with` around it.
        outside.update({self._items[start].handler or 0} - cycle)
        later = reachable(cycle, self.successors_or_handler, avoid=outside) - cycle
        inside = {place for place in later if first < self._line(place) < last}
        # The loop's text ends where the code goes on after its first test has failed.
        for place in sorted(cycle, key=self._line):
            after = reachable(self.successors(place), self.successors, avoid=cycle)
            if below := [line for line in map(self._line, after) if line > last]:
                arms = reachable(cycle, self.successors_or_handler, avoid=outside | after)
                return inside | {p for p in arms if first <= self._line(p) < min(below)}
        return inside
