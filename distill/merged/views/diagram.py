"""The models side by side, with their losses between them. Graphviz lays it out."""

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import cached_property
from html import escape
from pathlib import Path

from distill.errors import InputError, MissingPackage
from distill.files import write_text
from distill.graph import OUTPUT, Mark, ModuleCall, Op, Value, values_in
from distill.merged.members import MergedModel, MergedModels
from distill.merged.terms.term import Term
from distill.merged.views import outline, show
from distill.merged.views.outline import TreeNode

_COLOURS = {"teacher": ("#f3f4f6", "#6b7280"), "student": ("#eff6ff", "#2563eb")}
_LOSS = "#d97706"
_LONGEST_LINE = 48


def _quoted(*lines: str) -> str:
    """The lines as one label of the DOT language, in which every character stands for itself."""
    shortened = (x if len(x) <= _LONGEST_LINE else "…" + x[1 - _LONGEST_LINE :] for x in lines if x)
    plain = ("".join(c if c.isprintable() else " " for c in line) for line in shortened)
    return '"' + "\\n".join(escape(x).replace("\\", "\\\\") for x in plain) + '"'


def _kind(node: TreeNode) -> str:
    return show.block_note(node) if node.block else node.kind


def _shape(node: TreeNode) -> str:
    last = (node.folded or [node])[-1]
    return " x ".join(map(str, last.variables[0].shape)) if last.variables else ""


class _ModelBoxes:
    """One model's boxes, and the flow between them."""

    def __init__(self, member: MergedModel, names: Sequence[str], number: int, room: int) -> None:
        self.member, self._number, whole = member, number, outline.tree_of(member)
        self.root = outline.fitted(
            whole, outline.pinned_by(whole, show.keys_of(member, names)), room
        )[0]
        self._ids = {node: f"m{number}_{index}" for index, node in enumerate(self.root.walk())}
        self._boxes: dict[ModuleCall, str] = {}
        for node in (x for x in self.root.walk() if not x.children and x is not self.root):
            inner = (leaf for part in node.folded or [node] for leaf in part.walk())
            self._boxes |= {call: self._ids[node] for leaf in inner for call in leaf.calls}
        self.first, self.last = f"m{number}_in", f"m{number}_out"
        self._makers: dict[Value, set[str]] = {}
        self.edges = self._flow()

    def _flow(self) -> list[tuple[str, str]]:
        """The edges between boxes. An op that has no box passes its sources on."""
        program, makers = self.member.model.names.program, self._makers
        edges: dict[tuple[str, str], None] = {}
        makers |= {value: {self.first} for value in program.body.inputs}
        running: list[str | None] = [None]
        steps = list(program.body.walk())
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            if isinstance(step, Mark) and step.call.module is not None and step.call.parent:
                if step.side == "input":
                    running.append(running[-1] or self._boxes.get(step.call))
                elif box := running.pop():
                    self._arrive(box, values_in(step.call.output), edges)
            elif isinstance(step, Op):
                op_box = None
                if isinstance(following, Mark) and not following.call.module:
                    op_box = self._boxes.get(following.call)
                sources = set[str]().union(*(makers.get(value, ()) for value in step.reads))
                if box := running[-1] or op_box:
                    edges |= {(source, box): None for source in sorted(sources - {box})}
                makers |= dict.fromkeys(step.results, {box} if box else sources)
        self._arrive(self.last, values_in(program.calls[-1].output), edges)
        return list(edges)

    def _arrive(self, box: str, values: list[Value], edges: dict[tuple[str, str], None]) -> None:
        for value in values:
            edges |= {
                (source, box): None for source in sorted(self._makers.get(value, set()) - {box})
            }
            if box != self.last:
                self._makers[value] = {box}

    def box_of(self, name: str) -> str:
        """The box that a variable comes from."""
        is_output = show.keys_of(self.member, [name]) == {OUTPUT}
        variable = None if is_output else self.member.variable(name)
        call = None if variable is None else variable.call
        if variable is None or call is None or call.parent is None:
            return self.last
        made = sorted(self._makers.get(variable.value, ())) if variable.value else []
        return self._boxes.get(call) or next(iter(made), self.last)

    def _lines(self, node: TreeNode) -> Iterator[str]:
        for child in node.children:
            name, short_name = self._ids[child], child.name.removeprefix(f"{node.name}.")
            short_name = child.name if short_name[:1].isdigit() else short_name
            if child.children:
                title = f"{short_name}: {_kind(child)}"
                style = "dashed,rounded" if child.block else "rounded"
                yield f"subgraph cluster_{name} {{ label={_quoted(title)}"
                yield f'style="{style}" color="#9ca3af" fontsize=10 labeljust=l'
                yield from self._lines(child)
                yield "}"
            else:
                kind = "" if child.kind == "op" else _kind(child)
                label = _quoted(short_name, "  ".join(filter(None, (kind, _shape(child)))))
                yield f"{name} [label={label}{' peripheries=2' if child.folded else ''}]"

    def lines(self) -> Iterator[str]:
        model = self.member.model
        fill, ink = _COLOURS["teacher" if model.frozen else "student"]
        title = _quoted(
            *show.heading(self.member).rsplit(", ", 1), "live" if model.live else "copied"
        )
        yield f"subgraph cluster_{self._number} {{ label={title}"
        yield f'style="filled,rounded" fillcolor="{fill}" color="{ink}"'
        yield f'node [color="{ink}"] edge [color="{ink}"]'
        yield f'{self.first} [label="inputs" shape=oval]'
        yield from self._lines(self.root)
        yield f"{self.last} [label={_quoted('output', _shape(self.root))} shape=oval]"
        yield from (f"{start} -> {end} [weight=8]" for start, end in self.edges)
        yield "}"

    def table(self, node: TreeNode | None = None) -> str:
        parts = []
        for child in (node or self.root).children:
            name = escape(self.member.prefix + child.name)
            row = f"<code>{name}</code> {escape(_kind(child))} {_shape(child)}"
            inner = f"<details open><summary>{row}</summary>{self.table(child)}</details>"
            parts.append(inner if child.children else f"<div>{row}</div>")
        return f'<div style="margin-left:1.2em">{"".join(parts)}</div>'


