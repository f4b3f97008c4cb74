"""Put one model's ops, with their guards, into a graph that has no Python to fall back on."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx

from distill.arguments import Arguments
from distill.errors import GuardFailed, Unsupported
from distill.graph import hooks
from distill.graph.model import Model
from distill.graph.passes.drop_dead_ops import KeepGuards, drop_dead_ops
from distill.graph.program import Program
from distill.graph.recording.snapshot import same
from distill.graph.running import guards
from distill.graph.running.copy import GraphBuilder, copy_program, invoke
from distill.graph.speedups.compiled_blocks import is_compiler_outside, outside_compiler


class _StateCheck:
    """A graph's check that the model's Python would still do what the graph does."""

    def __init__(self, model: Model | None = None, program: Program | None = None) -> None:
        self._model = model
        if model is not None and program is not None:
            read = {id(value.stored) for value in program.stored}

            def is_same(new: Any, old: Any) -> bool:
                # A tensor that the graph does not read is a cache, or only there to look at.
                is_unread = (old is None or isinstance(old, Tensor)) and id(old) not in read
                is_put_aside = is_unread and type(new) is Tensor
                return is_put_aside or same(new, old)

            with model.running_mode():
                self._holds = program.new_guard(is_same)

    def __reduce__(self) -> tuple[Any, ...]:
        return _StateCheck, ()  # a copy of the graph has weights of its own, and no model

    def __call__(self) -> None:
        outside_compiler(self._check)

    def _check(self) -> None:
        if self._model is None:
            return
        with self._model.running_mode():
            if self._holds():
                return
        if is_compiler_outside():
            raise GuardFailed(
                "torch.compile cannot take a graph from to_fx: it marks the weights and patches "
                f"nn.Module, which the graph's guards take for a change of {self._model.role}. "
                "Use torch.compile(merged), or merge(..., compile=True)."
            )
        raise GuardFailed(
            f"The mode, an attribute or the code of {self._model.role} has changed since "
            "this graph was made. Call to_fx again."
        )


def export_model(
    builder: GraphBuilder,
    model: Model,
    example: Arguments,
    arguments: fx.Node,
    wanted: Iterable[str],
    prefix: str,
) -> dict[str, Any]:
    """Record `model` on `example`, and apply its ops to what the node `arguments` gives."""
    with model.running_mode():
        program = model.record(example, for_graph=True)
    hook = None if model.frozen else hooks.user_hook(model.module, backward=True)
    obstacle = guards.why_unguardable(example) or program.obstacle
    if obstacle or hook:
        reason = obstacle or f"there is a backward hook on {hook}"
        raise Unsupported(
            f"No graph can stand for {model.role}, because {reason}. "
            "Call merged itself, which runs such a model as its own Python."
        )
    model.names.learn(program)
    taps, stored = model.resolve(list(wanted))

    graph = builder.graph
    builder.call(invoke, builder.attribute("check_state", _StateCheck(model, program)))
    expected = builder.constant(guards.input_spec(example, strides=False))
    tensors = builder.call(guards.check_inputs, arguments, expected)
    inputs = [builder.call(operator.getitem, tensors, i) for i in range(len(program.body.inputs))]
    variables = {name: builder.attribute(prefix + name, tensor) for name, tensor in stored.items()}
    if model.frozen:

        def cloned(node: fx.Node) -> fx.Node:
            return graph.call_method("clone", (graph.call_method("detach", (node,)),))

        inputs = list(map(cloned, inputs))
        variables = {name: cloned(node) for name, node in variables.items()}
    kept = drop_dead_ops(
        program, taps, KeepGuards.GUARDS if model.frozen else KeepGuards.EVERYTHING
    )
    return variables | copy_program(builder, program, kept, inputs, prefix, detach=model.frozen)
