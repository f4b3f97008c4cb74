"""The loops and branches of a Python function, read from its bytecode.

Bytecode, because a loop that ran once leaves no other sign, and a function may have no source.
The answers are the same on every version of Python.
"""

from collections import defaultdict
from functools import cached_property
from types import CodeType

from distill.graph.instructions import read_instructions
from distill.graph.loop_variables import read_loop_variables
from distill.graph.loops import ControlFlowGraph, SourceLoop, reachable


class ControlFlow:
    """The loops and branches of one code object. A *place* is the index of an instruction."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self._instructions, places = read_instructions(code)
        self._graph = ControlFlowGraph(self._instructions)
        self._copies = self._find_copies()
        self._places = [self._copies[place][-1] for place in places]
        self._loops_at: dict[int, tuple[SourceLoop, ...]] = {}
        self._ahead_of: dict[int, frozenset[int]] = {}

    def _find_copies(self) -> list[list[int]]:
        """For each place, all the places compiled from the same source. The last one names them.

        The compiler may repeat a `while` test, a `finally` or a short `return`. Of a test, the last
        copy is the one inside the loop.
        """
        identities: list[object] = [
            place if item.positions.col_offset is None else (item.positions, item.kind)
            for place, item in enumerate(self._instructions)
        ]
        without_errors = reachable([0], self._graph.successors)
        copies: dict[object, list[int]] = defaultdict(list)
        for place, identity in enumerate(identities):
            copies[identity].append(place)
        for identity, places in copies.items():
            copies[identity] = [place for place in places if place in without_errors] or places
        return [copies[identity] for identity in identities]

    def place(self, offset: int) -> int:
        """The place of a frame's `f_lasti`."""
        return self._places[offset >> 1]

    def where(self, place: int) -> str:
        """The source line of a place, as `file:line`."""
        line = self._instructions[place].positions.lineno
        return f"{self.code.co_filename}:{line or self.code.co_firstlineno}"

    @cached_property
    def loops(self) -> list[SourceLoop]:
        """Every loop, outer ones first."""
        loops = self._graph.find_loops()
        for loop in loops:
            elsewhere = set(range(len(self._instructions))) - loop.places
            trip = reachable([loop.start], self._graph.successors, avoid=elsewhere)
            inner = [other.places for other in loops if loop.contains(other)]
            read_loop_variables(loop, self._instructions, trip.difference(*inner))
        return loops

    def loops_at(self, place: int) -> tuple[SourceLoop, ...]:
        """The loops around `place`, outermost first."""
        if place not in self._loops_at:
            self._loops_at[place] = tuple(loop for loop in self.loops if place in loop.places)
        return self._loops_at[place]

    def hidden_from(self, loop: SourceLoop, place: int) -> set[str]:
        """The names that at `place` mean a variable of a comprehension inlined inside `loop`."""
        return self._instructions[place].hidden_from(self._instructions[loop.start])

    def _end_of_trip(self, loop: SourceLoop) -> int:
        """A place with no instruction, which stands for having finished a trip of `loop`."""
        return len(self._instructions) + self.loops.index(loop)

    @cached_property
    def _onward(self) -> dict[int, list[int]]:
        """The graph without cycles: a jump back ends the trip, and from there the loop is left."""
        ends = {edge: self._end_of_trip(loop) for loop in self.loops for edge in loop.back_edges}
        onward = {
            place: [ends.get((place, to), to) for to in self._graph.successors(place)]
            for place in range(len(self._instructions))
        }
        for loop in self.loops:
            inner_ends = {self._end_of_trip(x) for x in self.loops if x is loop or loop.contains(x)}
            following = {to for place in loop.places for to in onward[place]}
            onward[self._end_of_trip(loop)] = list(following - loop.places - inner_ends)
        return onward

    def _ahead(self, place: int) -> frozenset[int]:
        """`place`, and every place that can follow it in the same trip or after its loops."""
        if place not in self._ahead_of:
            reached = reachable([place], self._onward.__getitem__)
            count = len(self._instructions)
            named = (self._copies[p][-1] if p < count else p for p in reached)
            self._ahead_of[place] = frozenset(named)
        return self._ahead_of[place]

    def _is_repeated(self, place: int) -> bool:
        return len(self._copies[place]) > 1

    def _leads_to(self, first: int, second: int) -> bool:
        # Two places that were repeated together are compared within one of their copies.
        copies = self._copies[first]
        early, late = sorted([copies, self._copies[second]])
        if late[0] < early[-1] < late[-1]:
            copies = copies[-1:]
        return any(second in self._ahead(copy) for copy in copies)

    def exclusive(self, first: int, second: int) -> bool:
        """Whether two places lie on different sides of a branch."""
        return not (self._leads_to(first, second) or self._leads_to(second, first))

    def _test_of(self, place: int) -> int | None:
        """The conditional jump that the value computed at `place` decides, if any."""
        depth = len(self._instructions[place].hidden)
        while True:
            instruction, successors = self._instructions[place], self._graph.successors(place)
            # Pass over an inlined comprehension, as over the call that 3.11 has in its place.
            if len(instruction.hidden) > depth and instruction.stores in (
                None,
                *instruction.hidden,
            ):
                place += 1
            elif instruction.opname.startswith(("STORE", "POP_TOP", "FOR_ITER")):
                return None
            elif len(successors) == 2:
                return place
            elif successors and successors[0] > place:
                place = successors[0]
            else:
                return None

    def branch_from(self, place: int) -> frozenset[int]:
        """The places that run or not by the test that `place` is part of.

        Empty when it is no test, or one that only raises or leaves a loop.
        """
        test = self._test_of(place)
        if test is None:
            return frozenset()
        if around := self.loops_at(test):
            goals = {self._end_of_trip(around[-1])}
        else:
            goals = {p for p, item in enumerate(self._instructions) if item.returns}
        one, other = (self._ahead(side) for side in self._onward[test])
        if goals.isdisjoint(one) or goals.isdisjoint(other):
            return frozenset()
        region = {p for p in one ^ other if p < len(self._instructions)}
        # A `while` test that is repeated below its body belongs to the next trip.
        return frozenset(
            p for p in region if not (self._is_repeated(p) and self._leads_to(p, place))
        )
