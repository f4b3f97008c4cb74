"""Open up the fused kernel of `nn.LSTM`, `nn.GRU` and `nn.RNN`, to reach its inner layers."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from distill.graph import sites

RNN_KERNELS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_FORWARDS = frozenset(kind.forward.__code__ for kind in (nn.LSTM, nn.GRU, nn.RNN))


def layer_key(scope: str, index: int) -> str:
    return f"{scope}/layer{index}"


def stock_caller(root: FrameType) -> FrameType | None:
    """The frame of the stock module that is calling a kernel, if one is."""
    return next((frame for frame in sites.frames(root) if frame.f_code in _FORWARDS), None)


def batch_order(caller: FrameType) -> Tensor | None:
    """The indices that undo a packed batch's sorting. The kernel is never given them."""
    order: Tensor | None = caller.f_locals["unsorted_indices"]
    return order


def _is_packed(args: Sequence[Any]) -> bool:
    return not isinstance(args[3], bool)


def layer_shapes(args: Sequence[Any], output: Tensor) -> list[torch.Size]:
    """The shape of each layer's steps: `[batch, steps, features]`."""
    if _is_packed(args):
        return [torch.Size([int(args[1][0]), len(args[1]), output.shape[-1]])] * int(args[5])
    return [(output if args[8] else output.transpose(0, 1)).shape] * int(args[4])


def run_by_layer(
    kernel: Callable[..., Any], args: Sequence[Any], order: Tensor | None
) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """Return what `kernel(*args)` returns, and each layer's steps, zero where padded."""
    packed = _is_packed(args)
    if packed:
        data, sizes, state, weights, bias, num_layers, dropout, training, bidirectional = args
        batch_first = False
    else:
        data, state, weights, bias, num_layers, dropout, training, bidirectional, batch_first = args
    if batch_first:
        data = data.transpose(0, 1)  # as the kernel does, so that dropout draws the same mask
    per_layer, directions = len(weights) // num_layers, 2 if bidirectional else 1
    finals, layers = [], []
    for index in range(num_layers):
        if index and training and dropout:
            data = torch.dropout(data, dropout, train=True)
        rows = slice(index * directions, (index + 1) * directions)
        start = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        params = weights[index * per_layer : (index + 1) * per_layer]
        if packed:
            data, *final = kernel(data, sizes, start, params, bias, 1, 0.0, training, bidirectional)
            sequence = PackedSequence(data, sizes, unsorted_indices=order)
            steps = pad_packed_sequence(sequence, batch_first=True)[0]
        else:
            data, *final = kernel(data, start, params, bias, 1, 0.0, training, bidirectional, False)
            steps = data.transpose(0, 1).clone()
        finals.append(final)
        layers.append(steps)
    output = data.transpose(0, 1) if batch_first else data
    return (output, *map(torch.cat, zip(*finals, strict=True))), layers
