"""FLOPs of PyTorch's kernels: `FlopCounterMode`'s counts, with its gaps and errors mended."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

Shape = Sequence[int]
_aten = torch.ops.aten


def _convolution_backward(gradient: Shape, data: Shape, weight: Shape, *args: Any, **_: Any) -> int:
    """The forward pass's FLOPs for each wanted gradient. PyTorch's count ignores groups."""
    *_settings, transposed, _output_padding, _groups, wanted = args
    forward = flop_counter.conv_flop_count(list(data), list(weight), list(gradient), transposed)
    return int(forward * sum(wanted[:2]))


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    """The scores, and the sum of the values. Keys may have fewer heads than queries."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(
    _: Shape, query: Shape, key: Shape, value: Shape, *__: Any, **___: Any
) -> int:
    """The scores again, and two gradients for each of the two products."""
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


def _with_vector(left: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left)


def _added_with_vector(_: Shape, matrix: Shape, *__: Any, **___: Any) -> int:
    return _with_vector(matrix)


def _with_matrices(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
    """FLOPs where each row of `left` meets one matrix of `right`, as a token its expert."""
    rows = left[-2:] if len(right) == 2 else left
    return 2 * math.prod(rows) * right[-1]


def _added_with_matrices(_: Shape, left: Shape, right: Shape, *__: Any, **___: Any) -> int:
    return _with_matrices(left, right)


_FORMULAS = {
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "mv": _with_vector,
    "dot": _with_vector,
    "vdot": _with_vector,
    "addmv": _added_with_vector,
    "addbmm": _added_with_matrices,
    "_grouped_mm": _with_matrices,
}


def new_flop_counter() -> flop_counter.FlopCounterMode:
    """A FLOP counter that prints nothing. Its `flop_registry` has each kernel's formula."""
    formulas = {getattr(_aten, x): formula for x, formula in _FORMULAS.items() if hasattr(_aten, x)}
    return flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)
