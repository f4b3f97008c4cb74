"""Find the linear head behind a variable, and put off computing it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill.graph import hooks, operators, sites, trees
from distill.graph.faster.logits import POINTWISE, REGROUPING, Logits
from distill.graph.faster.speedups import Thresholds
from distill.graph.program import Op, Program, Value
from distill.graph.recording.tracker import is_ordinary

_FOLLOWED = POINTWISE | REGROUPING | {"getitem"}


@dataclass(frozen=True)
class Found:
    # The product, and the ops from there to the variable.
    op: Op
    after: Sequence[Op]
    hidden: Value
    weight: Tensor
    bias: Tensor | None

    def is_large(self, hidden: Tensor) -> bool:
        return hidden.ndim > 1 and hidden.shape[:-1].numel() * len(self.weight) >= Thresholds.logits

    def applied_to(self, hidden: Tensor) -> Tensor:
        """For a frozen model. Ops that changed no shape on the example only select all."""
        logits: Tensor = Logits.of(hidden, self.weight, self.bias, trains=False)
        for op in (op for op in self.after if op.name in POINTWISE):
            logits = op.target(logits, *op.args[1:], **op.kwargs)
        return logits


def _weights(op: Op, makers: dict[Value, Op]) -> tuple[Value, Value | None] | None:
    if op.name == "linear" and len(op.args) > 1:
        return op.args[1], op.reads[2] if len(op.reads) > 2 else None
    turned = makers.get(op.reads[-1]) if op.name == "matmul" else None
    return (turned.reads[0], None) if turned and turned.name in ("t", "T", "transpose") else None


def find_head(program: Program, value: Value, frozen: bool) -> Found | None:
    """None unless the logits have many classes, and nothing else in the model needs them whole."""
    if len(value.shape) < 2 or value.shape[-1] < Thresholds.classes:
        return None
    ops = [
        x for x in program.body.steps if isinstance(x, Op) and not operators.reads_a_size(x.target)
    ]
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
    keeps_shape = all(x.shape == value.shape for each in after for x in each.results)
    if op.context or weight.ndim != 2 or (frozen and not keeps_shape):
        return None
    return Found(op, after, op.reads[0], weight, bias)


class _Deferring(TorchFunctionMode):
    def __init__(self, found: Found) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        found = self._found
        if func is found.op.target and len(args) > 1 and args[1].ndim == 2:
            given: list[Any] = [*args, *(kwargs or {}).values(), None]
            hidden, weight, bias = given[:3]
            weight = weight if found.op.name == "linear" else weight.T
            if (
                weight.shape == found.weight.shape
                and found.is_large(hidden)
                and hidden.shape[-1] == weight.shape[1]
                and all(map(is_ordinary, trees.tensors_in((hidden, weight, bias))))
                and not sites.is_checkpointed()
            ):
                return Logits.of(hidden, weight, bias, trains=True)
        return func(*args, **(kwargs or {}))


@contextmanager
def deferring(model: nn.Module, found: Found) -> Iterator[None]:
    """While the model runs, its head gives `Logits`. A mode slows every op, so it spans no more."""
    mode, owner = _Deferring(found), hooks.module_at(model, found.op.scope)
    with ExitStack() as stack:
        if owner is None or owner._modules:
            stack.enter_context(mode)
        else:
            stack.enter_context(hooks.replaced_forwards({owner: _within(mode, owner.forward)}))
        yield


def _within(mode: TorchFunctionMode, function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return function(*args, **kwargs)

    return call
