"""What a function's bytecode names: the variables and attributes that it reads and writes."""

import dis
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise, takewhile
from types import CodeType

Instructions = Sequence[dis.Instruction]

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_LOADS = (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "LOAD_DEREF", "IMPORT_FROM")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_NOISE = ("EXTENDED_ARG", "RESUME", "COPY_FREE_VARS", "MAKE_CELL", "PUSH_NULL", "NOP", "NOT_TAKEN")
# With one of these, code can reach an attribute whose name it does not spell out.
_REFLECTION = frozenset(
    """getattr hasattr setattr delattr vars dir __dict__ __getattribute__ __getattr__ __setattr__
    __getstate__ __reduce_ex__ attrgetter methodcaller format_map""".split()
)


@dataclass(frozen=True)
class References:
    """The names in some instructions, by what is done with them."""

    read: frozenset[str]
    # Names seen only as `name += ...`, `name.append(...)` or `next(name)`, whose values
    # therefore cannot reach the function's result.
    write_only: frozenset[str]
    # Attributes, globals and outer functions' variables that are assigned or deleted.
    assigned: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    # The names whose values are used for more than to look up one of their attributes.
    handed_on: frozenset[str]
    # The names of keyword arguments.
    keywords: frozenset[str]
    # It has `x[key] = ...`, `del x[key]` or `x += ...`, which change an object in place.
    writes_items: bool

    @property
    def names(self) -> frozenset[str]:
        return self.read | self.write_only | self.assigned

    @property
    def reflects(self) -> bool:
        return not _REFLECTION.isdisjoint(self.read)


def _lines(instructions: Instructions) -> Iterator[list[dis.Instruction]]:
    meaningful = (item for item in instructions if item.opname not in _NOISE)
    for _, line in groupby(meaningful, lambda item: item.positions and item.positions.lineno):
        yield list(line)


def _write_only(line: Instructions) -> list[str]:
    """The names that a line only adds to."""
    line = list(takewhile(lambda item: not item.opname.startswith(("JUMP", "RETURN")), line))
    if line and line[-1].opname == "LOAD_CONST":  # of the implicit `return None`
        line.pop()
    if len(line) < 3:
        return []
    attributes = takewhile(lambda item: item.opname in _ATTRIBUTE_LOADS, line[1:])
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


def without_counters(instructions: Instructions) -> list[dis.Instruction]:
    """The instructions less lines such as `CALLS.append(1)`, which keep nothing of the run."""
    rest = []
    for line in _lines(instructions):
        uses_local = any("FAST" in item.opname or item.argval == "self" for item in line)
        write_only, loaded = _write_only(line), {x.argval for x in line if x.opname in _LOADS}
        if uses_local or not write_only or not loaded <= {*write_only, "next"}:
            rest += line
    return rest


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str) and constant.isidentifier():
        yield constant
    elif isinstance(constant, tuple):
        for part in constant:
            yield from _strings(part)


def _writes_item(item: dis.Instruction) -> bool:
    is_augmented = item.opname == "BINARY_OP" and item.argrepr.endswith("=")
    return is_augmented or item.opname in _ITEM_STORES


def _handed_on(instructions: Instructions) -> set[str]:
    meaningful = [item for item in instructions if item.opname not in _NOISE]
    names, imported = set[str](), {}
    for item, following in pairwise(meaningful):
        if item.opname.startswith("IMPORT") and following.opname.startswith("STORE"):
            alias = following.argval
            imported[alias[0] if isinstance(alias, tuple) else alias] = item.argval
        elif "LOAD" in item.opname and item.opcode not in dis.hasconst:
            *earlier, last = item.argval if isinstance(item.argval, tuple) else (item.argval,)
            names.update(earlier, [] if following.opname in _ATTRIBUTE_LOADS else [last])
    return names | {name for alias, name in imported.items() if alias in names}


def references_in(code: CodeType, instructions: Instructions) -> References:
    """The references in some of the instructions of `code`."""

    def names(*opnames: str) -> list[str]:
        return [item.argval for item in instructions if item.opname in opnames]

    write_only_counts = Counter(name for line in _lines(instructions) for name in _write_only(line))
    constants = [
        code.co_consts[item.arg or 0] for item in instructions if item.opcode in dis.hasconst
    ]
    # A string may be a name given to `getattr`.
    strings = {text for text in constants if isinstance(text, str) and text.isidentifier()}
    read = frozenset(Counter(names(*_LOADS)) - write_only_counts) | strings
    return References(
        read=read,
        write_only=frozenset(write_only_counts) - read,
        assigned=frozenset(
            item.argval
            for item in instructions
            if item.opname in _STORES
            if item.opname != "STORE_DEREF" or item.argval in code.co_freevars
        ),
        globals=frozenset(names(*_GLOBAL_LOADS, "STORE_GLOBAL", "DELETE_GLOBAL")),
        imports=frozenset(names("IMPORT_NAME")),
        handed_on=frozenset(_handed_on(instructions)),
        keywords=frozenset(_strings(tuple(constants))),
        writes_items=any(map(_writes_item, instructions)),
    )


@lru_cache(maxsize=4096)
def references(code: CodeType) -> References:
    return references_in(code, list(dis.get_instructions(code)))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and generator expressions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
