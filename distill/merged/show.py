"""The text of `print(merged)`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from distill.graph.names import Variable
from distill.merged.members import BlockInfo, Member, Members
from distill.merged.terms import Term


def _member(member: Member) -> Iterator[str]:
    model = member.model
    count = sum(parameter.numel() for parameter in model.module.parameters())
    title = f"{model.role.removeprefix('the ')}: {type(model.module).__name__}"
    yield f"{title}, {count:,} parameters, {'live' if model.live else 'copied'} ({model.why})"

    blocks = {block.name: block for block in member.blocks()}
    contents: dict[str | None, list[Variable | BlockInfo]] = defaultdict(list)
    placed: set[str] = set()

    def place(name: str | None) -> None:
        if name is not None and name not in placed:
            placed.add(name)
            place(blocks[name].parent)
            contents[blocks[name].parent].append(blocks[name])

    shown = [variable for variable in member.variables() if variable.kind in ("module", "op")]
    for variable in shown:
        place(variable.block)
        contents[variable.block].append(variable)
    for name in blocks:
        place(name)
    width = max((len(variable.name) for variable in shown), default=0)

    def lines(block: str | None, depth: int) -> Iterator[str]:
        indent = "  " * depth
        for item in contents[block]:
            if isinstance(item, Variable):
                dtype = str(item.dtype).removeprefix("torch.")
                yield f"{indent + item.name:<{width + 8}}  {list(item.shape)} {dtype}"
            else:
                origin = f", {os.path.basename(item.origin)}" if item.origin else ""
                yield f"{indent}{item.name} ({item.kind} block{origin})"
                yield from lines(item.name, depth + 1)

    yield from lines(None, 1)


def _term(term: Term, skipped: int) -> str:
    ends = term.ends
    loss = getattr(term.loss, "__name__", None) or " ".join(repr(term.loss).split())
    others = " and ".join(filter(None, (ends.teacher, ends.target)))
    notes = [
        f"adapter {' '.join(repr(term.adapter).split())}" if term.adapter is not None else "",
        f"mask {ends.mask}" if ends.mask else "",
        f"skipped {skipped} times" if skipped else "",
    ]
    head = f"  {term.name}: {term.weight:g} x {loss} on {ends.student} against {others}"
    return ", ".join(filter(None, (head, *notes)))


def describe(members: Members, terms: Sequence[Term], skipped: Mapping[str, int]) -> str:
    lines = [line for member in (members.student, *members.teachers) for line in _member(member)]
    lines.append("losses:" if terms else "losses: none yet")
    lines += [_term(term, skipped.get(term.name, 0)) for term in terms]
    return "\n".join(lines)
