"""The processes of a run, and spreading a model over them."""

import atexit
import gc
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from distill.errors import DistillError

Value = TypeVar("Value")


def _leave() -> None:
    gc.collect()  # wrappers that outlive the group abort the process
    if distributed.is_initialized():
        distributed.destroy_process_group()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    # Whether there is a process group, even one of a single rank.
    grouped: bool = False

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        """The group that the user or torchrun has set up, if there is one."""
        if not distributed.is_available() or not (
            distributed.is_initialized() or "RANK" in os.environ
        ):
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                os.environ.get("DISTILL_RENDEZVOUS", "env://"),
                world_size=int(os.environ["WORLD_SIZE"]),
                rank=int(os.environ["RANK"]),
            )
            atexit.register(_leave)
        return cls(distributed.get_rank(), distributed.get_world_size(), grouped=True)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> None:
        """Add `tensor` up over the ranks, in place. This does not make the host wait."""
        if self.count > 1:
            distributed.all_reduce(tensor)

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Every rank takes the first one's values, which are those that get saved."""
        for tensor in tensors if self.count > 1 else ():
            if tensor.is_contiguous():
                distributed.broadcast(tensor.detach(), 0)

    def gathered(self, value: Value) -> list[Value]:
        found = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(found, value)
        return found

    def by_the_leader(self, action: Callable[[], Value]) -> Value:
        """The first rank acts, and every rank gets its result or its error."""
        outcome: Any = None
        try:
            outcome = action() if self.leads else None
        except DistillError as error:
            if self.count == 1:
                raise
            outcome = error
        shared: Value = self.gathered(outcome)[0]
        if isinstance(shared, DistillError):
            raise shared
        return shared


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


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists of layers that are made of other modules."""
    found = []
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        container = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        is_block = listed and not container and next(child.children(), None) is not None
        found += [child] if is_block else _blocks(child)
    return found


def shard(root: nn.Module, model: nn.Module, device: torch.device, trains: bool) -> None:
    """FSDP2 on each of the model's repeated blocks, and on all else in `root` together."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    uses = Counter(id(x) for _, x in root.named_parameters(remove_duplicate=False))
    own = [x for x in _blocks(model) if all(uses[id(weight)] == 1 for weight in x.parameters())]
    # A loss may read a variable inside a block whose output no loss reads. The backward pass then
    # enters the block without FSDP's notice, so a trained block stays gathered until that is over.
    for module in (*own, root):
        fully_shard(module, mesh=mesh, reshard_after_forward=not trains)


def reshard(root: nn.Module) -> None:
    """After a forward pass that has no backward pass."""
    for module in root.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
