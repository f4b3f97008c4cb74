"""Taps: which calls make up a variable, and how their values become one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.errors import AmbiguousVariable, ShapeMismatch
from distill.graph import sites
from distill.graph.naming import trips
from distill.graph.naming.trips import Layers
from distill.graph.program import CallSide, ModuleCall
from distill.graph.sites import Site


@dataclass(eq=False)
class CallSlot:
    """The calls that `key@k` stands for: one call, or every step of a call in a loop."""

    calls: list[ModuleCall]
    # Which call at its site it is, for a site that runs repeatedly outside any loop of steps.
    nth: int = 0
    sites: set[Site] = field(default_factory=set)
    # In a loop over layers: those of its trip.
    layers: Layers = frozenset()

    @property
    def looped(self) -> bool:
        return self.calls[0].looped

    def admits(self, site: Site) -> bool:
        """Whether a call at another site is this one, reached along another path.

        A module is itself wherever it is called from; an op is a place in the code.
        """
        is_module = self.calls[0].module is not None or self.calls[0].fused
        return all(
            sites.exclusive(known, site) and (is_module or known[-1:] == site[-1:])
            for known in self.sites
        )


def _shared_tail(first: Site, second: Site) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


class SlotMatcher:
    """Sorts the calls of one key into its slots, as they come in one run."""

    def __init__(self, slots: Iterable[CallSlot] = ()) -> None:
        self.slots: list[CallSlot] = []
        self._exact: dict[tuple[Site, int | None], CallSlot] = {}
        self._counts: Counter[Site] = Counter()
        self._filled: set[CallSlot] = set()
        # At a site in a loop over layers: the slot of each layer's trip.
        self._by_layer: dict[Site, dict[nn.Module, CallSlot]] = {}
        for slot in slots:
            self._add(slot)
            for layer in slot.layers:
                self._by_layer.setdefault(slot.calls[0].site, {})[layer] = slot

    def _add(self, slot: CallSlot) -> None:
        self.slots.append(slot)
        self._exact |= {(site, None if slot.looped else slot.nth): slot for site in slot.sites}

    def match(self, site: Site, layers: Layers | None = None) -> tuple[CallSlot | None, bool]:
        """The slot of the next call, and whether the example made that very call.

        `layers` are those of a recorded call's trip. Without them, the call is running now.
        """
        if slot := self._exact.get((site, None)):
            return slot, True
        nth = self._counts[site]
        self._counts[site] += 1
        if by_layer := self._by_layer.get(site):
            layers = trips.running_layers(site) if layers is None else layers
            slots = {by_layer[layer] for layer in layers if layer in by_layer}
            if len(slots) == 1:
                self._filled |= slots
                return slots.pop(), True
        if slot := self._exact.get((site, nth)):
            self._filled.add(slot)
            return slot, True
        unfilled = (s for s in self.slots if s not in self._filled and (s.looped or s.nth == nth))
        others = [s for s in unfilled if s.admits(site)]
        best = max(others, key=lambda s: _shared_tail(s.calls[0].site, site), default=None)
        return best, False

    def learn(self, call: ModuleCall) -> None:
        """Put a call of the example in its slot, or in a new one."""
        slot, exact = self.match(call.site)
        if slot is None or not (exact or _interchangeable(slot.calls[0], call)):
            nth = self._counts[call.site] - 1
            self._add(CallSlot([call], nth, {call.site}, trips.layers_of(call)))
            return
        slot.calls.append(call)
        slot.sites.add(call.site)
        self._exact[call.site, None if slot.looped else slot.nth] = slot


def _interchangeable(first: ModuleCall, second: ModuleCall) -> bool:
    # Calls that both ran in one pass were no alternatives, whatever their sites suggest.
    one_pass = not (first.looped or first.speculative or second.speculative)
    return first.looped == second.looped and not one_pass


@dataclass(frozen=True, eq=False)
class Tap:
    """A resolved name: the calls, the side and the part that a variable is taken from."""

    name: str
    key: str
    side: CallSide
    path: tuple[str, ...]
    # Every slot of the key, and those that the name stands for.
    slots: tuple[CallSlot, ...]
    chosen: tuple[CallSlot, ...]
    # One step of a loop, where the name asks for one.
    step: int | None = None
    # The name says that the module is called once.
    sole: bool = False

    @property
    def looped(self) -> bool:
        return any(slot.looped for slot in self.chosen)

    def takes(self, slot: CallSlot | None) -> bool:
        """Whether a call in this slot is part of the variable. None is a call in no slot."""
        if slot is None and self.sole:
            raise AmbiguousVariable(
                f"'{self.key}' is called more often on this input than on the example, so "
                f"'{self.name}' is ambiguous. Merge with an example that makes every call, or "
                f"write '{self.key}@0' for the one that the example made."
            )
        return slot in self.chosen

    def select(self, calls: Iterable[ModuleCall]) -> list[ModuleCall]:
        """Those of a run's calls that make up the variable."""
        matcher = SlotMatcher(self.slots)
        return [
            call
            for call in calls
            if call.key == self.key
            if self.takes(matcher.match(call.site, trips.layers_of(call))[0])
        ]

    def time(self, call: ModuleCall) -> int:
        """The recorder's clock when `call` gave its value."""
        return call.start if self.side == "input" else call.end

    def part(self, call: ModuleCall) -> Any:
        """The variable's part of a call's input or output."""
        return trees.pick(call.input if self.side == "input" else call.output, self.path)


def stack_steps(name: str, steps: Sequence[Any]) -> Any:
    """Stack a loop's steps on axis 1; scalars, which have no batch axis, on axis 0."""
    first = steps[0]
    if isinstance(first, Tensor):
        for index, step in enumerate(steps):
            if not isinstance(step, Tensor) or step.shape != first.shape:
                raise ShapeMismatch(
                    f"The steps of '{name}' cannot be stacked: step 0 is {list(first.shape)} and "
                    f"step {index} is {list(getattr(step, 'shape', ()))}. Name one step with '@'."
                )
        return torch.stack(list(steps), min(1, first.ndim))
    parts = [trees.parts_of(step) for step in steps]
    if parts[0] is None or any(part is None or part.keys() != parts[0].keys() for part in parts):
        return list(steps)
    stacked = {key: stack_steps(name, [part[key] for part in parts if part]) for key in parts[0]}
    return trees.rebuild(first, stacked)


def combine(name: str, values: Sequence[Any], looped: bool, step: int | None) -> Any:
    """A variable's value from those of its calls; None if it did not run."""
    values = [value for value in values if value is not None]
    if step is not None:
        return values[step] if step < len(values) else None
    if not values:
        return None
    return stack_steps(name, values) if looped else values[-1]
