"""The text of `print(merged)`."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from distill.errors import InputError, UnknownVariable, nearest
from distill.graph import Op, describe_arguments, describe_value, drop_dead_ops, placement_of
from distill.merged.members import MergedModel, MergedModels
from distill.merged.terms.links import Link
from distill.merged.terms.term import Term
from distill.merged.views import outline
from distill.merged.views.outline import TreeNode, ViewOptions
from distill.patterns import matches

# The lines of the default printout, and the least that each model gets of them.
_SCREEN, _LEAST_ROOM = 60, 16
EVERYTHING = "all"


def tapped(members: MergedModels, terms: Sequence[Term]) -> dict[MergedModel, list[str]]:
    """Each model's variables that the terms read, by their names in that model."""
    names = (name for term in terms for link in term.all_links() for name in link.ends.variables)
    return {member: list(wanted.values()) for member, wanted in members.wanted(names).items()}


def keys_of(member: MergedModel, names: Collection[str]) -> set[str]:
    """The keys of the modules and ops that make these variables."""
    return {tap.key for tap in member.model.resolve(list(names))[0]}


def heading(member: MergedModel) -> str:
    model = member.model
    count = sum(parameter.numel() for parameter in model.module.parameters())
    return f"{model.role.removeprefix('the ')}: {type(model.module).__name__}, {count:,} parameters"


def block_note(node: TreeNode) -> str:
    """A loop's or a branch's kind, its place in the source, and any trips."""
    assert node.block is not None
    notes = [f"{node.kind} block"]
    if node.block.origin:
        notes.append(os.path.basename(node.block.origin))
    if node.kind == "loop":
        notes.append("1 trip" if node.trips == 1 else f"{node.trips} trips")
    return ", ".join(notes)


@dataclass
class _Printer:
    """Turns one model's tree into rows of a name, a kind and a description."""

    member: MergedModel
    # The device that goes without saying; the modules and ops that no loss needs.
    usual: str
    dropped: Collection[str]
    with_weights: bool

    def _weights(self, module: nn.Module | None, key: str) -> Iterator[tuple[str, str, str]]:
        """Rows for a module's tensors, and for those of its parts that are never called."""
        names = self.member.model.names
        pending = [] if module is None or not self.with_weights else [(key, module)]
        for path, part in pending:
            for kind, table in (("parameter", part._parameters), ("buffer", part._buffers)):
                for name, tensor in table.items():
                    if tensor is not None:
                        yield f"{path}.{name}".lstrip("."), kind, describe_value(tensor, self.usual)
            inner = ((f"{path}.{name}".lstrip("."), x) for name, x in part.named_children())
            pending += [(name, x) for name, x in inner if not names.has_run(names.keys.get(x, ""))]

    def rows(self, node: TreeNode, depth: int) -> Iterator[tuple[str, str, str]]:
        prefix, indent = self.member.prefix, "  " * depth
        name = indent + prefix + node.name
        if node.block is not None:
            yield name, "", f"({block_note(node)})"
        elif depth:
            parts = node.folded or [node]
            first, last = parts[0], parts[-1]
            takes = first.calls[0].takes if first.calls else ""
            count = sum(part.parameters for part in parts)
            notes = f", {count:,} parameters" if count else ""
            if all(part.calls and part.calls[0].key in self.dropped for part in parts):
                notes += ", dropped"
            gives = last.gives(prefix) if last.calls else ""
            takes = takes.replace(f" {self.usual}", "")
            yield name, node.kind, f"{takes} -> {gives}{notes}".lstrip()
        for call in node.calls[:1]:
            for path, kind, text in self._weights(call.module, call.key if depth else ""):
                yield f"{indent}  {prefix}{path}", kind, text
        for child in node.children:
            yield from self.rows(child, depth + 1)


def _dropped(member: MergedModel, names: Sequence[str]) -> tuple[set[str], str]:
    """The calls that a copied teacher leaves out, and how many ops that is."""
    model = member.model
    if model.live or not names:
        return set(), ""
    program = model.names.program
    ops = [step for step in program.body.walk() if isinstance(step, Op) and step.results]
    kept = drop_dead_ops(program, model.resolve(names)[0]).ops.intersection(ops)
    needed = {f"{op.scope}/{op.name}" for op in kept} | {op.scope for op in kept}
    for call in program.calls:  # inner ones come first
        if call.key in needed and call.parent is not None:
            needed.add(call.parent.key)
    running = {op.scope for op in ops} | {call.parent.key for call in program.calls if call.parent}
    dropped = {
        call.key
        for call in program.calls
        if call.key in running or not (call.module or call.fused or call.derived)
    }
    return dropped - needed, f", {len(ops) - len(kept):,} of {len(ops):,} ops dropped"


