"""A model's size and speed."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from distill.data.samples import Batch
from distill.graph.modes import frozen, preserved_random_state
from distill.train.routing import Route

_SECONDS, _MOST_RUNS = 0.3, 50


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@contextmanager
def _unfused() -> Iterator[None]:
    """Attention and RNNs as matrix products. The counter sees nothing of their fused kernels."""
    backends = torch.backends
    before = backends.mkldnn.enabled, backends.cudnn.enabled, backends.mha.get_fastpath_enabled()

    def switch(mkldnn: Any, cudnn: bool, fast_path: bool) -> None:
        backends.mkldnn.enabled, backends.cudnn.enabled = mkldnn, cudnn
        backends.mha.set_fastpath_enabled(fast_path)

    switch(False, False, False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        switch(*before)


def measure(model: nn.Module, route: Route, batch: Batch) -> dict[str, float]:
    """Parameters; and FLOPs and median latency for the batch's first sample alone."""
    args, keywords = route({key: value[:1] for key, value in batch.items()})
    on_cuda = any(isinstance(x, Tensor) and x.is_cuda for x in batch.values())
    times: list[float] = []
    with frozen(model), preserved_random_state():
        while len(times) < 3 or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
            start = perf_counter()
            model(*args, **keywords)
            if on_cuda:
                torch.cuda.synchronize()
            times.append(perf_counter() - start)
        with _unfused(), FlopCounterMode(display=False) as counter:
            model(*args, **keywords)
    return {
        "parameters": parameter_count(model),
        "flops": counter.get_total_flops(),
        "latency_ms": 1e3 * statistics.median(times[1:]),
    }
