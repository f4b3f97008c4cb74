"""Copy a recorded program into a `torch.fx` graph, under a prefix."""

import keyword
import operator
import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import has_side_effect

from distill import trees
from distill.graph import modes, operators, private, sites
from distill.graph.naming.taps import combine
from distill.graph.ops import attention, recurrent
from distill.graph.passes.drop_dead_ops import KeptOps
from distill.graph.program import Body, Mark, Op, Program, Value
from distill.graph.running import guards

_METHODS = {id(getattr(Tensor, name)): name for name in dir(Tensor)}
_SUBSCRIPTS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


@has_side_effect
def invoke(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call what generated code cannot refer to by name."""
    return target(*args, **kwargs)


def gather(index: int, name: str, looped: bool, step: int | None, *tapped: Any) -> Any:
    """One tap's value, from lists of `(index of a tap, value)` in the order run."""
    values = [value for group in tapped for owner, value in group if owner == index]
    return combine(name, values, looped, step)


def concatenate(*tapped: Any) -> list[Any]:
    return [item for group in tapped for item in group]


@lru_cache(maxsize=4096)
def _has_name(function: Any) -> bool:
    """Whether the name that fx would write for `function` leads back to it."""
    try:
        package, _, path = private.name_in_generated_code(function).partition(".")
        return package == "torch" and operator.attrgetter(path)(torch) is function
    except (AttributeError, RuntimeError):
        return False


class GraphBuilder:
    """An fx graph under construction, and the objects that its `get_attr` nodes refer to."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._attributes: dict[str, Any] = {}
        self._nodes: dict[tuple[str, int], fx.Node] = {}
        self._repeats = 0
        # The recorded op that each node is a copy of.
        self.origins: dict[fx.Node, Op] = {}

    def attribute(self, name: str, value: Any) -> fx.Node:
        """The node that fetches `value`, under `name` or a free name like it."""
        if (name, id(value)) not in self._nodes:
            # The name becomes Python source, and comes from the user's model.
            parts = re.sub(r"[^\w.]", "_", name, flags=re.ASCII).split(".")
            stem = ".".join(f"{part}_" if keyword.iskeyword(part) else part for part in parts)
            target = stem
            while target in self._attributes:
                self._repeats += 1
                target = f"{stem}_{self._repeats}"
            self._attributes[target] = value
            self._nodes[name, id(value)] = self.graph.create_node("get_attr", target)
        return self._nodes[name, id(value)]

    def held(self, node: fx.Node) -> Any:
        """The object that a `get_attr` node fetches."""
        return self._attributes[str(node.target)]

    def constant(self, value: Any) -> Any:
        return value if type(value) in trees.LITERALS else self.attribute("constant", value)

    def call(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> fx.Node:
        return self.graph.create_node("call_function", function, args, name=name)

    def call_module(self, name: str, module: torch.nn.Module, *args: Any) -> fx.Node:
        self._attributes[name] = module
        return self.graph.create_node("call_module", name, args)

    def finish(self, result: Any, class_name: str) -> fx.GraphModule:
        self.graph.output(result)
        self.graph.lint()
        return fx.GraphModule(self._attributes, self.graph, class_name)


class _Copier:
    """Copies one body into a graph. A value from an outer body becomes an extra input."""

    def __init__(self, builder: GraphBuilder, kept: KeptOps, prefix: str) -> None:
        self.builder = builder
        self.nodes: dict[Value, fx.Node] = {}
        self.captured: list[Value] = []
        # Lists of (index of a tap, value), and control-flow ops' nodes that give such lists.
        self.tapped: list[Any] = []
        self.carried: dict[fx.Node, set[int]] = {}
        self._kept, self._prefix = kept, prefix
        self._last_input: fx.Node | None = None

    def add_input(self, value: Value, name: str) -> fx.Node:
        graph, last = self.builder.graph, self._last_input
        with graph.inserting_after(last) if last else graph.inserting_before(None):
            self._last_input = self.nodes[value] = graph.placeholder(f"{name}_{len(self.nodes)}")
        return self._last_input

    def _node(self, value: Value) -> fx.Node:
        if value not in self.nodes:
            self.captured.append(value)
            self.add_input(value, "outer")
        return self.nodes[value]

    def argument(self, item: Any, node: Callable[[Value], Any] | None = None) -> Any:
        """Re-point every reference in `item` at its copy. All else keeps its value and type."""
        if isinstance(item, Value):
            return (node or self._node)(item)
        if isinstance(item, trees.Composite):
            keys = self.builder.constant(tuple(item.parts))
            parts = self.argument(list(item.parts.values()), node)
            return self.builder.call(_rebuild, self.builder.constant([item.shell]), keys, parts)
        if type(item) in (tuple, list, dict, slice):
            parts = trees.parts_of(item) or {}
            return trees.rebuild(item, {key: self.argument(x, node) for key, x in parts.items()})
        return self.builder.constant(item)

    def copy_body(self, body: Body) -> None:
        for step in body.steps:
            if isinstance(step, Op):
                if step in self._kept.ops:
                    self.copy_op(step)
            elif step in self._kept.tapped:
                self._tap(step)

    def _tap(self, mark: Mark) -> None:
        def snapshot(value: Value) -> fx.Node:
            if (mark, value) in self._kept.overwritten:
                return self.builder.graph.call_method("clone", (self._node(value),))
            return self._node(value)

        if not self.tapped or not isinstance(self.tapped[-1], list):
            self.tapped.append([])
        self.tapped[-1] += [(i, self.argument(x, snapshot)) for i, x in self._kept.tapped[mark]]

    def _sub_block(self, op: Op, body: Body, index: int) -> tuple[fx.Node, tuple[fx.Node, ...]]:
        """Copy a control-flow op's body. Returns the nodes of its graph and of what it captures."""
        inner = _Copier(GraphBuilder(), self._kept, self._prefix)
        if body.outputs is None:
            inner.builder.graph.placeholder("*operands")
            result: Any = inner.builder.call(
                guards.untraced, f"{op.name} at {sites.source_location(op.site)}"
            )
        else:
            for value in body.inputs:
                inner.add_input(value, "operand")
            inner.copy_body(body)
            tapped: Any = inner.builder.call(concatenate, *inner.tapped) if inner.tapped else []
            result = inner.argument(body.outputs), tapped
        name = f"{self._prefix}{op.name}_body{index}".replace(".", "_")
        graph = self.builder.attribute(name, inner.builder.finish(result, "Body"))
        return graph, tuple(map(self._node, inner.captured))

    def copy_op(self, op: Op) -> None:
        builder, target = self.builder, op.target
        blocks = {body: self._sub_block(op, body, i) for i, body in enumerate(op.bodies)}
        args = [blocks[x][0] if isinstance(x, Body) else self.argument(x) for x in op.args]
        kwargs = self.argument(op.kwargs)
        if blocks:
            args.append(tuple(captured for _, captured in blocks.values()))
        for part, value in op.parts.items():
            if value in self._kept.values:
                derive: tuple[Any, ...] = (attention.derive, op.name, part, args, kwargs)
                if op.context is not None:
                    within = map(builder.constant, (op.context, attention.derive))
                    derive = (modes.run_within, *within, *derive[1:])
                self.nodes[value] = builder.call(*derive)
        by_layer = not self._kept.values.isdisjoint(op.layers)
        if by_layer:
            args = [builder.constant(target), args, self.argument(op.order)]
            target = recurrent.run_by_layer
        if op.context is not None:
            args = [builder.constant(op.context), builder.constant(target), *args]
            target = modes.run_within
        node = self._emit(target, args, kwargs, f"{self._prefix}{op.scope}_{op.name}")
        # It is called just as it was recorded; and it only computes results that nothing changes.
        plain = target is op.target and not blocks
        changes = op.writes or any(value.storage in self._kept.written for value in op.results)
        pure = plain and not (changes or op.random or op.opaque or op.guard)
        node.meta.update(prefix=self._prefix, scope=op.scope, name=op.name, plain=plain, pure=pure)
        builder.origins[node] = op
        results = {value: (0, *path) if by_layer else path for value, path in op.results.items()}
        for value, path in (results | {x: (1, i) for i, x in enumerate(op.layers)}).items():
            if value in self._kept.values:
                self.nodes[value] = node
                for index in path:
                    self.nodes[value] = builder.call(operator.getitem, self.nodes[value], index)
                    self.nodes[value].meta["pure"] = pure
        marks = (step for body in blocks for step in body.walk() if isinstance(step, Mark))
        if inside := {index for mark in marks for index, _ in self._kept.tapped.get(mark, ())}:
            self.tapped.append(builder.call(operator.getitem, node, 1))
            self.carried[self.tapped[-1]] = inside
        if op.guard is not None:
            seen = builder.call(len, node) if op.guard.of_length else node
            expected = builder.constant(op.guard.expected)
            builder.call(guards.check_value, seen, expected, sites.source_location(op.site))

    def _emit(self, target: Any, args: list[Any], kwargs: dict[str, Any], name: str) -> fx.Node:
        """Write a call in the plainest form that is sure to reach `target`."""
        kind, method = "call_function", _METHODS.get(id(target))
        if getattr(target, "__name__", "") == "__get__":
            target, args = getattr, [*args, operators.raw_name(target)]
        elif method in _SUBSCRIPTS:
            target = _SUBSCRIPTS[method]
        elif method is not None and args and isinstance(args[0], fx.Node):
            kind, target = "call_method", method
        elif not (
            isinstance(target, (FunctionType, BuiltinFunctionType))
            and (str(target.__module__).startswith("distill.graph.") or _has_name(target))
        ):
            target, args = invoke, [self.builder.constant(target), *args]
        name = re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_")
        return self.builder.graph.create_node(kind, target, tuple(args), kwargs, name)


def _rebuild(shell: list[Any], keys: Sequence[Any], parts: Sequence[Any]) -> Any:
    return trees.rebuild(shell[0], dict(zip(keys, parts, strict=True)))


def _copy_ops(
    builder: GraphBuilder,
    program: Program,
    kept: KeptOps,
    inputs: Sequence[fx.Node],
    prefix: str,
    detach: bool,
) -> _Copier:
    copier = _Copier(builder, kept, prefix)
    copier.nodes = dict(zip(program.body.inputs, inputs, strict=True))
    for value in program.stored:
        if value in kept.values and value.stored is not None:
            node = builder.attribute(prefix + value.name, value.stored)
            copier.nodes[value] = builder.graph.call_method("detach", (node,)) if detach else node
    copier.copy_body(program.body)
    return copier


def graph_of(program: Program, ops: Collection[Op], results: Sequence[Value]) -> fx.GraphModule:
    """Some of a program's ops, as a function from all its inputs to a list of `results`."""
    builder = GraphBuilder()
    kept = KeptOps((), {}, set(ops), {*results, *(value for op in ops for value in op.reads)})
    inputs = [builder.graph.placeholder(f"x{i}") for i in range(len(program.body.inputs))]
    nodes = _copy_ops(builder, program, kept, inputs, "teacher_", detach=False).nodes
    return builder.finish([nodes[value] for value in results], "Part")


def copy_program(
    builder: GraphBuilder,
    program: Program,
    kept: KeptOps,
    inputs: Sequence[fx.Node],
    prefix: str,
    detach: bool = False,
) -> dict[str, Any]:
    """Add the planned ops to `builder`. Returns each tap's value by name.

    With `detach`, no gradient reaches the program's parameters.
    """
    copier = _copy_ops(builder, program, kept, inputs, prefix, detach)
    variables = {}
    for index, tap in enumerate(kept.taps):
        groups = [
            [pair for pair in group if pair[0] == index] if isinstance(group, list) else group
            for group in copier.tapped
            if isinstance(group, list) or index in copier.carried[group]
        ]
        groups = [group for group in groups if group]
        if not tap.looped and len(groups) == 1 and isinstance(groups[0], list):
            variables[tap.name] = groups[0][-1][1]
        else:
            variables[tap.name] = builder.call(
                gather, index, tap.name, tap.looped, tap.step, *groups
            )
    return variables
