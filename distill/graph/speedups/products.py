"""Compute a teacher's large matrix products with oneDNN, on the CPUs where MKL is slow at them.

A function mode does it around live, recorded and copied runs alike, so all three get the same bits.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from distill.graph import private
from distill.graph.program import Op, Program
from distill.graph.recording.tracker import is_ordinary
from distill.graph.speedups.selection import Thresholds

# One large product saves more than watching this many ops costs.
_OPS_A_PRODUCT = 32


def _is_dense(tensor: Any) -> bool:
    is_real = isinstance(tensor, Tensor) and is_ordinary(tensor) and not private.is_fake(tensor)
    return is_real and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


def _suits(rows: Any, weight: Any, bias: Any) -> bool:
    """Whether a linear layer's operands are well formed, plain and large."""
    return (
        _is_dense(weight)
        and weight.numel() >= Thresholds.weights
        and _is_dense(rows)
        and rows.ndim > 1
        and rows.shape[-1:] == weight.shape[1:]
        and rows.numel() >= max(Thresholds.rows * rows.shape[-1], 1)
        and (bias is None or (_is_dense(bias) and bias.shape == weight.shape[:1]))
        and not (torch.is_grad_enabled() or private.is_any_autocast_on())
    )


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits(rows, weight, bias):
        return private.onednn_linear(rows, weight, bias)
    return functional.linear(rows, weight, bias)


def _cell_suits(step: Tensor, states: Sequence[Tensor], weights: Sequence[Any], gates: int) -> bool:
    if len(weights) != 4 or not _suits(states[0], *weights[1::2]):
        return False
    shape = *step.shape[:1], len(weights[1]) // gates
    return (
        _is_dense(step)
        and weights[0].shape == (gates * shape[-1], *step.shape[1:])
        and all(_is_dense(state) and state.shape == shape for state in states)
    )


def _gru_cell(step: Tensor, state: Tensor, *weights: Any) -> Tensor:
    if not _cell_suits(step, [state], weights, gates=3):
        return torch.gru_cell(step, state, *weights)
    from_step, from_state = _linear(step, *weights[::2]), _linear(state, *weights[1::2])
    gated = 2 * state.shape[1]
    reset, update = (from_step[:, :gated] + from_state[:, :gated]).sigmoid_().chunk(2, 1)
    candidate = torch.addcmul(from_step[:, gated:], reset, from_state[:, gated:]).tanh_()
    return torch.addcmul(candidate, update, state - candidate)


def _lstm_cell(step: Tensor, state: Any, *weights: Any) -> tuple[Tensor, Tensor]:
    if len(state) != 2 or not _cell_suits(step, state, weights, gates=4):
        return torch.lstm_cell(step, state, *weights)
    gates = _linear(step, *weights[::2]).add_(_linear(state[0], *weights[1::2]))
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    memory = (forget_gate.sigmoid() * state[1]).addcmul_(input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * memory.tanh(), memory


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.gru_cell: _gru_cell,
    torch.lstm_cell: _lstm_cell,
}


def has_large_products(program: Program, run_ahead: Collection[str]) -> bool:
    """Whether enough of a recording's ops gain from `OneDnnProducts` to pay for the mode.

    The modules that `run_ahead` do not.
    """
    if program.obstacle or not private.prefers_onednn():
        return False
    ops = [step for step in program.body.steps if isinstance(step, Op)]
    large = sum(
        any(x.stored is not None and x.shape.numel() >= Thresholds.weights for x in op.reads)
        for op in ops
        if op.name in ("linear", "gru_cell", "lstm_cell") and op.scope not in run_ahead
    )
    return 0 < len(ops) <= large * _OPS_A_PRODUCT


class OneDnnProducts(TorchFunctionMode):
    """A function mode that gives linear layers and cells to oneDNN, where their operands suit."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        return _REPLACEMENTS.get(func, func)(*args)
