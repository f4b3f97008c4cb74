"""A model as a tree of modules, ops and blocks, folded to fit a printout or a diagram."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

from distill import blocks
from distill.graph import (
    OUTPUT,
    Block,
    ModuleCall,
    Variable,
    describe_shape,
    describe_value,
    values_in,
)
from distill.merged.members import MergedModel

# A run of repeats may have this many members in each.
_LONGEST_PERIOD = 4


@dataclass(eq=False)
class TreeNode:
    """A module, an op, a loop or a branch of a model; or a fold of several."""

    # Its name in the model, without the merged prefix.
    name: str
    # A module's class, "op", "loop" or "branch".
    kind: str
    # Its calls: one, or one for each step of a loop. A block has none.
    calls: list[ModuleCall] = field(default_factory=list)
    block: Block | None = None
    children: list["TreeNode"] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    # The nodes that it stands for, if it is a fold; and whether those are alike.
    folded: list["TreeNode"] = field(default_factory=list)

    def walk(self) -> Iterator["TreeNode"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def parameters(self) -> int:
        module = self.calls[0].module if self.calls else None
        return 0 if module is None else sum(x.numel() for x in module.parameters())

    @cached_property
    def likeness(self) -> Hashable:
        """What it shares with the nodes that it may be folded with."""
        if not self.calls:
            return self.block
        module, op = self.calls[0].module, self.name.rpartition("/")[2].partition("@")[0]
        shapes = tuple(value.shape for value in values_in(self.calls[0].output))
        return op if module is None else blocks.likeness(module), shapes

    @property
    def trips(self) -> int:
        inner = (child.trips if child.block else 1 for child in self.children)
        counts = [
            len(child.calls) if not child.calls[0].fused else child.variables[0].shape[1]
            for child in self.children
            if child.calls and (child.variables or not child.calls[0].fused)
        ]
        return max(counts, default=max(inner, default=0))

    def gives(self, prefix: str) -> str:
        """Its variables' shapes and dtypes, with each name that differs from the node's."""
        # Deeply nested parts, such as those of a cache, are only counted.
        shallow = [x for x in self.variables if x.name.count("[") < 4] or self.variables[:1]
        texts = []
        for variable in shallow[:4]:
            label = "" if variable.name == self.name else f"{prefix}{variable.name} "
            texts.append(label + describe_shape(variable.shape, variable.dtype))
        if more := len(self.variables) - len(texts):
            texts.append(f"{more} more")
        return ", ".join(texts) or describe_value(self.calls[0].output)


def _within(block: Block | None, outer: Block | None) -> list[Block]:
    """The blocks from inside `outer` down to `block`."""
    chain: list[Block] = []
    while (
        block is not None and block.kind != "main" and (outer is None or block.name != outer.name)
    ):
        chain.insert(0, block)
        block = block.parent
    return chain


def tree_of(member: MergedModel) -> TreeNode:
    """A model's recorded calls as a tree, in which each loop's body stands once."""
    names, calls = member.model.names, member.model.names.program.calls
    variables: dict[ModuleCall, list[Variable]] = {}
    for variable in names.variables().values():
        if variable.call is not None and variable.kind != "input":
            variables.setdefault(variable.call, []).append(variable)
    root = TreeNode(
        OUTPUT,
        type(member.model.module).__name__,
        [calls[-1]],
        variables=variables.get(calls[-1], []),
    )
    nodes, places = {calls[-1]: root}, dict[Hashable, TreeNode]()
    for call in sorted(calls[:-1], key=lambda call: call.start):
        assert call.parent is not None
        parent = nodes[call.parent]
        for block in _within(call.block, call.parent.block):
            if (parent, block.name) not in places:
                places[parent, block.name] = TreeNode(block.name, block.kind, block=block)
                parent.children.append(places[parent, block.name])
            parent = places[parent, block.name]
        place = (parent, call.key, call.site) if call.looped else call
        if place not in places:
            kind = "op" if call.module is None else type(call.module).__name__
            places[place] = TreeNode(call.key, kind)
            parent.children.append(places[place])
        nodes[call] = node = places[place]
        node.calls.append(call)
        if not node.variables and call in variables:
            node.variables = variables[call]
            node.name = call.key + node.variables[0].name.removeprefix(call.key).partition("[")[0]
    return root


def _repeats(nodes: list[TreeNode], start: int, pinned: Collection[TreeNode]) -> tuple[int, int]:
    """The period and the length of the longest run from `start`."""
    best = 1, 1
    for period in range(1, _LONGEST_PERIOD + 1):
        end = start
        while end < len(nodes) and nodes[end] not in pinned:
            if end >= start + period and nodes[end].likeness != nodes[end - period].likeness:
                break
            end += 1
        length = (end - start) // period * period
        best = (period, length) if length >= 2 * period and length > best[1] else best
    return best


def _span(nodes: list[TreeNode]) -> str:
    """A name for a run of nodes, such as `layers.0 to 11`."""
    first, last = nodes[0].name, nodes[-1].name
    return f"{first} to {last.removeprefix(first.rpartition('.')[0] + '.')}"


def _folded(nodes: list[TreeNode], pinned: Collection[TreeNode], most: int) -> list[TreeNode]:
    shown, start = [], 0
    while start < len(nodes):
        period, length = _repeats(nodes, start, pinned)
        run, start = nodes[start : start + length], start + length
        labels = (x.name.rpartition("/")[2] if x.kind == "op" else x.kind for x in run[:period])
        kinds = ", ".join(labels)
        kind = f"{length // period} x " + (kinds if period == 1 else f"({kinds})")
        shown.append(run[0] if length == 1 else TreeNode(_span(run), kind, folded=run))
    if len(shown) <= most:
        return shown
    # Too many that are all different: those in the middle become one.
    kept: list[TreeNode] = []
    for index, node in enumerate(shown):
        if node in pinned or not most // 2 <= index < len(shown) - most // 2 + 1:
            kept.append(node)
        elif kept[-1].kind == "...":
            kept[-1].folded += node.folded or [node]
            kept[-1].name = _span(kept[-1].folded)
        else:
            kept.append(TreeNode(node.name, "...", folded=list(node.folded or [node])))
    return kept


@dataclass(frozen=True)
class ViewOptions:
    """How much of a tree to show."""

    # How many modules deep, and whether ops show.
    depth: float
    ops: bool
    # Fold repeats, and leave at most so many children under one parent. None folds nothing.
    most: int | None = None


def viewed(
    node: TreeNode, view: ViewOptions, pinned: Collection[TreeNode], depth: int = 0
) -> TreeNode:
    """A copy with only what the view shows. The `pinned` nodes always show."""
    if node.block is None:
        depth += 1
    children = [
        child
        for child in node.children
        if child in pinned or (depth <= view.depth and (view.ops or child.kind != "op"))
    ]
    if depth > view.depth and children:  # with their neighbours, so that no gap goes unmarked
        children = [child for child in node.children if child in pinned or child.kind != "op"]
    children = children if view.most is None else _folded(children, pinned, view.most)
    return replace(node, children=[viewed(child, view, pinned, depth) for child in children])


def pinned_by(root: TreeNode, keys: Collection[str]) -> set[TreeNode]:
    """The nodes of these modules and ops, and those around them."""
    pinned: set[TreeNode] = set()

    def visit(node: TreeNode) -> bool:
        inner = [visit(child) for child in node.children]
        if any(inner) or (node.calls and node.calls[0].key in keys):
            pinned.add(node)
        return node in pinned

    visit(root)
    return pinned


def fitted(root: TreeNode, pinned: Collection[TreeNode], room: int) -> tuple[TreeNode, bool]:
    """The deepest view that has at most `room` nodes; and whether it shows everything."""

    def size(node: TreeNode) -> int:
        return sum(1 for _ in node.walk()) - 1

    if size(root) <= room:
        return root, True
    best = viewed(root, ViewOptions(1, ops=False, most=room), pinned)
    for depth in count(2):
        deeper = viewed(root, ViewOptions(depth, ops=False, most=room), pinned)
        if size(deeper) > room:
            break
        if size(deeper) == size(best) and depth > 8:
            with_ops = viewed(root, ViewOptions(depth, ops=True, most=room), pinned)
            return (with_ops if size(with_ops) <= room or not size(best) else best), False
        best = deeper
    return best, False
