"""Spread a model's weights over ranks with FSDP, and read them back."""

import warnings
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


def _leave_weights_apart() -> None:
    """Stands in for an RNN's `flatten_parameters`."""


def shard(
    root: nn.Module,
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None = None,
    *,
    trains: bool,
) -> None:
    """FSDP2 on each of the model's repeated blocks, and on all else in `root` together.

    Blocks go to the device one at a time. They are gathered in `dtype`, if the model allows it,
    while gradients are still added up in float32.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN would point the weights at a buffer of its own, which no later gather fills.
            vars(module)["flatten_parameters"] = _leave_weights_apart
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
    # A BatchNorm's weights must have the dtype of its statistics.
    has_statistics = any(getattr(x, "running_mean", None) is not None for x in root.modules())
    policy = MixedPrecisionPolicy()
    if dtype is not None and not has_statistics:
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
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
        fully_shard(module, mesh=mesh, reshard_after_forward=not trains, mp_policy=policy)


def reshard(root: nn.Module) -> None:
    """After a forward pass that has no backward pass."""
    for module in root.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
