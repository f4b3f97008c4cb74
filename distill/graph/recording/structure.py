"""Find the blocks of a recorded run: which calls lie in which loops and branches."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import nn

from distill.graph import sites
from distill.graph.bytecode import ControlFlow
from distill.graph.loops import SourceLoop
from distill.graph.program import Block, BlockKind, ModuleCall
from distill.graph.sites import RUNNER_FLOWS, LoopKinds, Site

MAIN = "main"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def _has_weights(call: ModuleCall) -> bool:
    return call.module is not None and next(call.module.parameters(), None) is not None


def _local(site: Site, parent: ModuleCall | None) -> Site:
    """The part of a site that lies within the module call `parent`."""
    return site[len(parent.site) :] if parent else site


def _callers(site: Site) -> Site:
    """A site without its innermost function. A comprehension is part of the function around it."""
    while site and sites.is_comprehension(site[-1][0]):
        site = site[:-1]
    return site[:-1]


class _BlockFinder:
    """Builds the blocks of one run as its calls are placed in them."""

    def __init__(
        self,
        calls: Sequence[ModuleCall],
        reads: Sequence[tuple[ModuleCall, Site]],
        kinds: LoopKinds,
    ) -> None:
        self.main = Block(MAIN, "main")
        self.blocks: dict[Hashable, Block] = {MAIN: self.main}
        self._kinds = kinds
        self._names: Counter[str] = Counter()
        self._find_layer_loops(calls)
        self._repeats = Counter((call.key, call.parent, call.site) for call in calls)
        # A loop over layers also makes steps where it calls one weighted module again and again.
        self._reused = {
            loops[0]
            for call in calls
            if self._is_repeated(call) and _has_weights(call)
            if (loops := sites.loops_around(_local(call.site, call.parent)))
            if not kinds.over_steps(_local(call.site, call.parent))
        }
        # The places that each data-dependent test decides on, by the line of the test.
        self._branches: dict[ControlFlow, dict[str, frozenset[int]]] = defaultdict(dict)
        for flow, place in dict.fromkeys(site[-1] for _, site in reads if site):
            if region := flow.branch_from(place):
                tests = self._branches[flow]
                tests[flow.where(place)] = tests.get(flow.where(place), frozenset()) | region

    def _is_repeated(self, call: ModuleCall) -> bool:
        return self._repeats[call.key, call.parent, call.site] > 1

    def _find_layer_loops(self, calls: Sequence[ModuleCall]) -> None:
        """Add the loops that pick a member of a container through a helper function."""
        model = calls[-1].module
        assert model is not None
        containers = (module for module in model.modules() if isinstance(module, _CONTAINERS))
        members = {child for container in containers for child in container.children()}
        for call in calls:
            if call.module in members and not isinstance(call.module, nn.RNNCellBase):
                callers = _callers(_local(call.site, call.parent))
                self._kinds.over_layers |= self._kinds.counting & set(sites.loops_around(callers))

    def _is_step(self, loop: SourceLoop, call: ModuleCall | None) -> bool:
        if loop not in self._kinds.over_layers:
            return True
        return loop in self._reused and call is not None and self._is_repeated(call)

    def _regions(
        self, site: Site, call: ModuleCall | None
    ) -> Iterator[tuple[Any, BlockKind, str, str]]:
        """The identity, kind, name and origin of each block around `site`, outermost first."""
        for depth, (flow, place) in enumerate(site):
            if name := RUNNER_FLOWS.get(flow):
                kind: BlockKind = "branch" if name == "cond" else "loop"
                yield site[:depth], kind, name, sites.source_location(site[:depth])
                continue
            regions: list[tuple[int, tuple[Any, BlockKind, str, str]]] = [
                (loop.start, (loop, "loop", "loop", flow.where(loop.header)))
                for loop in flow.loops_at(place)
                if self._is_step(loop, call)
            ]
            for origin, region in self._branches.get(flow, {}).items():
                if place in region:
                    regions.append((min(region) - 1, ((flow, origin), "branch", "if", origin)))
            yield from (region for _, region in sorted(regions, key=lambda item: item[0]))

    def block(self, outer: Block, scope: ModuleCall, *region: Any) -> Block:
        """The block of a region in `outer`, which is made when it is first asked for."""
        identity, kind, name, origin = region
        key = outer, scope.key, identity
        if key not in self.blocks:
            name = "/".join(filter(None, (scope.key if scope.parent else "", name)))
            count = self._names[name]
            self._names[name] += 1
            self.blocks[key] = Block(f"{name}@{count}" if count else name, kind, outer, origin)
        return self.blocks[key]

    def block_at(self, site: Site, scope: ModuleCall, call: ModuleCall | None = None) -> Block:
        block = self.place(scope)
        for region in self._regions(_local(site, scope), call):
            block = self.block(block, scope, *region)
        return block

    def place(self, call: ModuleCall) -> Block:
        """The block of a call, which is also noted on the call."""
        if call.block is None:
            call.block = self.block_at(call.site, call.parent, call) if call.parent else self.main
            call.looped = call.block.looped
            if call.fused and call.parent is not None:
                origin = f"nn.{type(call.parent.module).__name__}"
                call.block = self.block(call.block, call.parent, "fused", "loop", "steps", origin)
        return call.block

    def add_branch(self, scope: ModuleCall, site: Site) -> None:
        """List a data-dependent test as a block even if nothing ran under it."""
        flow, place = site[-1]
        origin = flow.where(place)
        region = self._branches.get(flow, {}).get(origin)
        # In `if a and b`, `b` already lies in the block that `a` opens.
        if region and place not in region and _local(site, scope):
            self.block(self.block_at(site, scope), scope, (flow, origin), "branch", "if", origin)


def find_blocks(
    calls: Sequence[ModuleCall], reads: Sequence[tuple[ModuleCall, Site]], kinds: LoopKinds
) -> list[Block]:
    """Give each call its block. Returns every block, each after the one that holds it.

    `reads` are the sites at which Python read a tensor's value. The last call is the model's.
    """
    finder = _BlockFinder(calls, reads, kinds)
    for call in calls:
        finder.place(call)
    for scope, site in reads:
        if site:
            finder.add_branch(scope, site)
    return list(finder.blocks.values())
