"""Spread a model's weights over ranks with FSDP, and read them back."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, distributed, nn

from distill.blocks import outermost_blocks


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for a sharded tensor."""
    gather = getattr(tensor.detach(), "full_tensor", tensor.detach)
    gathered: Tensor = gather()
    return gathered


def laid_out_like(tensor: Tensor, model: Any) -> Tensor:
    """A whole tensor as this rank's shard, if `model`, a tensor of its shape, is one."""
    if is_sharded(tensor) or not is_sharded(model) or tensor.shape != model.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = model.device_mesh, model.placements
    return distribute_tensor(tensor.to(model.device), mesh, placements, src_data_rank=None)


def shard(root: nn.Module, model: nn.Module, device: torch.device, trains: bool) -> None:
    """FSDP2 on each of the model's repeated blocks, and on all else in `root` together."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    uses = Counter(id(x) for _, x in root.named_parameters(remove_duplicate=False))
    blocks = [
        x
        for x in outermost_blocks(model)
        if all(uses[id(weight)] == 1 for weight in x.parameters())
    ]
    # A loss may read a variable inside a block whose output no loss reads. The backward pass then
    # enters the block without FSDP's notice, so a trained block stays gathered until that is over.
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh, reshard_after_forward=not trains)


def reshard(root: nn.Module) -> None:
    """After a forward pass that has no backward pass."""
    for module in root.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
