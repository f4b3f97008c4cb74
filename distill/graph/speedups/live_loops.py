"""Fuse a live model's loops, while watching every op for what would spoil the fused results."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill import trees
from distill.errors import Unsupported
from distill.graph import hooks, operators, private
from distill.graph.speedups.deferred import materialize
from distill.graph.speedups.loop_fuser import FUSIBLE_OPS, LoopFuser

# Every way to see the gradient of a tensor that is no leaf.
GRADIENT_VIEWERS = frozenset("register_hook retain_grad grad backward grad_fn".split())
_SLICING = frozenset({"__getitem__", "select", "unbind"})
# The stock cells with their `forward`, unless that was patched before this import.
_CELLS: dict[type, Any] = {
    kind: kind.forward
    for kind in (nn.LSTMCell, nn.GRUCell)
    if getattr(kind.forward, "__globals__", None) is vars(nn.modules.rnn)
}
_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _OpKind(Enum):
    """What an op means for the loops that are being fused."""

    LAYER = auto()
    SLICE = auto()
    # An op that changes no tensor, unless a keyword says so; and one that does.
    READ = auto()
    WRITE = auto()
    VIEW_GRADIENT = auto()
    # What it does is not known, or it lets memory out of sight.
    UNKNOWN = auto()


@lru_cache(maxsize=4096)
def _op_kind(func: Any) -> tuple[_OpKind, str]:
    """A function's kind and its name."""
    name = operators.raw_name(func)
    if not operators.is_stock(func) or name in operators.ESCAPES:
        return _OpKind.UNKNOWN, name
    if operators.may_write(func, name):
        return _OpKind.WRITE, name
    if name in GRADIENT_VIEWERS:
        return _OpKind.VIEW_GRADIENT, name
    if name in FUSIBLE_OPS:
        return _OpKind.LAYER, name
    return _OpKind.SLICE if name in _SLICING else _OpKind.READ, name


class LoopFusionMode(TorchFunctionMode):
    """A function mode that fuses the loops of one live run, with the results of plain steps."""

    def __init__(self, role: str, defers: bool, starts_early: bool) -> None:
        super().__init__()
        self._fuser, self._model_role = LoopFuser(defers, starts_early), role

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        if kind is None:
            self._fuser.stop()  # the model may have kept a cell state that is not computed yet

    def stand_ins(self, modules: Iterable[nn.Module]) -> dict[nn.Module, hooks.StandIn]:
        """For each stock cell, a `forward` that spares the mode its ops where a result waits."""
        cells = (x for x in modules if type(x) in _CELLS and "forward" not in vars(x))
        return {
            cell: partial(self._step, cell)
            for cell in cells
            if type(cell).forward is _CELLS[type(cell)]
        }

    def _step(self, cell: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and private.is_innermost_mode(self):
            step, state = args
            states = state if type(cell) is nn.LSTMCell else (state,)
            if type(states) is tuple:
                weights = list(map(cell._parameters.get, _CELL_WEIGHTS))
                with private.without_modes():
                    result = self._fuser.waiting_result(weights, step, states)
                if result is not None:
                    return result
        return forward(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.dim:  # a stock cell asks four times a step
            return func(*args)
        kind, name = _op_kind(func)
        if kind is _OpKind.READ and not kwargs:
            return func(*args)
        kwargs = kwargs or {}
        if kind is _OpKind.UNKNOWN:
            self._fuser.stop()
        elif kind is _OpKind.VIEW_GRADIENT:
            self._before_viewing_gradient(name, trees.tensors_in((args, kwargs), 0))
        elif (kind is _OpKind.WRITE or kwargs) and (
            written := operators.written(func, name, args, kwargs)
        ):
            self._fuser.before_write(materialize(written))
        if kind is _OpKind.LAYER and len(args) > 1:
            return self._fuser.op(name, func, *args, **kwargs)
        result = func(*args, **kwargs)
        if kind is _OpKind.SLICE and args and type(args[0]) is Tensor:
            if args[0].requires_grad:
                self._fuser.slices.note(args[0], trees.tensors_in(result, 0))
            if name == "unbind":
                self._fuser.slices.note_row(result)
        return result

    def _before_viewing_gradient(self, name: str, tensors: Sequence[Tensor]) -> None:
        self._fuser.stop()
        bypassed = self._fuser.slices.bypassed
        if any(id(x) in bypassed and bypassed[id(x)]() is x for x in tensors):
            raise Unsupported(
                f"{self._model_role} uses `{name}` on an earlier step of a loop that was computed "
                "ahead, in code that it did not have when it was merged. Merge it again."
            )
