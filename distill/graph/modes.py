"""The ambient state that ops run under: eval flags, gradients, autocast and random numbers."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from distill.graph import private

Autocast = tuple[tuple[str, torch.dtype], ...]
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def autocast_state() -> Autocast:
    """The dtype of each device type for which autocast is on."""
    enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@dataclass(frozen=True)
class Context:
    """The gradient and autocast modes that a model set for one op; None where it set none."""

    gradients: bool | None
    autocast: Autocast | None


NO_AUTOCAST = Context(gradients=None, autocast=())


def run_within(context: Context, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `target` under the modes of `context`."""
    with ExitStack() as stack:
        if context.gradients is not None:
            stack.enter_context(torch.set_grad_enabled(context.gradients))
        if context.autocast is not None:
            turned_off = dict.fromkeys(dict(autocast_state()))
            for device, dtype in (turned_off | dict(context.autocast)).items():
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        return target(*args, **kwargs)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """The same as `model.modules()`, in any order, but quick enough for every step."""
    modules, seen = [model], {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def numeric_attributes(module: nn.Module) -> dict[str, float]:
    """A module's own attributes that are numbers, such as a counter of its steps."""
    attributes = vars(module).items()
    return {name: x for name, x in attributes if isinstance(x, int | float) and name != "training"}


def _set_flag(module: nn.Module, training: bool) -> None:
    if "training" in module.__dict__:
        module.__dict__["training"] = training  # `Module.__setattr__` is ten times slower
    else:
        module.training = training


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put `model` in train or eval mode, and give each module its own flag back afterwards."""
    modules = all_modules(model)
    flipped = [module for module in modules if module.training != training]
    custom = [module for module in flipped if type(module).train is not nn.Module.train]
    flags = [(module, module.training) for module in (modules if custom else flipped)]
    try:
        for module in custom:
            module.train(training)
        for module, _ in flags:
            _set_flag(module, training)
        yield
    finally:
        for module in custom:
            module.train(not training)
        for module, flag in flags:
            _set_flag(module, flag)


class _EvalMode:
    """Keeps each model in eval mode until the last thread that needs it so is done."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # For each model: how many runs need it, and how to give its flags back.
        self._held: dict[nn.Module, tuple[int, ExitStack]] = {}

    @contextmanager
    def of(self, model: nn.Module) -> Iterator[None]:
        with self._lock:
            count, flags = self._held.get(model, (0, ExitStack()))
            if not count:
                flags.enter_context(in_mode(model, training=False))
            self._held[model] = count + 1, flags
        try:
            with in_mode(model, training=False) if count else nullcontext():
                yield
        finally:
            with self._lock:
                count = self._held.pop(model)[0] - 1
                if count:
                    self._held[model] = count, flags
                else:
                    flags.close()


_eval_mode = _EvalMode()


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Run in eval mode without gradients, as a teacher always does."""
    try:
        with _eval_mode.of(model), torch.no_grad():
            yield
    finally:
        # Autocast would hand the student a shared weight's cached cast, which has no gradient.
        torch.clear_autocast_cache()


def default_generators() -> tuple[torch.Generator, ...]:
    """PyTorch's generator for the CPU, and those for the GPUs if CUDA is in use."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return torch.default_generator, *on_gpus


class RandomState:
    """The state of PyTorch's default generators at one moment."""

    def __init__(self) -> None:
        self._states = {generator: generator.get_state() for generator in default_generators()}

    def same_as(self, other: "RandomState") -> bool:
        return all(torch.equal(state, other._states[key]) for key, state in self._states.items())

    def restore(self) -> None:
        for generator, state in self._states.items():
            generator.set_state(state)


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Put back the default generators of PyTorch, Python and NumPy."""
    with ExitStack() as undo:
        undo.callback(RandomState().restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and private.cpu_has_bfloat16()
