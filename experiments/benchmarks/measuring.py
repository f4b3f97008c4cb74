"""Clocks and memory, alike for every side of a benchmark."""

import time
from collections.abc import Callable
from itertools import accumulate

import torch


def now(device: torch.device) -> float:
    """The clock's seconds, once the device has done all its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = now(device)
    work()
    return now(device) - start


def peak_bytes(work: Callable[[], object], device: torch.device) -> float:
    """The most that tensors hold at once during `work`, beyond what they held before it."""
    if device.type == "cuda":  # the profiler would also start CUPTI, which slows launches
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(x.nbytes() for x in events if x.device_type().name == "CPU"))


def describe_failure(error: Exception) -> str:
    """An error as one cell of a table. A missing package is a skip, and all else a failure."""
    if isinstance(error, ModuleNotFoundError):
        return f"skipped: needs {error.name}"
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).replace('|', '/').split())[:300]}"
