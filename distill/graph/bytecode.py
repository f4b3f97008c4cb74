"""The loops and branches of a Python function, read from its bytecode.

Bytecode, because a loop that ran once leaves no other sign, and a function may have no source.
"""

import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType

_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_ENDS = (*_RETURNS, "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_LOOKUPS = frozenset({"getattr", "__getattr__", "get_submodule", "get_parameter"})


@dataclass(eq=False)
class Loop:
    """A `for` or `while`, with the clues that tell a loop over layers from one over steps."""

    start: int
    end: int
    targets: list[str] = field(default_factory=list)
    # Dotted names, such as ("self", "layers"), that it indexes by one of its own variables.
    indexed: list[tuple[str, ...]] = field(default_factory=list)
    # It gives one of its variables to `getattr` or the like.
    looks_up: bool = False
    # Its targets that it uses as something other than an index.
    passed_on: set[str] = field(default_factory=set)


def _variables(instruction: dis.Instruction, verb: str) -> list[str]:
    """The local variables that an instruction loads or stores; a fused one has two."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    if "FAST" not in instruction.opname and not instruction.opname.endswith("_DEREF"):
        return []
    verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
    return [name for name, used in zip(names, verbs, strict=False) if used == verb]


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


class Flow:
    """The control flow of one code object. A *place* is the index of an instruction."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self._instructions = list(dis.get_instructions(code))
        self._at = {item.offset: place for place, item in enumerate(self._instructions)}
        self._places = self._canonical_places()
        self._loops_at: dict[int, tuple[Loop, ...]] = {}

    def _canonical_places(self) -> list[int]:
        # The compiler writes a `while` test twice, and a running call may point at its PRECALL
        # or its caches. All of those are one place: the last, which is inside the loop.
        def identity(item: dis.Instruction) -> object:
            if item.positions is None or item.positions.col_offset is None:
                return item.offset
            kind = "JUMP" if item.opcode in _JUMPS else item.opname.removeprefix("PRE")
            return item.positions, kind

        last = {identity(item): place for place, item in enumerate(self._instructions)}
        places: list[int] = []
        for offset in range(0, len(self.code.co_code), 2):
            own = self._at.get(offset)
            places.append(places[-1] if own is None else last[identity(self._instructions[own])])
        return places

    def place(self, offset: int) -> int:
        """The place of a frame's `f_lasti`."""
        return self._places[offset >> 1]

    def where(self, place: int) -> str:
        positions = self._instructions[place].positions
        line = positions.lineno if positions else None
        return f"{self.code.co_filename}:{line or self.code.co_firstlineno}"

    def _successors(self, place: int) -> Iterator[int]:
        item = self._instructions[place]
        if item.opcode in _JUMPS and not item.opname.endswith("NO_INTERRUPT"):
            yield self._at[item.argval]
        if not item.opname.startswith(_ENDS) and place + 1 < len(self._instructions):
            yield place + 1

    @cached_property
    def loops(self) -> list[Loop]:
        """Every loop, outer ones first."""
        # Only what runs without an exception counts: a handler also jumps backwards.
        reached, waiting, spans = {0}, [0], []
        while waiting:
            place = waiting.pop()
            for successor in self._successors(place):
                if successor <= place:
                    spans.append((successor, place))
                if successor not in reached:
                    reached.add(successor)
                    waiting.append(successor)
        loops: list[Loop] = []
        for start, end in sorted(spans):
            # `continue` adds spans that share a head or overlap without nesting.
            for loop in reversed(loops):
                if loop.start == start or start <= loop.end < end:
                    loop.end = max(loop.end, end)
                    break
            else:
                loops.append(Loop(start, end))
        for loop in loops:
            self._find_clues(loop, loops)
        return loops

    def loops_at(self, place: int) -> tuple[Loop, ...]:
        """The loops around `place`, outermost first."""
        if place not in self._loops_at:
            self._loops_at[place] = tuple(x for x in self.loops if x.start <= place <= x.end)
        return self._loops_at[place]

    def _find_clues(self, loop: Loop, loops: Sequence[Loop]) -> None:
        items = self._instructions
        inner = [x for x in loops if x is not loop and loop.start <= x.start <= loop.end]
        body = range(loop.start, loop.end + 1)
        own = [p for p in body if not any(x.start <= p <= x.end for x in inner)]
        stored = {name for place in own for name in _variables(items[place], "STORE")}
        for item in items[loop.start : loop.end]:
            if not item.opname.startswith(("EXTENDED_ARG", "FOR_ITER", "UNPACK", "STORE")):
                break
            loop.targets += _variables(item, "STORE")

        def loaded(places: Sequence[int]) -> set[str]:
            return {name for place in places for name in _variables(items[place], "LOAD")}

        in_index: set[int] = set()
        for place in body:
            if _is_subscript(items[place]):
                index = range(self._operand_start(place, 1), place)
                in_index.update(index)
                if loaded(index) & stored:
                    loop.indexed.append(self._dotted_name(self._operand_start(place, 2), index[0]))
            elif isinstance(items[place].argval, str) and items[place].argval in _LOOKUPS:
                call = next((p for p in body if p > place and "CALL" in items[p].opname), place)
                loop.looks_up |= bool(loaded(range(place, call)) & stored)
        loop.passed_on = loaded([p for p in body if p not in in_index]) & set(loop.targets)

    def _operand_start(self, place: int, count: int) -> int:
        """Where the code starts that pushes the last `count` operands of `place`."""
        pushed = 0
        while place > 0 and pushed < count:
            place -= 1
            item = self._instructions[place]
            loads = len(_variables(item, "LOAD"))  # a fused store and load nets nothing
            pushed += loads or dis.stack_effect(item.opcode, item.arg, jump=False)
        return place

    def _dotted_name(self, start: int, end: int) -> tuple[str, ...]:
        first = self._instructions[start]
        loads = _variables(first, "LOAD") or [str(first.argval)]
        # A fused load pairs the name with what comes before it, or with its index.
        names = [loads[0] if start == end else loads[-1]]
        for item in self._instructions[start + 1 : end]:
            if item.opname != "LOAD_ATTR":
                break
            names.append(item.argval)
        return tuple(names)

    @cached_property
    def _ahead(self) -> list[int]:
        """For each place, a bit for every place that can follow it in the same trip or later."""
        ahead = [0] * (len(self._instructions) + 1)
        for place in reversed(range(len(self._instructions))):
            ahead[place] = 1 << place
            for successor in self._successors(place):
                if successor > place:
                    ahead[place] |= ahead[successor]
                elif around := self.loops_at(place):
                    ahead[place] |= ahead[around[-1].end + 1] | 1 << around[-1].end
        return ahead

    def exclusive(self, first: int, second: int) -> bool:
        """Whether two places lie on different sides of a branch."""
        return not self._ahead[min(first, second)] >> max(first, second) & 1

    def branch_from(self, place: int) -> frozenset[int]:
        """The places that run or not by the test that `place` is part of.

        Empty when it is no test, or one that only raises or leaves a loop.
        """
        items = self._instructions
        while items[place].opcode not in _JUMPS:
            if items[place].opname.startswith(("STORE", "POP_TOP", *_ENDS)):
                return frozenset()
            place += 1
        successors = list(self._successors(place))
        if len(successors) != 2 or items[place].opname == "FOR_ITER" or min(successors) <= place:
            return frozenset()
        if around := self.loops_at(place):
            goals = 1 << around[-1].end
        else:
            goals = sum(1 << p for p, item in enumerate(items) if item.opname in _RETURNS)
        one, other = (self._ahead[successor] for successor in successors)
        if not (one & goals and other & goals):
            return frozenset()
        return frozenset(p for p in range(place, len(items)) if (one ^ other) >> p & 1)
