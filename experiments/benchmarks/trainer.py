"""What `Trainer` adds to a bare loop over `merged`, in time and in memory."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, repeat
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distill import Trainer, data, merge
from distill.models import ResNet, RowRNN
from distill.train.devices.hardware import Hardware, threads_for
from experiments.benchmarks.measuring import now

# The teacher, the student, a sample's shape, and the steps that are timed.
PAIRS = {
    "digits RNNs": (
        lambda: RowRNN([16, 32], [96, 96]),
        lambda: RowRNN([4, 8], [16, 16]),
        (1, 8, 8),
        100,
    ),
    "ResNet-14 to 8": (lambda: ResNet(14, stride=2), lambda: ResNet(8, stride=2), (3, 32, 32), 30),
}
_WARM_UP, _TURNS = 10, 3


def compare(name: str, device: torch.device) -> list[float]:
    """Median seconds a step over three turns. Both shuffle, clip, and schedule a fused AdamW."""
    make_teacher, make_student, shape, steps = PAIRS[name]
    teacher, student, total = make_teacher().to(device), make_student().to(device), steps + _WARM_UP
    samples = TensorDataset(torch.randn(64 * total, *shape), torch.randint(10, (64 * total,)))
    clock: list[float] = []

    def timed_optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        optimizer, count = torch.optim.AdamW(parameters, fused=True), iter(range(1, total + 1))

        def note(*_: object) -> None:
            if next(count) in (_WARM_UP, total):
                clock.append(now(device))

        optimizer.register_step_post_hook(note)
        return optimizer

    def bare() -> None:
        merged = merge(teacher, copy.deepcopy(student), samples[:64][0].to(device))
        merged.total_steps = total
        merged.add_default_losses("labels")
        optimizer = timed_optimizer(merged.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
        size = sum(x.numel() for x in chain(teacher.parameters(), student.parameters()))
        with threads_for(size, samples[:64][0].numel()):
            for images, labels in DataLoader(samples, 64, shuffle=True):
                optimizer.zero_grad()
                merged(images.to(device), labels=labels.to(device)).loss.backward()
                nn.utils.clip_grad_norm_(merged.parameters(), 1.0)
                optimizer.step()
                schedule.step()

    def trained() -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = {"output_dir": folder, "epochs": 1, "device": str(device), "progress": False}
            Trainer(
                teacher, copy.deepcopy(student), samples, optimizer=timed_optimizer, **options
            ).fit()

    times: dict[Callable[[], None], list[float]] = {bare: [], trained: []}
    for side in chain.from_iterable(repeat((bare, trained), _TURNS)):
        side()
        times[side].append((clock[-1] - clock[-2]) / steps)
    return list(map(statistics.median, times.values()))


def _run_on_table(rows: int) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        path, row = Path(folder, "table.csv"), ",".join(["0.123456"] * 16)
        with path.open("w") as file:
            file.write(",".join(f"x{index}" for index in range(16)) + ",label\n")
            file.writelines(f"{row},{index % 2}\n" for index in range(rows))
        models = (nn.Sequential(nn.Linear(16, n), nn.ReLU(), nn.Linear(n, 2)) for n in (64, 8))
        options = {"output_dir": Path(folder, "run"), "max_steps": 200, "device": "cpu"}
        Trainer(*models, data.table(str(path), None), progress=False, **options).fit()
    return Hardware(torch.device("cpu"), None).peak_megabytes()


def peak_memory(rows: int) -> float:
    """The peak megabytes of a new process that trains on a table of so many rows."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_run_on_table, rows).result() or 0.0


def table(device: torch.device) -> Iterator[str]:
    yield "| Models | Bare loop | Trainer | Ratio |\n|---|---|---|---|"
    for name in PAIRS:
        bare, trained = compare(name, device)
        yield f"| {name} | {bare * 1e3:.2f} ms | {trained * 1e3:.2f} ms | {trained / bare:.2f} |"
    peaks = " and ".join(f"{peak_memory(rows):.0f} MB" for rows in (50_000, 500_000))
    yield f"\nPeak memory of a run on a table of 50,000 and 500,000 rows: {peaks}"
