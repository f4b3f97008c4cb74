"""Read how a loop's code uses its variables, which tells a loop over layers from one over steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

from distill.graph.instructions import Instruction, read_instructions
from distill.graph.loops import SourceLoop

_LOOKUPS = frozenset({"getattr", "__getattr__", "get_submodule", "get_parameter"})


@dataclass(frozen=True)
class _Scope:
    """Some code inside a loop: its body, or a comprehension or function defined in that."""

    items: Sequence[Instruction]
    places: Sequence[int]
    # The loop's variables that this code can see.
    variables: frozenset[str]
    start: int = 0

    def sees(self, name: str, place: int) -> bool:
        """Whether at `place` a name still means the variable that it means at the start."""
        return name not in self.items[place].hidden_from(self.items[self.start])

    def loaded(self, places: Sequence[int]) -> set[str]:
        """The loop's variables that are read at `places`."""
        names = {name for p in places if (name := self.items[p].loads) and self.sees(name, p)}
        return names & self.variables

    def with_nested(self) -> Iterator["_Scope"]:
        """This scope and those in it. Whether one is inlined depends on the version of Python."""
        yield self
        for place in self.places:
            code = self.items[place].argval
            if isinstance(code, CodeType):
                captured = self.variables & {x for x in code.co_freevars if self.sees(x, place)}
                items, _ = read_instructions(code)
                yield from _Scope(items, range(len(items)), captured).with_nested()


def _operand_start(items: Sequence[Instruction], place: int, count: int) -> int:
    """Where the code starts that pushes the last `count` operands of `place`."""
    pushed = 0
    while place > 0 and pushed < count:
        place -= 1
        pushed += items[place].stack_effect
    return place


def _dotted_name(items: Sequence[Instruction]) -> tuple[str, ...]:
    names = [str(items[0].argval)] if items else [""]
    for item in items[1:]:
        if item.opname != "LOAD_ATTR":
            break
        names.append(item.argval)
    return tuple(names)


def _read_uses(loop: SourceLoop, scope: _Scope) -> None:
    """Note in `loop` what the code of `scope` indexes, looks up and passes on."""
    items = scope.items
    in_index: set[int] = set()
    for place in scope.places:
        instruction = items[place]
        if instruction.index_operands:
            index = _operand_start(items, place, instruction.index_operands)
            in_index.update(range(index, place))
            if scope.loaded(range(index, place)):
                indexed = _operand_start(items, place, instruction.index_operands + 1)
                loop.indexed.append(_dotted_name(items[indexed:index]))
        elif isinstance(instruction.argval, str) and instruction.argval in _LOOKUPS:
            calls = (p for p in scope.places if p > place and "CALL" in items[p].opname)
            loop.looks_up |= bool(scope.loaded(range(place, next(calls, place))))
    elsewhere = [place for place in scope.places if place not in in_index]
    loop.passed_on |= scope.loaded(elsewhere) & set(loop.targets)


def read_loop_variables(
    loop: SourceLoop, instructions: Sequence[Instruction], trip_places: set[int]
) -> None:
    """Fill in how a loop uses its variables. `trip_places` are a trip's, outside inner loops."""
    if instructions[loop.start].opname == "FOR_ITER":
        for item in instructions[loop.start + 1 :]:
            # Of two targets with one name, as in `for _, _, layer`, the first may be popped.
            if not item.opname.startswith(("UNPACK", "STORE", "POP_TOP")):
                break
            if item.stores and item.stores not in loop.targets:
                loop.targets.append(item.stores)
    places = sorted(loop.places)
    body = _Scope(instructions, places, frozenset(), loop.start)
    stored = {name for p in trip_places if (name := instructions[p].stores) and body.sees(name, p)}
    for scope in _Scope(instructions, places, frozenset(stored), loop.start).with_nested():
        _read_uses(loop, scope)
