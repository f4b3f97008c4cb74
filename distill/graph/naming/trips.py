"""Which layer's trip of a loop over layers a call belongs to.

In `for layer in layers: x = x + layer(x)`, the calls of `add` differ only in that. Counting them
would give each its neighbour's number once a layer is dropped.
"""

from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

from distill.graph import sites
from distill.graph.loops import SourceLoop
from distill.graph.program import ModuleCall
from distill.graph.sites import Site

Layers = frozenset[nn.Module]

_layers: WeakKeyDictionary[ModuleCall, Layers] = WeakKeyDictionary()


def _innermost_loop(site: Site) -> tuple[int, SourceLoop] | None:
    """The innermost loop around a site, with the depth of the function that holds it."""
    for depth in reversed(range(len(site))):
        flow, place = site[depth]
        if loops := flow.loops_at(place):
            return depth, loops[-1]
    return None


def note_layers(calls: Iterable[ModuleCall]) -> None:
    """Tie each call that a loop over layers repeats to the layers of its trip."""
    repeats: dict[tuple[str, Site], list[ModuleCall]] = defaultdict(list)
    for call in calls:
        if not call.looped:
            repeats[call.key, call.site].append(call)
    repeated = [group for group in repeats.values() if len(group) > 1]
    if not repeated:
        return
    by_site: dict[Site, list[ModuleCall]] = defaultdict(list)
    for call, *others in repeats.values():
        # The parts of an `nn.Sequential` are called at the same site as the whole.
        is_outermost = call.parent is not None and call.parent.site != call.site
        if call.module is not None and is_outermost and not others:
            by_site[call.site].append(call)
    for group in repeated:
        loop = _innermost_loop(group[0].site)
        if loop is None:
            continue
        # The places in the same loop that call another module on every one of these trips.
        columns = [
            sorted(layers, key=lambda call: call.start)
            for site, layers in by_site.items()
            if len(layers) == len(group) and _innermost_loop(site) == loop
            if site[: loop[0]] == group[0].site[: loop[0]]
        ]
        for trip, call in enumerate(group if columns else ()):
            modules = (column[trip].module for column in columns)
            _layers[call] = frozenset(module for module in modules if module is not None)


def layers_of(call: ModuleCall) -> Layers:
    """The layers of a recorded call's trip; empty if it is in no loop over layers."""
    return _layers.get(call, frozenset())


def running_layers(site: Site) -> Layers:
    """The modules that the variables of the loop around a running call hold, with their parts."""
    loop = _innermost_loop(site)
    if loop is None:
        return frozenset()
    code = site[loop[0]][0].code
    frame = next((frame for frame in sites.frames(None) if frame.f_code is code), None)
    held = [] if frame is None else [frame.f_locals.get(name) for name in loop[1].targets]
    return frozenset(part for x in held if isinstance(x, nn.Module) for part in x.modules())
