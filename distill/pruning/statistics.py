"""Measure BatchNorm's statistics anew, since a layer that lost inputs gives other sums."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from distill.arguments import Arguments
from distill.graph import before_call, in_mode, preserved_random_state
from distill.pruning.importance import on_device
from distill.pruning.runs import BATCH_NORMS


def measure_norms(model: nn.Module, batches: Iterable[Arguments]) -> None:
    """Set each BatchNorm's statistics to the batches' mean, with all else in eval mode.

    A norm that no batch reaches keeps what it has.
    """
    seen: dict[nn.Module, int] = {}

    def weigh(norm: nn.modules.batchnorm._BatchNorm, data: Tensor) -> None:
        count = data.numel() // norm.num_features
        norm.training = count > 1  # one number has no variance
        if norm.training:
            seen[norm] = seen.get(norm, 0) + count
            norm.momentum = count / seen[norm]

    norms = [module for module in model.modules() if isinstance(module, BATCH_NORMS)]
    with ExitStack() as stack, preserved_random_state():
        for norm in norms:
            stack.callback(vars(norm).update, momentum=norm.momentum, training=norm.training)
            before_call(stack, norm, partial(weigh, norm))
        with in_mode(model, training=False), torch.no_grad():
            for arguments in batches if norms else ():
                args, kwargs = on_device(model, arguments)
                model(*args, **kwargs)
