"""Clocks and memory, alike for every side of a benchmark."""

import time
from collections.abc import Callable

import torch


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = now(device)
    work()
    return now(device) - start


def peak_bytes(work: Callable[[], object], device: torch.device) -> float:
    """The most that the tensors made by `work` hold at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    own = (x for x in events if x.device_type().name.lower() == device.type)
    changes = [x.nbytes() for x in sorted(own, key=lambda event: event.start_ns())]
    return float(torch.tensor(changes).cumsum(0).max())
