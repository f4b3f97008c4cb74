"""Measure BatchNorm's statistics anew, since a layer that lost inputs gives other sums."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from distill.arguments import Arguments
from distill.graph import before_call, in_mode, preserved_random_state
from distill.pruning.importance import on_device
from distill.pruning.runs import BATCH_NORMS


def measure_norms(model: nn.Module, batches: Iterable[Arguments]) -> None:
    """All else runs in eval mode. A norm that no batch reaches keeps what it has."""
    seen: dict[nn.Module, int] = {}

    def weigh(norm: Any, data: Any) -> None:
        count = data.numel() // norm.num_features
        seen[norm] = seen.get(norm, 0) + count * (count > 1)
        norm.training, norm.momentum = count > 1, count / max(seen[norm], 1)

    norms = [module for module in model.modules() if isinstance(module, BATCH_NORMS)]
    with ExitStack() as stack, preserved_random_state():
        for norm in norms:
            stack.callback(vars(norm).update, momentum=norm.momentum, training=norm.training)
            before_call(stack, norm, partial(weigh, norm))
        with in_mode(model, training=False), torch.no_grad():
            for arguments in batches if norms else ():
                args, kwargs = on_device(model, arguments)
                model(*args, **kwargs)
