"""Copy tensors between the host and an accelerator, with as few waits for it as can be."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU, from one copy for each accelerator, and so with one wait."""
    by_device = defaultdict[torch.device, dict[int, Tensor]](dict)
    for tensor in tensors:
        if not tensor.is_cpu:
            by_device[tensor.device][id(tensor)] = tensor
    copies = {}
    for by_id in by_device.values():
        # With the widest elements first, each tensor starts at a multiple of its own.
        group = sorted(by_id.values(), key=lambda tensor: -tensor.itemsize)
        parts = torch.cat(list(map(_as_bytes, group))).cpu().split([x.nbytes for x in group])
        for tensor, part in zip(group, parts, strict=True):
            copies[id(tensor)] = part.view(tensor.dtype).view(tensor.shape)
    return [copies.get(id(tensor), tensor) for tensor in tensors]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`, without a wait. Only MPS might read it after it is freed."""
    return tensor.to(device, non_blocking=device.type != "mps")
