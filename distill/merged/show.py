"""The text of `print(merged)`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from distill.graph.names import Variable
from distill.merged.links import Link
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


def _one_line(thing: object) -> str:
    return getattr(thing, "__name__", None) or " ".join(repr(thing).split())


def _link(link: Link, shared: bool) -> str:
    ends = link.ends
    others = " and ".join(filter(None, (", ".join(ends.teacher), ends.target)))
    adapters = (_one_line(adapter) for adapter in link.adapters if adapter is not None)
    parts = [
        f"against {f'{link.share:.3g} x ' * shared}{others}" if others else "",
        *(f"adapter {text}" for text in adapters),
    ]
    return ", ".join(filter(None, parts))


def _term(term: Term, skipped: int) -> str:
    links = term.all_links()
    weight = _one_line(term.weight) if callable(term.weight) else f"{term.weight:g}"
    ends, kind = links[0].ends, "" if term.balance is None else "balanced "
    head = f"  {term.name}: {weight} x {kind}{_one_line(term.loss)} on {', '.join(ends.student)} "
    notes = [
        head + " and ".join(_link(link, len(links) > 1) for link in links),
        f"mask {ends.mask}{ends.modifier}" if ends.mask else "",
        f"skipped {skipped} times" if skipped else "",
    ]
    return ", ".join(filter(None, notes)).rstrip()


def describe_losses(terms: Sequence[Term], skipped: Mapping[str, int]) -> str:
    lines = (_term(term, skipped.get(term.name, 0)) for term in terms)
    return "\n".join(["losses:" if terms else "losses: none yet", *lines])


def describe(members: Members, terms: Sequence[Term], skipped: Mapping[str, int]) -> str:
    lines = [line for member in (members.student, *members.teachers) for line in _member(member)]
    return "\n".join([*lines, describe_losses(terms, skipped)])
