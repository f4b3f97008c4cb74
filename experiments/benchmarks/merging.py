"""What `merge()` itself costs."""

import statistics
import time
from typing import Any

import torch
from torch import nn
from torchvision import models

from distill import losses, merge
from experiments.benchmarks.workloads import Cells


def resnets(device: torch.device) -> list[float]:
    """Seconds for each of three merges of ResNet-50 and ResNet-18, on two 224-pixel images."""
    teacher, student = models.resnet50().to(device), models.resnet18().to(device)
    example, times = torch.randn(2, 3, 224, 224, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        merge(teacher, student, example)
        times.append(time.perf_counter() - start)
    return times


def _ready(teacher: nn.Module, student: nn.Module, example: Any) -> float:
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
    return statistics.median(_ready(*pair, example) for _ in range(3))
