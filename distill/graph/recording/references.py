"""Which globals, attributes and closure values a function reads, and which it only tallies in."""

import dis
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, takewhile
from types import CodeType

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_NOISE = ("EXTENDED_ARG", "RESUME", "COPY_FREE_VARS", "MAKE_CELL", "PUSH_NULL", "NOP")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


@dataclass(frozen=True)
class References:
    read: frozenset[str]
    # Names seen only as `name += ...`, `name.append(...)` or `next(name)`, whose values
    # therefore cannot reach the function's result.
    tallied: frozenset[str]


def _tallied(line: list[dis.Instruction]) -> list[str]:
    """The names that a line only adds to."""
    line = list(takewhile(lambda item: not item.opname.startswith(("JUMP", "RETURN")), line))
    if line and line[-1].opname == "LOAD_CONST":  # of the implicit `return None`
        line.pop()
    if len(line) < 3:
        return []
    attributes = takewhile(lambda item: item.opname in ("LOAD_ATTR", "LOAD_METHOD"), line[1:])
    target = [item.argval for item in (line[0], *attributes) if item.opname in _LOADS]
    last = line[-1]
    if target[-1:] == ["append"]:
        return target
    if target == ["next"] and line[1].opname in _LOADS and last.opname == "POP_TOP":
        return [line[1].argval]
    if any(item.argrepr == "+=" for item in line):
        if last.opname in _STORES:
            return list({*target, last.argval})
        if last.opname == "STORE_SUBSCR":
            return target
    return []


@lru_cache(maxsize=4096)
def references(code: CodeType) -> References:
    instructions = [item for item in dis.get_instructions(code) if item.opname not in _NOISE]
    loads = Counter(item.argval for item in instructions if item.opname in _LOADS)
    tallies: Counter[str] = Counter()
    for _, line in groupby(instructions, lambda item: item.positions and item.positions.lineno):
        tallies.update(_tallied(list(line)))
    # A string may be a name given to `getattr`.
    strings = {item for item in code.co_consts if isinstance(item, str) and item.isidentifier()}
    read = frozenset(loads - tallies) | strings
    return References(read, frozenset(tallies) - read)
