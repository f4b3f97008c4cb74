"""`teacher_precision=int8`: a teacher's linear layers as products of 8-bit integers.

Each output feature of a weight, and each row of an input, has a scale of its own, so a sample's
result does not depend on its batch.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.graph import integer_product

# In a narrower layer, quantising the input costs more than the product saves.
_LEAST_WIDTH = 128
# CUDA's kernel takes widths that are multiples of 8, and more than 16 rows.
_MULTIPLE, _LEAST_ROWS = 8, 17


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes, and each row's scale."""
    scales = rows.abs().amax(1, keepdim=True).float().div_(127).clamp_(min=1e-30)
    return (rows / scales).round_().to(torch.int8), scales


def _forward(self: nn.Linear, input: Tensor) -> Tensor:
    rows, scales = _quantised(input.reshape(-1, self.in_features))
    count = len(rows)
    if input.is_cuda and count < _LEAST_ROWS:
        rows = functional.pad(rows, (0, 0, 0, _LEAST_ROWS - count))
    output = integer_product(rows, self.get_buffer("int8_weight").t())[:count] * scales
    output.mul_(self.get_buffer("int8_scales"))
    if self.bias is not None:
        output.add_(self.bias)
    kind = input.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
    return output.to(dtype).view(*input.shape[:-1], self.out_features)


def layers_to_quantise(teacher: nn.Module, student: nn.Module) -> list[nn.Linear]:
    """The teacher's wide linear layers, less its last, which is its head, and any that train."""
    trained = set(map(id, student.parameters()))
    layers = [x for x in teacher.modules() if type(x) is nn.Linear][:-1]
    return [
        layer
        for layer in layers
        if all(size >= _LEAST_WIDTH and size % _MULTIPLE == 0 for size in layer.weight.shape)
        if id(layer.weight) not in trained and "forward" not in vars(layer)
    ]


@contextmanager
def quantised(layers: Iterable[nn.Linear]) -> Iterator[None]:
    """Inside, these layers compute in int8. Their own weights stay as they are."""
    with ExitStack() as undo:
        for layer in layers:
            weight, scales = _quantised(layer.weight.detach())
            for name, tensor in (("int8_weight", weight), ("int8_scales", scales.flatten())):
                layer.register_buffer(name, tensor, persistent=False)
                undo.callback(delattr, layer, name)
            vars(layer)["forward"] = MethodType(_forward, layer)
            undo.callback(vars(layer).pop, "forward")
        yield