def _member(
    member: MergedModel,
    names: Sequence[str],
    depth: int | str | None,
    pattern: str | None,
    room: int,
) -> Iterator[str]:
    model, root = member.model, outline.tree_of(member)
    is_whole = depth == EVERYTHING or pattern is not None
    if pattern is not None:
        root = _matching(root, member.prefix, pattern) or TreeNode("", "")
    if isinstance(depth, int):
        root = outline.viewed(root, ViewOptions(depth, ops=False), ())
    elif not is_whole:
        root, is_whole = outline.fitted(root, outline.pinned_by(root, keys_of(member, names)), room)
    placements = [placement_of(weight) for weight in model.module.parameters()] or ["cpu"]
    usual = max(set(placements), key=placements.count)
    dropped, count = _dropped(member, names)
    yield f"{heading(member)} on {usual}, {'live' if model.live else 'copied'} ({model.why}){count}"
    if not root.calls:
        return
    yield f"  takes {describe_arguments(*model.example, usual)}"
    rows = list(_Printer(member, usual, dropped, with_weights=is_whole).rows(root, 0))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    for name, kind, text in rows:
        yield f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {text}" if kind else f"{name} {text}"
    is_one = [variable.name for variable in root.variables] == [root.name]
    label = f"{member.prefix}{root.name} " if is_one else ""
    yield f"  gives {label}{root.gives(member.prefix)}"


def _matching(node: TreeNode, prefix: str, pattern: str) -> TreeNode | None:
    """The nodes that match, with all inside them and the way to them."""
    if matches(pattern, prefix + node.name) or matches(pattern, node.name):
        return node
    children = [x for child in node.children if (x := _matching(child, prefix, pattern))]
    return replace(node, children=children) if children else None


def _one_line(thing: object) -> str:
    return getattr(thing, "__name__", None) or " ".join(repr(thing).split())


def _link(link: Link, shared: bool) -> str:
    ends = link.ends
    others = " and ".join(filter(None, (", ".join(ends.teacher), ends.target)))
    share = f"{link.share:.3g} x " if shared else ""
    adapters = (_one_line(adapter) for adapter in link.adapters if adapter is not None)
    parts = [
        f"against {share}{others}" if others else "",
        *(f"adapter {text}" for text in adapters),
    ]
    return ", ".join(filter(None, parts))


def _term(term: Term, skipped: int) -> str:
    links = term.all_links()
    weight = _one_line(term.weight) if callable(term.weight) else f"{term.weight:g}"
    ends, kind = links[0].ends, "" if term.balance is None else "balanced "
    head = f"  {term.name}: {weight} x {kind}{_one_line(term.loss)} on {', '.join(ends.student)} "
    notes = [
        head + " and ".join(_link(link, shared=len(links) > 1) for link in links),
        f"mask {ends.mask}{ends.modifier}" if ends.mask else "",
        f"skipped {skipped} times" if skipped else "",
    ]
    return ", ".join(filter(None, notes)).rstrip()


def describe_losses(terms: Sequence[Term], skipped: Mapping[str, int]) -> str:
    """The printout's lines for the terms."""
    lines = (_term(term, skipped.get(term.name, 0)) for term in terms)
    return "\n".join(["losses:" if terms else "losses: none yet", *lines])


def describe(
    members: MergedModels, terms: Sequence[Term], depth: int | str | None, pattern: str | None
) -> str:
    """The printout's lines for the models."""
    if depth not in (None, EVERYTHING) and (type(depth) is not int or depth < 1):
        raise InputError(f"depth is a whole number from 1, or '{EVERYTHING}', not {depth!r}.")
    names, models = tapped(members, terms), (members.student, *members.teachers)
    room = max((_SCREEN - len(terms) - 2) // len(models) - 3, _LEAST_ROOM)
    lines = [
        line for member in models for line in _member(member, names[member], depth, pattern, room)
    ]
    if pattern is not None and len(lines) == len(models):
        near = ", ".join(nearest(pattern, members.variables()))
        raise UnknownVariable(f"Nothing matches '{pattern}'. Nearest: {near}.")
    return "\n".join(lines)
