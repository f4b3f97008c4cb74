"""The processes of a run."""

import atexit
import gc
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from distill.errors import DistillError

Value = TypeVar("Value")
# A rank that dies ends the wait at once, so this only bounds one that hangs.
_PATIENCE = timedelta(days=7)


@lru_cache(maxsize=1)
def _patient_group(world: Any) -> Any:
    """The ranks of `world`, on the host, to wait for the first while it measures or writes."""
    return distributed.new_group(backend="gloo", timeout=_PATIENCE)


def _leave() -> None:
    _patient_group.cache_clear()
    gc.collect()  # wrappers that outlive the group abort the process
    if distributed.is_initialized():
        distributed.destroy_process_group()


@dataclass(frozen=True)
class Ranks:
    """This process among those of the run, and what they do together."""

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
        if not distributed.is_initialized():
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                os.environ.get("DISTILL_RENDEZVOUS", "env://"),
                world_size=int(os.environ["WORLD_SIZE"]),
                rank=int(os.environ["RANK"]),
            )
            atexit.register(_leave)
        _patient_group(distributed.group.WORLD)  # all ranks must make it together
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
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def by_the_leader(self, action: Callable[[], Value]) -> Value:
        """The first rank acts, and every rank gets its result or its error."""
        outcome: Any = None
        try:
            outcome = action() if self.leads else None
        except DistillError as error:
            if self.count == 1:
                raise
            outcome = error
        outcomes = [outcome]
        if self.count > 1:
            distributed.broadcast_object_list(outcomes, 0, _patient_group(distributed.group.WORLD))
        shared: Value = outcomes[0]
        if isinstance(shared, DistillError):
            raise shared
        return shared
