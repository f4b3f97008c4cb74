"""Where a run's teachers are, and in what precision, from the moment that the trainer has them."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from distill import trees
from distill.train.devices.hardware import DTYPES, usable
from distill.train.settings import TrainerSettings

Tree = TypeVar("Tree")
# A teacher that needs more than this share of a device's free memory is only put there in shards.
_MOST_OF_A_DEVICE = 0.5


def _free_bytes(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else torch.inf


def first_placement(
    teachers: Iterable[nn.Module], settings: TrainerSettings, device: torch.device, shards: bool
) -> tuple[torch.device, torch.dtype | None]:
    """The device and dtype for teachers that the run only reads, so that no larger copy is made."""
    dtype = DTYPES[settings.teacher_precision]
    if settings.teacher_device is not None:
        return usable(settings.teacher_device, "teacher_device"), dtype
    weights = (weight for teacher in teachers for weight in teacher.parameters())
    size = sum(weight.numel() * (dtype or weight.dtype).itemsize for weight in weights)
    waits_on_host = shards and size > _MOST_OF_A_DEVICE * _free_bytes(device)
    return torch.device("cpu") if waits_on_host else device, dtype


def placed_for(teacher: nn.Module, inputs: Tree, settings: TrainerSettings) -> Tree:
    """The inputs on the teacher's device, and in `teacher_precision` if the teacher is by now."""
    weight = next((x for x in teacher.parameters() if x.is_floating_point()), None)
    if weight is None:
        return inputs
    dtype = weight.dtype if weight.dtype is DTYPES[settings.teacher_precision] else None
    placed: Tree = trees.map_tensors(
        lambda x: x.to(weight.device, dtype if x.is_floating_point() else None), inputs, 0
    )
    return placed
