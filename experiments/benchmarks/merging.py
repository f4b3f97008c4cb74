"""What `merge()` itself costs."""

import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torchvision import models

from distill import losses, merge
from experiments.benchmarks.measuring import seconds
from experiments.benchmarks.workloads import Cells


def resnets(device: torch.device) -> list[float]:
    """Seconds for each of three merges of ResNet-50 and ResNet-18, on two 224-pixel images."""
    teacher, student = models.resnet50().to(device), models.resnet18().to(device)
    example = torch.randn(2, 3, 224, 224, device=device)
    return [seconds(lambda: merge(teacher, student, example), device) for _ in range(3)]


def _seconds_to_first_step(teacher: nn.Module, student: nn.Module, example: Tensor) -> float:
    start = time.perf_counter()
    merged = merge(teacher, student, example)
    merged.add_loss(losses.MSE(), "output", "output")
    merged(example)  # the first step builds the teacher's graph
    return time.perf_counter() - start


def scaling(kind: str, ops: int) -> float:
    """Seconds to merge two models of about `ops` ops each, add a loss and run once."""
    if kind == "layers":
        pair = [nn.Sequential(*(nn.Linear(8, 8) for _ in range(ops))) for _ in range(2)]
        example = torch.randn(2, 8)
    else:
        pair, example = [Cells(8), Cells(8)], torch.randn(2, ops // 2, 32)
    return statistics.median(_seconds_to_first_step(*pair, example) for _ in range(3))


def table(device: torch.device) -> Iterator[str]:
    times = ", ".join(f"{elapsed:.2f} s" for elapsed in resnets(device))
    yield f"merge() of ResNet-50 and ResNet-18, three times: {times}\n"
    yield "| Ops in each model | Layers | Loop steps |\n|---|---|---|"
    for ops in (250, 1000, 4000):
        cells = [scaling(kind, ops) for kind in ("layers", "steps")]
        row = " | ".join(f"{x:.2f} s ({x / ops * 1e3:.2f} ms an op)" for x in cells)
        yield f"| {ops} | {row} |"
