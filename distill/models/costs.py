"""A model's size and speed."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from distill import trees
from distill.arguments import Arguments
from distill.graph import frozen, new_flop_counter, preserved_random_state

_SECONDS, _MOST_RUNS = 0.3, 50


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@contextmanager
def _unfused() -> Iterator[None]:
    """Runs attention and RNNs as matrix products, since the counter cannot see fused kernels."""
    backends = torch.backends
    before = backends.mkldnn.enabled, backends.cudnn.enabled, backends.mha.get_fastpath_enabled()

    def switch(mkldnn: Any, cudnn: bool, fast_path: bool) -> None:
        backends.mkldnn.enabled, backends.cudnn.enabled = mkldnn, cudnn
        backends.mha.set_fastpath_enabled(fast_path)

    switch(mkldnn=False, cudnn=False, fast_path=False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        switch(*before)


def count_flops(model: nn.Module, arguments: Arguments) -> int:
    """The floating-point operations of one call."""
    counter = new_flop_counter()
    with frozen(model), preserved_random_state(), _unfused(), counter:
        model(*arguments[0], **arguments[1])
    return counter.get_total_flops()


def measure(model: nn.Module, arguments: Arguments) -> dict[str, float]:
    """A model's count of parameters, and its FLOPs and median latency on these arguments."""
    on_cuda = any(tensor.is_cuda for tensor in trees.tensors_in(arguments))
    times: list[float] = []
    with frozen(model), preserved_random_state():
        while len(times) < 3 or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
            start = perf_counter()
            model(*arguments[0], **arguments[1])
            if on_cuda:
                torch.cuda.synchronize()
            times.append(perf_counter() - start)
    return {
        "parameters": parameter_count(model),
        "flops": count_flops(model, arguments),
        "latency_ms": 1e3 * statistics.median(times[1:]),
    }
