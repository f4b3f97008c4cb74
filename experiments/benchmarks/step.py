"""One training step: `merge()` beside its peers, taking turns on the same batches."""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from distill.graph import has_bfloat16
from experiments.benchmarks import sides
from experiments.benchmarks.measuring import peak_bytes, seconds
from experiments.benchmarks.sides import Inputs, Side
from experiments.benchmarks.workloads import Workload

Batch = tuple[Inputs, Tensor]
EPOCHS, BATCHES = 10, 3
A, OURS, TUNED, FLOOR = "A: torchdistill", "distill", "distill, tuned", "floor"


def _batch(work: Workload, device: torch.device, length: int | None = None) -> Batch:
    inputs, labels = work.batch(length or work.length)
    return {name: x.to(device) for name, x in inputs.items()}, labels.to(device)


def _steps(side: Side, batches: list[Batch]) -> None:
    for batch in batches:
        side.step(*batch)


def _in_turns(made: dict[str, Side], rounds: list[list[Batch]]) -> dict[str, list[float]]:
    """Each side's seconds for a step, in each round."""
    times, device = {name: [] for name in made}, rounds[0][0][1].device
    for turn, batches in enumerate(rounds):
        for name in list(made)[:: 1 if turn % 2 else -1]:
            times[name].append(seconds(partial(_steps, made[name], batches), device) / len(batches))
    return times


def _epochs(work: Workload, device: torch.device) -> list[list[Batch]]:
    """The same samples, shuffled anew in each."""
    every = [_batch(work, device) for _ in range(BATCHES)]
    inputs = {name: torch.cat([x[name] for x, _ in every]) for name in every[0][0]}
    labels = torch.cat([y for _, y in every])
    return [
        [
            ({name: x[rows] for name, x in inputs.items()}, labels[rows])
            for rows in order.chunk(BATCHES)
        ]
        for order in (torch.randperm(len(labels)) for _ in range(EPOCHS))
    ]


def _started(makers: dict, example: Batch) -> tuple[dict[str, Side], dict[str, float]]:
    """Each side after its first step, whose loss must be A's; and the seconds to get there."""
    made, starts, device, first = {}, {}, example[1].device, {}

    def start(name: str) -> None:
        made[name] = makers[name]()
        first[name] = made[name].step(*example)

    for name in makers:
        starts[name] = seconds(partial(start, name), device)
        slack = 0.05 if made[name].tuned and has_bfloat16(device) else 1e-3
        torch.testing.assert_close(first[name], first[A], rtol=slack, atol=0, check_dtype=False)
    return made, starts


def table(work: Workload, rounds: int, device: torch.device, compiles: bool) -> Iterator[str]:
    for model in (work.teacher, work.student, work.adapter):
        model.to(device)
    example = _batch(work, device)
    merged = partial(sides.ours, work, example[0])
    has_maps = any(x.ndim == 4 for x in example[0].values())
    gains = has_maps or (has_bfloat16(device) and not work.looped)  # else tuning changes nothing
    makers = {
        A: partial(sides.torchdistill, work, device),
        "A: ModelOpt": None if work.looped else partial(sides.modelopt, work),
        "B: tuned hooks": partial(sides.by_hand, work, False),
        "B: tuned hooks, compiled": compiles and partial(sides.by_hand, work, True),
        OURS: merged,
        TUNED: gains and partial(merged, tuned=True),
        "distill, tuned, `compile=True`": compiles and partial(merged, tuned=True, compile=True),
        FLOOR: partial(sides.by_hand, work, False, floor=True),
    }
    made, starts = _started({name: make for name, make in makers.items() if make}, example)
    fresh = [[_batch(work, device) for _ in range(work.repeats)] for _ in range(rounds)]
    _in_turns(made, [[_batch(work, device) for _ in range(4)]])  # until each has settled
    times = {name: statistics.median(own) for name, own in _in_turns(made, fresh).items()}
    peaks = {x: peak_bytes(partial(made[x].step, *_batch(work, device)), device) for x in made}
    best = min(own for name, own in times.items() if name.startswith("B"))

    def row(name: str, time: float, floor: float, more: str = "|") -> str:
        ratios = f"{times[A] / time:.2f} | {best / time:.2f} | {time / floor:.2f}"
        return f"| {name} | {time * 1e3:.1f} ms | {ratios} | {more} |"

    yield (
        "| Side | A step | Speed over A | Over B | Time over floor | Start | Peak |\n"
        + "|---" * 7
        + "|"
    )
    for name, time in times.items():
        yield row(name, time, times[FLOOR], f"{starts[name]:.1f} s | {peaks[name] / 1e6:.0f} MB")

    if work.lengths:
        lengths = itertools.cycle(work.lengths)
        varied = [[_batch(work, device, next(lengths)) for _ in range(work.repeats)] for _ in fresh]
        own = _in_turns({A: made[A], OURS: made[OURS]}, varied)
        yield f"| distill, a new length each batch | | {sum(own[A]) / sum(own[OURS]):.2f} | | | | |"

    anew = {OURS: merged()} | ({TUNED: merged(tuned=True)} if gains else {})
    epochs = _in_turns(anew | {FLOOR: made[FLOOR]}, _epochs(work, device))
    floor = statistics.median(epochs.pop(FLOOR))
    for name, own in epochs.items():
        yield row(f"{name}, {EPOCHS} epochs over fixed inputs", statistics.mean(own), floor)
        yield row(f"{name}, a step from the store", statistics.median(own[2:]), floor)
