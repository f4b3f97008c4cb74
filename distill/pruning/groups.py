"""Gather cells into groups, which have to lose the same share of their channels."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from distill.pruning.analysis import Analysis
from distill.pruning.cells import Cells
from distill.pruning.channels import Axis, ChannelRole
from distill.pruning.equations import Equations, Violation
from distill.pruning.tracking import LayerAxes

KINDS = ("heads", "recurrent", "residual", "mlp", "channels")
# How many random amounts in a row must fit, before the groups are taken as they are.
_TRIALS = 6


@dataclass(frozen=True)
class Group:
    """Channels of one or more layers that shrink together."""

    name: str
    # Of `KINDS`. A group has several where the model ties its heads to its width, say.
    kinds: tuple[str, ...]
    # How many channels its first layer has in it.
    channels: int
    # It can lose any number of this many equal parts, but the last.
    parts: int
    # The layers that make its channels.
    layers: tuple[str, ...]
    # Each of its cells, with how many channels of a layer go with one part.
    cells: Mapping[int, int] = field(repr=False, compare=False)


class Grouping:
    """A model's groups of channels, which are joined or frozen where its sizes demand it."""

    def __init__(self, analysis: Analysis) -> None:
        self._facts = facts = analysis.facts
        self.cells = Cells(facts)
        self.equations = Equations(facts, self.cells, analysis.sizes)
        count = len(self.cells.members)
        self._linked = {cell: frozenset({cell}) for cell in range(count)}
        self._frozen: dict[int, str] = {}
        self._makers: dict[int, dict[str, LayerAxes]] = defaultdict(dict)
        self._spans = [math.inf] * count
        for layer in facts.layers:
            for cell, _ in self.cells.width(layer.made).shares:
                self._makers[cell].setdefault(layer.name, layer)
            for axis in (layer.made, *([] if layer.taken is None else [layer.taken])):
                for cell, share in self.cells.width(axis).shares:
                    self._spans[cell] = min(self._spans[cell], share)
        self._roles = list(map(facts.channels.role, self.cells.members))
        self.groups = self._find_groups()
        self._try_random_amounts()

    def _kind(self, cell: int) -> str:
        role, makers = self._roles[cell], self._makers[cell].values()
        if ChannelRole.HEADS in role or ChannelRole.RECURRENT in role:
            return "heads" if ChannelRole.HEADS in role else "recurrent"
        if ChannelRole.RESIDUAL in role and len(makers) > 1:
            return "residual"
        return "mlp" if all(layer.dense for layer in makers) else "channels"

    def _parts(self, cells: Iterable[int]) -> int:
        return math.gcd(*(len(self.cells.members[cell]) for cell in cells))

    def _find_groups(self) -> list[Group]:
        order = {id(layer): index for index, layer in reversed(list(enumerate(self._facts.layers)))}
        prunable = []
        for cells in set(self._linked.values()):
            made = [cell for cell in sorted(cells) if self._makers[cell]]
            is_read = any(ChannelRole.READ in self._roles[cell] for cell in cells)
            if made and is_read and cells.isdisjoint(self._frozen) and self._parts(cells) > 1:
                makers = (layer for cell in made for layer in self._makers[cell].values())
                layers = sorted(makers, key=lambda layer: order[id(layer)])
                inside = np.flatnonzero(np.isin(self.cells.of(layers[0].made), made))
                prunable.append((order[id(layers[0])], int(inside[0]), len(inside), made, layers))
        groups, names = [], set()
        for _, start, channels, made, layers in sorted(prunable, key=lambda entry: entry[:2]):
            name, parts = layers[0].name, self._parts(self._linked[made[0]])
            if channels < len(layers[0].made) or name in names:
                name += f"[{start}:]"
            while name in names:
                name += "'"
            names.add(name)
            kinds = tuple(x for x in KINDS if x in map(self._kind, made))
            widths = {
                cell: len(self.cells.members[cell]) // parts * int(self._spans[cell])
                for cell in made
            }
            layer_names = tuple(dict.fromkeys(layer.name for layer in layers))
            groups.append(Group(name, kinds, channels, parts, layer_names, widths))
        return groups

    def removed(self, parts: Mapping[str, int]) -> list[int]:
        """How many channels each cell loses, when each group loses so many parts."""
        removed = [0] * len(self.cells.members)
        for group in self.groups:
            for cell in self._linked[next(iter(group.cells))]:
                whole = len(self.cells.members[cell])
                removed[cell] = whole // group.parts * parts.get(group.name, 0)
        return removed

    def _try_random_amounts(self) -> None:
        """Find the ties that only Python's sizes make, before any amount is asked for."""
        generator, fitted = random.Random(0), 0
        while fitted < _TRIALS:
            parts = {}
            for group in self.groups:
                lost = generator.randint(1, group.parts // 2)
                if not fitted or generator.random() < 0.6:
                    parts[group.name] = lost
            fitted = 0 if self.mend(self.equations.solve(self.removed(parts))[1]) else fitted + 1

    def mend(self, violations: list[Violation]) -> bool:
        """Join the groups that broke an equation together, and freeze one that did alone.

        Returns whether there was anything to mend.
        """
        firsts = (next(iter(group.cells)) for group in self.groups)
        leaders = {cell: first for first in firsts for cell in self._linked[first]}
        for cells, trouble in violations:
            involved = {leaders[cell] for cell in cells if cell in leaders}
            # What nothing reads is no group, and yet may follow one.
            idle = {x for x in cells if x not in leaders and self._may_follow(x)}
            joined = frozenset().union(*(self._linked[cell] for cell in involved | idle))
            self._linked.update(dict.fromkeys(joined, joined))
            if len(involved | idle) == 1 or self._parts(joined) == 1:
                self._frozen.update(dict.fromkeys(joined, trouble))
        if violations:
            self.groups = self._find_groups()
        return bool(violations)

    def _may_follow(self, cell: int) -> bool:
        cells = self._linked[cell]
        return cells.isdisjoint(self._frozen) and self._parts(cells) > 1

    def freeze(self, axes: Iterable[Axis], reason: str) -> bool:
        """Freeze the cells on these axes. Returns whether that froze any group."""
        cells = {cell for axis in axes for cell, _ in self.cells.width(axis).shares}
        for cell in cells:
            for linked in self._linked[cell]:
                self._frozen.setdefault(linked, reason)
        before, self.groups = self.groups, self._find_groups()
        return len(self.groups) < len(before)

    def frozen(self) -> dict[str, list[str]]:
        """Each reason for which channels stay, with the layers that make them."""
        layers: dict[str, dict[str, None]] = defaultdict(dict)
        for layer in self._facts.layers:
            shares = self.cells.width(layer.made).shares
            cells = (linked for cell, _ in shares for linked in self._linked[cell])
            reasons = [self._frozen[cell] for cell in cells if cell in self._frozen][:1]
            for reason in reasons + self._facts.channels.reasons(layer.made):
                layers[reason][layer.name] = None
        return {reason: list(names) for reason, names in layers.items()}
