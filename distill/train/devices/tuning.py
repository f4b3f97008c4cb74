"""Pick the precision, the memory format and whether to compile, where the settings say `auto`.

No choice depends on a clock, so the same run on the same hardware always gets the same ones.
"""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from distill import trees
from distill.batch import Batch, first_rows, student_view
from distill.graph import has_bfloat16, in_mode, preserved_random_state, runnable_copy
from distill.models.costs import parameter_count
from distill.tasks import BaseTask
from distill.train.devices.hardware import DTYPES, Hardware
from distill.train.settings import AUTO
from distill.train.spec import RunSpec

# Smaller models spend their time in Python, where none of this helps.
_LARGE = 2_000_000
_CONVOLUTIONAL = 100_000
# Compiling takes minutes.
_LONG = 5_000


def _is_recurrent(model: nn.Module) -> bool:
    return any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in model.modules())


def _runs(model: nn.Module, trains: bool, batch: Batch, task: BaseTask, hardware: Hardware) -> bool:
    """Whether a copy gives finite outputs, and if it trains a gradient, with these choices."""
    model = runnable_copy(model)
    args, keywords = task.inputs(model, hardware.laid_out(batch))
    try:
        with (
            preserved_random_state(),
            in_mode(model, trains),
            torch.set_grad_enabled(trains),
        ):
            with hardware.autocast():
                outputs = trees.tensors_in(model(*args, **keywords), 0)
            if trained := [x.sum() for x in outputs if x.requires_grad]:
                torch.autograd.backward(trained)
    except (RuntimeError, ValueError, TypeError, AssertionError):
        return False
    return not any(x.isnan().any() for x in outputs)


def tuned(spec: RunSpec, teachers: Mapping[str, nn.Module], student: nn.Module) -> Hardware:
    """The run's hardware, with what its settings leave open chosen for these models."""
    settings, hardware, example = spec.settings, spec.hardware, first_rows(spec.example, 2)
    trials = [(x, False, spec.teacher_batch(x, name, example)) for name, x in teachers.items()]
    trials.append((student, True, student_view(example)))
    models = [*teachers.values(), student]
    layers = [module for model in models for module in model.modules()]
    device, size = hardware.device, sum(map(parameter_count, models))
    dtypes = {x.dtype for teacher in teachers.values() for x in teacher.parameters()}
    dtypes -= {DTYPES[settings.teacher_precision]}
    is_plain = dtypes.union(x.dtype for x in student.parameters()) <= {torch.float32}

    def tried(**choice: object) -> Hardware:
        chosen = replace(hardware, **choice)  # type: ignore[arg-type]
        return chosen if all(_runs(*trial, spec.task, chosen) for trial in trials) else hardware

    if settings.precision == AUTO and size >= _LARGE and is_plain and has_bfloat16(device):
        if not any(map(_is_recurrent, models)):
            hardware = tried(dtype=torch.bfloat16)
        elif not any(map(_is_recurrent, teachers.values())):
            lowered = replace(hardware, dtype=torch.bfloat16)
            if all(_runs(*trial, spec.task, lowered) for trial in trials[:-1]):
                hardware = replace(hardware, teacher_dtype=torch.bfloat16)
    kernels = sum(parameter_count(x) for x in layers if isinstance(x, nn.Conv2d))
    has_maps = any(isinstance(x, Tensor) and x.ndim == 4 for x in example.values())
    gains = device.type == "cpu" or (device.type == "cuda" and hardware.dtype is not None)
    if settings.memory_format == "channels_last":
        hardware = replace(hardware, channels_last=True)
    elif (
        settings.memory_format == AUTO
        and gains
        and has_maps
        and kernels >= max(_CONVOLUTIONAL, size / 2)
    ):
        hardware = tried(channels_last=True)
    can_compile = device.type == "cuda" and importlib.util.find_spec("triton") is not None
    pays = (
        can_compile
        and size >= _LARGE
        and spec.total_steps >= _LONG
        and settings.strategy == "ddp"
        and not settings.recompute
    )
    return replace(hardware, compiles=pays if settings.compile is None else settings.compile)