class Diagram:
    """A picture of the merged models and their losses. It shows by itself in a notebook."""

    def __init__(self, members: MergedModels, terms: Sequence[Term], boxes: int) -> None:
        if type(boxes) is not int or boxes < 2:
            raise InputError(f"boxes is a whole number from 2, not {boxes!r}.")
        names, self._members, self._terms = show.tapped(members, terms), members, terms
        self._sides = {
            member: _ModelBoxes(member, names[member], number, boxes)
            for number, member in enumerate(members)
        }

    @property
    def dot(self) -> str:
        """The diagram in Graphviz's language."""
        lines = [
            "digraph merged { fontname=Helvetica fontsize=12 nodesep=0.3 ranksep=0.25 newrank=true",
            "node [fontname=Helvetica fontsize=10 shape=box height=0.3]",
            'node [style="filled,rounded" fillcolor=white]',
            "edge [arrowsize=0.6]",
            *(line for side in self._sides.values() for line in side.lines()),
        ]
        for index, term in enumerate(self._terms):
            loss = getattr(term.loss, "__name__", type(term.loss).__name__)
            label = _quoted(term.name, "" if loss == term.name else loss)
            lines.append(f'loss{index} [label={label} color="{_LOSS}" fillcolor="#fffbeb"]')
            all_ends = (link.ends for link in term.all_links())
            names = (name for ends in all_ends for name in (*ends.student, *ends.teacher))
            for member, name in dict.fromkeys(map(self._members.find, names)):
                box = self._sides[member].box_of(name)
                lines.append(f'{box} -> loss{index} [color="{_LOSS}" style=dashed]')
        return "\n".join([*lines, "}"])

    @cached_property
    def svg(self) -> str:
        if (program := shutil.which("dot")) is None:
            raise MissingPackage(
                "A diagram needs Graphviz's program `dot`. Install the package graphviz with apt, "
                "brew or conda."
            )
        done = subprocess.run(
            [program, "-Tsvg"], input=self.dot, capture_output=True, encoding="utf-8"
        )
        if "<svg" not in done.stdout:
            raise MissingPackage(f"Graphviz cannot draw the diagram: {done.stderr.strip()}")
        return done.stdout[done.stdout.index("<svg") :]

    def table(self) -> str:
        """The same boxes as folding HTML, which needs no Graphviz."""
        cells = (
            f'<td style="vertical-align:top;text-align:left"><b>{escape(show.heading(member))}</b>'
            f"{side.table()}</td>"
            for member, side in self._sides.items()
        )
        losses = escape(show.describe_losses(self._terms, {}))
        return f"<table><tr>{''.join(cells)}</tr></table><pre>{losses}</pre>"

    def _repr_html_(self) -> str:
        try:
            inline = re.sub(r' xmlns(:xlink)?="[^"]*"', "", self.svg, count=2)
            return inline.replace("<svg", '<svg style="max-width:100%;height:auto"', 1)
        except MissingPackage:
            return self.table()

    def save(self, path: str | Path) -> None:
        """Write it as .svg, .dot, or .html, which falls back on the table."""
        makers = {
            ".svg": lambda: self.svg,
            ".dot": lambda: self.dot,
            ".html": lambda: f'<!doctype html><meta charset="utf-8">{self._repr_html_()}',
        }
        if (make := makers.get(Path(path).suffix.lower())) is None:
            raise InputError(f"A diagram's file ends in {', '.join(makers)}, unlike '{path}'.")
        write_text(path, make())
