"""One training step: `merge()` beside its peers, taking turns on the same batches."""

import statistics
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

from distill.graph import Speedups, has_bfloat16
from experiments.benchmarks import sides
from experiments.benchmarks.measuring import describe_failure, now, peak_bytes, seconds
from experiments.benchmarks.sides import Side
from experiments.benchmarks.workloads import MASK, Batch, Workload

Makers = dict[str, Callable[[], Side]]
EPOCHS, BATCHES, NEW_LENGTHS = 10, 3, 8
A, B, FLOOR = "A: torchdistill", "B: tuned hooks", "floor"
OURS, TUNED, LIVE = "distill", "distill, tuned", "distill, `keep_live()`"
INT8 = "distill, tuned, int8 teacher"
HEADINGS = "Side", "A step", "Speed over A", "Over B", "Time over floor", "Start", "Peak", "Note"


def _row(*cells: str, note: str = "") -> str:
    return f"| {' | '.join([*cells, *[''] * (len(HEADINGS) - 1 - len(cells)), note])} |"


def _steps(side: Side, batches: list[Batch]) -> None:
    for batch in batches:
        side.step(*batch)


def _in_turns(started: dict[str, Side], rounds: list[list[Batch]]) -> dict[str, list[float]]:
    """Each side's seconds for a step, in each round."""
    times, device = {name: [] for name in started}, rounds[0][0][1].device
    for turn, batches in enumerate(rounds):
        # The side that goes first fills the libraries' caches for a new shape, so that rotates.
        names, first = list(started), turn % len(started)
        for name in names[first:] + names[:first]:
            elapsed = seconds(partial(_steps, started[name], batches), device)
            times[name].append(elapsed / len(batches))
    return times


def _step_times(work: Workload, started: dict[str, Side], rounds: int) -> dict[str, float]:
    """Each side's seconds for a step on new inputs, once it has settled."""
    # Reading a GPU's clock drains its queue, so a round there has enough steps to fill it again.
    warm_up, repeats = (10, max(work.repeats, 8)) if work.is_on_gpu else (4, work.repeats)
    _in_turns(started, [[work.batch() for _ in range(warm_up)]])
    times = _in_turns(started, [[work.batch() for _ in range(repeats)] for _ in range(rounds)])
    # Where lengths vary, a median would hide what a new length costs.
    average = statistics.mean if work.is_padded else statistics.median
    return {name: average(by_round) for name, by_round in times.items()}


def _epochs(work: Workload) -> list[list[Batch]]:
    """The same samples, shuffled anew in each epoch."""
    samples = work.batch(size=BATCHES * work.size)
    orders = (torch.randperm(BATCHES * work.size) for _ in range(EPOCHS))
    return [[work.select(samples, rows) for rows in order.chunk(BATCHES)] for order in orders]


def _start(makers: Makers, example: Batch) -> tuple[dict[str, Side], dict[str, float], list[str]]:
    """Each side after its first step, whose loss must be the first side's.

    Also returns the seconds to get there, and a row for each side that could not start.
    """
    started, start_times, refusals, expected, device = {}, {}, [], None, example[1].device
    for name, make in makers.items():
        begin = now(device)
        try:
            side = make()
            loss = side.step(*example)
            start_times[name] = now(device) - begin
            expected = loss if expected is None else expected
            is_coarse = name == INT8 or (side.is_tuned and has_bfloat16(device))
            slack = 0.05 if is_coarse else 1e-3
            torch.testing.assert_close(loss, expected, rtol=slack, atol=0, check_dtype=False)
            started[name] = side
        except Exception as error:
            if not isinstance(error, ModuleNotFoundError):
                traceback.print_exc()
            refusals.append(_row(name, note=describe_failure(error)))
    return started, start_times, refusals


def _new_lengths(work: Workload, started: dict[str, Side]) -> Iterator[str]:
    """One step at each of the first lengths that no side has met, with all that they cost."""
    lengths = [length for length in work.lengths if length != work.length][:NEW_LENGTHS]
    racing = {name: started[name] for name in (A, OURS, LIVE) if name in started}
    times = _in_turns(racing, [[work.batch(length)] for length in lengths])
    means = {name: statistics.mean(by_length) for name, by_length in times.items()}
    for name, time in means.items():
        speed = f"{means[A] / time:.2f}" if A in means else ""
        yield _row(f"{name}, first {len(lengths)} new lengths", f"{time * 1e3:.2f} ms", speed)


