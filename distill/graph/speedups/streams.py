"""Keep a GPU busy in a small step: the teachers on a stream of their own, or as one CUDA graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from distill import trees

Forward = Callable[..., Sequence[Any]]


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(
        **({} if device.type == "cpu" else {"device": device})
    )


@contextmanager
def forked_stream(device: torch.device, until: ExitStack) -> Iterator[None]:
    """Run the block on a side stream, beside later work, until the stack `until` closes.

    Memory from the side stream is only reused after its next fork, and so after all that read it.
    """
    module, side = torch.get_device_module(device), _side_stream(device)
    main = module.current_stream(device)
    side.wait_stream(main)
    until.callback(main.wait_stream, side)
    with module.stream(side):
        yield


def _never_waits(forward: Forward, inputs: Sequence[Tensor]) -> bool:
    """Whether `forward` never synchronises. This is also the warm-up that a capture needs."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        with forked_stream(inputs[0].device, stack):
            torch.cuda.set_sync_debug_mode("error")
            try:
                forward(*map(Tensor.clone, inputs))
            except RuntimeError:
                return False
    return True


class CudaGraphRunner:
    """Calls `forward` as one CUDA graph. It must draw no random numbers, and read no value."""

    def __init__(self, forward: Forward) -> None:
        self._forward, self._usable = forward, True
        # The weights' storages at the capture. Holding them keeps their addresses.
        self._memory: list[torch.UntypedStorage] | None = None

    def _capture(self, inputs: Sequence[Tensor], prepared: Sequence[Tensor]) -> None:
        def forward(*tensors: Tensor) -> Sequence[Any]:
            return self._forward(*tensors, *prepared)

        with ExitStack() as stack, torch.cuda.device(inputs[0].device):
            # A cast that autocast had cached would be freed under the graph.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            self._usable = _never_waits(forward, inputs)
            if self._usable:
                self._inputs, self._graph = list(map(Tensor.clone, inputs)), torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                    self._results = forward(*self._inputs)

    def __call__(
        self, inputs: Sequence[Tensor], prepared: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Sequence[Any]:
        memory = [x.untyped_storage() for x in (*prepared, *weights)]
        if self._usable and memory != self._memory:
            self._capture(inputs, prepared)
            self._memory = memory
        if not self._usable:
            return self._forward(*inputs, *prepared)
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        self._graph.replay()
        results: Sequence[Any] = trees.map_tensors(Tensor.clone, self._results)
        return results
