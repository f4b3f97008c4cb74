"""The device and precision of a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distill import trees
from distill.batch import Batch
from distill.errors import ConfigError
from distill.graph import channels_last
from distill.train.settings import TrainerSettings

# What weights are cast to. An int8 teacher keeps its own, beside their bytes.
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": None}
_FEW_PARAMETERS, _FEW_INPUTS = 1_000_000, 20_000


@contextmanager
def threads_for(parameters: int, inputs: int) -> Iterator[None]:
    """Use one CPU thread for tiny models on tiny batches.

    More would gain nothing there, and on a busy machine they make a step ten times slower.
    """
    before = torch.get_num_threads()
    if parameters < _FEW_PARAMETERS and inputs < _FEW_INPUTS:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _images_channels_last(tensor: Tensor) -> Tensor:
    return channels_last(tensor) if tensor.ndim == 4 and tensor.is_floating_point() else tensor


def usable(name: str, setting: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ConfigError(
            f"trainer.{setting}={name} cannot be used here: {reason}. Use auto, cpu or cuda:N."
        ) from error


@dataclass(frozen=True)
class Hardware:
    """Where a run computes, in what precision and memory format, and whether it compiles."""

    device: torch.device
    # What autocast lowers to, if it is on.
    dtype: torch.dtype | None
    channels_last: bool = False
    compiles: bool = False
    # What autocast lowers the teachers alone to, beside a student that stays in fp32.
    teacher_dtype: torch.dtype | None = None

    @classmethod
    def choose(cls, settings: TrainerSettings) -> "Hardware":
        """A machine's ranks take its GPUs in order."""
        name = settings.device
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        kind, _, first = name.partition(":")
        # Where the command starts the ranks, an index is the first one's. A script names its own.
        is_shared = not first or (first.isdigit() and settings.devices > 1)
        if kind == "cuda" and "LOCAL_RANK" in os.environ and is_shared:
            name = f"cuda:{int(first or 0) + int(os.environ['LOCAL_RANK'])}"
        device = usable(name, "device")
        if device.type == "cuda":  # or pinning, timing and collectives would all use the first
            torch.cuda.set_device(device)
        return cls(device, DTYPES.get(settings.precision))

    def __str__(self) -> str:
        precision = next(name for name, dtype in DTYPES.items() if dtype is self.dtype)
        parts = [f"{self.device} in {precision}"]
        if self.teacher_dtype is not None:
            parts.append("the teacher in bf16")
        if self.channels_last:
            parts.append("channels last")
        if self.compiles:
            parts.append("compiled")
        return ", ".join(parts)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self.device.type, self.dtype)

    def teachers_autocast(self) -> AbstractContextManager[Any]:
        """Inside `autocast`, what the teachers run under."""
        if self.teacher_dtype is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.teacher_dtype)

    def scaler(self, sharded: bool) -> torch.amp.GradScaler:
        enabled = self.dtype is torch.float16
        if sharded and enabled:
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

            return ShardedGradScaler(self.device.type)
        return torch.amp.GradScaler(self.device.type, enabled=enabled)

    def laid_out(self, batch: Batch) -> Batch:
        """The batch with its images in the run's memory format."""
        if not self.channels_last:
            return batch
        return {key: trees.map_tensors(_images_channels_last, x, 0) for key, x in batch.items()}

    def moved(self, batch: Batch) -> Batch:
        """The batch on the device, without waiting for it: on CUDA the batches are pinned."""
        if self.device.type != "cpu":
            move = partial(Tensor.to, device=self.device, non_blocking=True)
            batch = {key: trees.map_tensors(move, value, 0) for key, value in batch.items()}
        return self.laid_out(batch)

    def peak_megabytes(self) -> float | None:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**20
        if sys.platform == "win32":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