def _with_speedup(work: Workload, make: Callable[..., Side], name: str, rounds: int) -> str:
    """The row of one CUDA speed-up, beside the same program without it."""
    others = [other for other in Speedups().names() if other != name]
    pair = {"without": make(optimize=others), "with": make(optimize=[*others, name])}
    times, last = _step_times(work, pair, rounds), work.batch()
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replays:
        replays.side_effect = replay
        loss = pair["with"].step(*last)
    # Both have trained on the same batches, so a race or a stale graph would show.
    torch.testing.assert_close(loss, pair["without"].step(*last), rtol=0.05, atol=0)
    note = f"{times['without'] / times['with']:.2f} times the speed without it"
    if name == "graphs" and not replays.called:
        note += ", but no graph was replayed"
    return _row(f"distill, `{name}`", f"{times['with'] * 1e3:.2f} ms", note=note)


def _makers(work: Workload, example: Batch, compiles: bool) -> Makers:
    ours, by_hand = partial(sides.ours, work, example[0]), partial(sides.by_hand, work)
    makers: Makers = {A: partial(sides.torchdistill, work)}
    if not work.is_looped and not work.is_padded:
        makers["A: ModelOpt"] = partial(sides.modelopt, work)
    makers |= {OURS: ours, LIVE: partial(ours, live=True), B: by_hand}
    has_maps = any(tensor.ndim == 4 for tensor in example[0].values())
    if has_maps or (has_bfloat16(work.device) and not work.is_looped):  # else tuning does nothing
        makers[TUNED] = partial(ours, tuned=True)
    if MASK in example[0]:
        makers[INT8] = partial(ours, tuned=True, int8=True)
    if compiles:
        makers[f"{B}, compiled"] = partial(by_hand, compiled=True)
        makers[f"{TUNED}, `compile=True`"] = partial(ours, tuned=True, compile=True)
    return makers | {FLOOR: partial(by_hand, floor=True)}


def table(work: Workload, device: torch.device, *, rounds: int, compiles: bool) -> Iterator[str]:
    """The rows of one workload. A side that cannot start gets a row that says why."""
    yield _row(*HEADINGS[:-1], note=HEADINGS[-1])
    yield "|---" * len(HEADINGS) + "|"
    work.to(device)
    example = work.batch()
    makers = _makers(work, example, compiles)
    sides.by_hand(work).step(*example)  # so that the first side is not timed on loading kernels
    started, start_times, refusals = _start(makers, example)
    yield from refusals
    times = _step_times(work, started, rounds)
    best_by_hand = min(time for name, time in times.items() if name.startswith(B))

    def figures(time: float, floor: float) -> list[str]:
        over_a = f"{times[A] / time:.2f}" if A in times else ""
        return [f"{time * 1e3:.2f} ms", over_a, f"{best_by_hand / time:.2f}", f"{time / floor:.2f}"]

    batch = work.batch()
    for name, time in times.items():
        peak = peak_bytes(partial(started[name].step, *batch), device)
        costs = f"{start_times[name]:.1f} s", f"{peak / 1e6:.0f} MB"
        yield _row(name, *figures(time, times[FLOOR]), *costs)

    if work.lengths:
        yield from _new_lengths(work, started)

    unused = {name: makers[name]() for name in (OURS, TUNED) if name in started}
    epochs = _in_turns(unused | {FLOOR: started[FLOOR]}, _epochs(work))
    floor = statistics.median(epochs.pop(FLOOR))
    for name, by_epoch in epochs.items():
        whole, stored = statistics.mean(by_epoch), statistics.median(by_epoch[2:])
        yield _row(f"{name}, {EPOCHS} epochs over fixed inputs", *figures(whole, floor))
        yield _row(f"{name}, a step from the store", *figures(stored, floor))

    if work.is_padded or not (work.is_on_gpu or work.is_small):
        return
    # These come last, since a failed capture may leave the device unusable.
    for name in ("overlap", "graphs"):
        try:
            yield _with_speedup(work, makers.get(TUNED, makers[OURS]), name, rounds)
        except Exception as error:
            traceback.print_exc()
            yield _row(f"distill, `{name}`", note=describe_failure(error))
