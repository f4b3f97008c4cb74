"""Find the linear head behind a variable, and put off computing it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill import trees
from distill.graph import hooks, operators, private, sites
from distill.graph.naming.taps import Tap
from distill.graph.program import Op, Program, Value
from distill.graph.recording.tracker import is_ordinary
from distill.graph.running.copy import GraphBuilder, invoke
from distill.graph.speedups.logits import POINTWISE, REGROUPING, Logits
from distill.graph.speedups.selection import Thresholds

_FOLLOWED = POINTWISE | REGROUPING | {"getitem"}


@dataclass(frozen=True)
class RecordedHead:
    """The linear layer behind a variable of logits, as one recording shows it."""

    # The product, and the ops from there to the variable.
    op: Op
    after: Sequence[Op]
    hidden: Value
    weight: Tensor
    bias: Tensor | None

    def is_large(self, hidden_shape: torch.Size) -> bool:
        rows = hidden_shape[:-1].numel()
        return len(hidden_shape) > 1 and rows * len(self.weight) >= Thresholds.logits

    def operands(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The input, weight and bias of a call that is this head's and is large; else None."""
        if func is not self.op.target or len(args) < 2 or kwargs.keys() - {"bias"}:
            return None
        arguments: list[Any] = [*args, *kwargs.values(), None]
        hidden, weight, bias = arguments[:3]
        if not all(map(is_ordinary, trees.tensors_in((hidden, weight, bias)))) or weight.ndim != 2:
            return None
        weight = weight if self.op.name == "linear" else weight.T
        fits = weight.shape == self.weight.shape and hidden.shape[-1:] == weight.shape[1:]
        fits = fits and (bias is None or bias.shape == weight.shape[:1])
        return (hidden, weight, bias) if fits and self.is_large(hidden.shape) else None

    def stand_in(self, *args: Any, **kwargs: Any) -> Tensor:
        """The product as `Logits`, for a graph that shows that nothing writes its weights."""
        operands = self.operands(self.op.target, args, kwargs)
        return (
            self.op.target(*args, **kwargs)
            if operands is None
            else Logits.of(*operands, may_change=False)
        )

    def from_hidden(self) -> Callable[[Tensor], Tensor]:
        """A function from the head's input to the variable, which keeps no recording alive."""
        weight, bias = self.weight, self.bias
        steps = [(op.target, op.args[1:], op.kwargs) for op in self.after]

        def apply(hidden: Tensor) -> Tensor:
            logits: Tensor = Logits.of(hidden, weight, bias, may_change=False)
            for target, args, kwargs in steps:
                logits = target(logits, *args, **kwargs)
            return logits

        return apply


def _weights(op: Op, makers: dict[Value, Op]) -> tuple[Value, Value | None] | None:
    """The weight and bias of a `linear`, or of a product with a transposed weight."""
    if op.name == "linear" and len(op.args) > 1:
        return op.args[1], op.reads[2] if len(op.reads) > 2 else None
    transpose = makers.get(op.reads[-1]) if op.name == "matmul" else None
    is_transpose = transpose and transpose.name in ("t", "T", "transpose")
    is_turned = transpose and transpose.reads[0].shape == op.reads[-1].shape[::-1]
    return (transpose.reads[0], None) if transpose and is_transpose and is_turned else None


def find_head(program: Program, tap: Tap | None) -> RecordedHead | None:
    """The head behind a tap, if it has many classes and nothing else needs the logits whole."""
    calls = [] if tap is None or tap.looped else tap.select(program.calls)
    value = tap.part(calls[0]) if tap is not None and len(calls) == 1 else None
    if not isinstance(value, Value) or not private.has_wrapper_tensors():
        return None
    if len(value.shape) < 2 or value.shape[-1] < Thresholds.classes:
        return None
    steps = program.body.steps
    ops = [x for x in steps if isinstance(x, Op) and not operators.reads_a_size(x.target)]
    makers = {result: op for op in ops for result in op.results}
    after: list[Op] = []
    while (op := makers.get(value)) is not None and op.name in _FOLLOWED and len(op.reads) == 1:
        after.insert(0, op)
        value = op.reads[0]
    weights = op and _weights(op, makers)
    if op is None or not weights or any(x and x.stored is None for x in weights):
        return None
    weight, bias = (None if x is None else x.stored for x in weights)
    assert weight is not None
    reached = {value}
    for later in ops:
        if not reached.isdisjoint(later.reads):
            if later.writes or later.context or later.name not in _FOLLOWED | {"cross_entropy"}:
                return None
            reached.update(later.results if later.name != "cross_entropy" else ())
    if op.context or weight.ndim != 2:
        return None
    return RecordedHead(op, after, op.reads[0], weight, bias)


def defer_heads(builder: GraphBuilder, heads: Sequence[RecordedHead]) -> None:
    """Make the copied products of these heads give `Logits`."""
    by_op, graph = {head.op: head for head in heads}, builder.graph
    for node in [node for node in graph.nodes if builder.origins.get(node) in by_op]:
        args = node.args[1:] if node.target is invoke else node.args
        with graph.inserting_before(node):
            stand_in = builder.attribute("head", by_op[builder.origins[node]].stand_in)
        node.op, node.target, node.args = "call_function", invoke, (stand_in, *args)
        node.meta.update(plain=False, pure=False)


class _DeferHeadMode(TorchFunctionMode):
    """A function mode that makes one head's product give `Logits`."""

    def __init__(self, head: RecordedHead) -> None:
        super().__init__()
        self._head = head

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        operands = self._head.operands(func, args, kwargs or {})
        if operands is None or sites.is_checkpointed():
            return func(*args, **(kwargs or {}))
        return Logits.of(*operands, may_change=True)


@contextmanager
def deferring(model: nn.Module, head: RecordedHead) -> Iterator[None]:
    """Make a live model's head give `Logits`. A mode slows every op, so it spans little else."""
    mode, owner = _DeferHeadMode(head), hooks.module_at(model, head.op.scope)
    with ExitStack() as stack:
        if owner is not None and not owner._modules:
            stack.enter_context(hooks.replaced_forwards({owner: _within(mode)}))
        elif not hooks.has_nested_encoder(model):
            stack.enter_context(mode)
        yield


def _within(mode: TorchFunctionMode) -> hooks.StandIn:
    def call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return forward(*args, **kwargs)

    return call
