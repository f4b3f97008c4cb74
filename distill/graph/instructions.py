"""A function's bytecode, with what differs between versions of Python taken out.

This module alone knows how each version's compiler fuses, repeats and inlines code.
"""

import dis
from dataclasses import dataclass
from types import CodeType
from typing import Any

_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)
_PADDING = ("EXTENDED_ARG", "NOT_TAKEN")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
# These test or iterate the value just computed. Versions disagree on their source positions.
_CONSUMERS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "GET_ITER", "FOR_ITER")
_BUILTIN_CHECK = ["COPY", "LOAD_COMMON_CONSTANT", "IS_OP", "POP_JUMP_IF_FALSE"]


@dataclass(eq=False)
class Instruction:
    """One bytecode instruction. A *place* is the index of one in its function's list."""

    opname: str
    argval: Any
    positions: dis.Positions
    stack_effect: int
    # The places that it may jump to, and that an exception in it leads to.
    target: int | None = None
    handler: int | None = None
    # The variables of the inlined comprehensions around it, which hide others of their names.
    hidden: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """Its name, but the same for all conditional jumps: a repeated test may be inverted."""
        return "BRANCH" if self.opname.startswith(("POP_JUMP", "JUMP_IF")) else self.opname

    @property
    def loads(self) -> str | None:
        """The variable whose value it reads."""
        return self.argval if self.opname == "LOAD_VARIABLE" else None

    @property
    def stores(self) -> str | None:
        """The variable that it assigns."""
        return self.argval if self.opname == "STORE_VARIABLE" else None

    @property
    def returns(self) -> bool:
        return self.opname in _RETURNS

    @property
    def falls_through(self) -> bool:
        """Whether the next instruction can follow it."""
        return self.opname not in (*_RETURNS, *_GOTOS, "RAISE_VARARGS", "RERAISE")

    @property
    def index_operands(self) -> int:
        """For `a[i]` or `a[i:j]`, how many operands the index takes; otherwise 0."""
        return {"BINARY_SUBSCR": 1, "BINARY_SLICE": 2}.get(self.opname, 0)

    def hidden_from(self, outer: "Instruction") -> set[str]:
        """The names that mean another variable here than at `outer`."""
        return {x for x in self.hidden if self.hidden.count(x) > outer.hidden.count(x)}


def _inlined_calls(raw: list[dis.Instruction]) -> dict[int, int]:
    """For each offset in an inlined builtin, the offset that does the same in the plain call.

    From 3.14 on, `tuple(<generator>)` and its like are compiled twice: as a loop, which runs if
    the name means the builtin, and then as a call. The source has no such loop.
    """
    moved: dict[int, int] = {}
    # Backwards, so that a call inside another's argument has been dealt with.
    for start in reversed(range(len(raw))):
        if [item.opname for item in raw[start : start + 4]] != _BUILTIN_CHECK:
            continue
        check = raw[start + 3]
        if raw[start + 1].positions != raw[start].positions:  # the source's own `is`
            continue
        plain = [x for x in raw if x.offset >= check.argval and x.offset not in moved]
        calls = (x for x in plain if x.opname == "CALL" and x.arg == 1)
        call = next((x for x in calls if _start(x) == _start(check)), None)
        if call is None:
            continue
        twins = {(x.positions, x.opname): x.offset for x in plain if x.offset < call.offset}
        for item in raw[start:]:
            if item.offset < check.argval:
                moved[item.offset] = twins.get((item.positions, item.opname), call.offset)
    return moved


def _start(item: dis.Instruction) -> tuple[int | None, int | None]:
    positions = item.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _simplified(item: dis.Instruction, code: CodeType) -> list[Instruction]:
    """An instruction under a name that all versions share. A fused one becomes two."""
    positions = item.positions or dis.Positions()
    words = item.opname.split("_")
    if item.opname == "LOAD_FAST_AND_CLEAR":
        return [Instruction("HIDE_VARIABLE", item.argval, positions, 1)]
    if words[0] in ("LOAD", "STORE") and words[1] in ("FAST", "DEREF"):
        names = item.argval if isinstance(item.argval, tuple) else (item.argval,)
        verbs = [word for word in words if word in ("LOAD", "STORE")]
        parts = []
        for name, verb in zip(names, verbs, strict=True):
            # From 3.13 on, a fast load also fetches the cell that a closure captures.
            is_cell = words[1] == "FAST" and name in code.co_cellvars + code.co_freevars
            opname = "LOAD_CLOSURE" if is_cell and verb == "LOAD" else f"{verb}_VARIABLE"
            parts.append(Instruction(opname, name, positions, 1 if verb == "LOAD" else -1))
        return parts
    is_subscript = item.opname == "BINARY_OP" and item.argrepr == "[]"
    opname = "BINARY_SUBSCR" if is_subscript else item.opname
    effect = dis.stack_effect(item.opcode, item.arg, jump=False)
    return [Instruction(opname, item.argval, positions, effect)]


def _ends_with_block(previous: Instruction, call: Instruction) -> bool:
    """Whether a call is of `__exit__`, which from 3.13 on has the position of the `with` item."""
    return previous.opname.startswith("LOAD_CO") and previous.positions == call.positions


def _next_store(items: list[Instruction], start: int, name: str) -> int:
    """Where `name` is assigned next if nothing is raised, or `start` if it is not."""
    place = start
    while items[place].stores != name:
        target = items[place].target
        if items[place].falls_through:
            place += 1
        elif target is not None and target > place:
            place = target
        else:
            return start
    return place


def _mark_comprehensions(items: list[Instruction]) -> None:
    """Fill in `hidden`. From 3.12 on, a comprehension saves its variables, and restores them."""
    for start, item in enumerate(items):
        if item.opname == "HIDE_VARIABLE":
            end = next((x.target for x in items[start:] if x.opname == "FOR_ITER"), None) or start
            end = _next_store(items, end, item.argval)
            for inside in items[start : end + 1]:
                inside.hidden += (item.argval,)


def read_instructions(code: CodeType) -> tuple[list[Instruction], list[int]]:
    """The instructions of `code`, and for each two bytes of it, the place of their instruction."""
    bytecode: Any = dis.Bytecode(code)  # its `exception_entries` has no type stub
    raw = list(bytecode)
    moved = _inlined_calls([item for item in raw if item.opname not in _PADDING])
    items: list[Instruction] = []
    place_at: dict[int, int] = {}
    jumps: list[tuple[Instruction, int]] = []
    for item in raw:
        place_at[item.offset] = len(items)
        if item.offset in moved or item.opname in _PADDING:
            continue
        parts = _simplified(item, code)
        if item.opname.startswith(_CONSUMERS):
            parts[0].positions = items[-1].positions
        elif item.opname == "CALL" and _ends_with_block(items[-1], parts[0]):
            parts[0].opname = "CALL_EXIT"
        if item.opcode in _JUMPS:
            jumps.append((parts[0], item.argval))
        items += parts
    for entry in bytecode.exception_entries:
        for inside in items[place_at[entry.start] : place_at.get(entry.end)]:
            inside.handler = place_at[entry.target]
    for jump, offset in jumps:
        # `yield from` jumps back to its SEND, but is no loop of the source's.
        if items[place_at[offset]].opname != "SEND":
            jump.target = place_at[offset]
    _mark_comprehensions(items)

    # A running call may point at its caches, which follow it, or in 3.11 at its PRECALL.
    places: list[int] = []
    for offset in range(0, len(code.co_code), 2):
        place = place_at.get(moved.get(offset, offset))
        if place is not None and items[place].opname == "PRECALL":
            place += 1
        places.append(places[-1] if place is None else place)
    return items, places
