"""Run a model as it trains, to learn what a step will hold, and leave no trace of that run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from distill.graph import all_modules, numeric_attributes, preserved_random_state


@contextmanager
def rehearsal(*models: nn.Module) -> Iterator[None]:
    """Afterwards the random generators, and the models' buffers and numbers, are as before.

    The real run then drops the same layers and units, and BatchNorm counts each batch once.
    """
    modules = [module for model in models for module in all_modules(model)]
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.layout is torch.strided and 0 not in buffer.stride()  # else it is not writable
    ]
    numbers = [(module, numeric_attributes(module)) for module in modules]
    try:
        with preserved_random_state():
            yield
    finally:
        for module, name, buffer, contents in buffers:
            buffer.data.copy_(contents)
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        for module, attributes in numbers:
            vars(module).update(attributes)
        torch.clear_autocast_cache()  # a weight that was cast without gradients would get none
