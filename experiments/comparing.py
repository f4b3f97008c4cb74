"""One claim: a teacher, and its student under several recipes and seeds, as a table."""

import argparse
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from experiments.shell import run

Scores = dict[str, float]
TEACHER, ALONE, AUTO = "Teacher", "Alone", "`losses=auto`"


class Run(NamedTuple):
    """One recipe: its overrides, and the titles of its student's and its baseline's rows."""

    overrides: Sequence[str]
    student: str | None
    baseline: str | None = None


# The first run of a claim trains the teacher, if it needs that, for all the others.
USUAL = {"auto": Run(["losses=auto"], AUTO, ALONE), "kd": Run(["losses=kd"], "Plain KD")}


def parser(name: str, data: str | None = None, seeds: int = 3) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(prog=f"make {name}")
    arguments.add_argument("--data", default=data, required=data is None)
    arguments.add_argument("--seeds", type=int, default=seeds)
    arguments.add_argument(
        "--workers", type=int, default=2, help="runs at a time, on a thread each"
    )
    arguments.add_argument(
        "--folder", type=Path, default=Path("runs", name), help="finished runs stay"
    )
    return arguments


def results(
    options: argparse.Namespace, name: str, shared: Sequence[str], runs: Mapping[str, Run]
) -> dict[str, list[Scores]]:
    """Each row's scores, by seed."""
    jobs = [(key, seed) for seed in range(options.seeds) for key in runs]
    folders = {(key, seed): options.folder / name / f"{key}-{seed}" for key, seed in jobs}
    teacher = folders[jobs[0]] / "teacher.safetensors"

    def metrics_of(job: tuple[str, int]) -> Mapping[str, Scores]:
        recipe, seed = runs[job[0]], job[1]
        overrides = [*shared, *recipe.overrides]
        if job != jobs[0] and teacher.exists():
            overrides.append(f"teacher.weights='{teacher}'")
        return run(
            folders[job],
            *overrides,
            f"seed={seed}",
            f"baseline={recipe.baseline is not None}",
            "trainer.validate_every=99",
            alone=job == jobs[0] or options.workers == 1,
        )

    rows = {TEACHER: [metrics_of(jobs[0])["teacher"]], ALONE: []}
    with ThreadPoolExecutor(options.workers) as pool:
        for (key, _), metrics in zip(jobs, pool.map(metrics_of, jobs), strict=True):
            for model in ("baseline", "student"):
                if title := getattr(runs[key], model):
                    rows.setdefault(title, []).append(metrics[model])
    return rows


def table(rows: Mapping[str, Sequence[Scores]], score: str = "accuracy") -> Iterator[str]:
    """A claim's table. Its gap is the one between the student alone and the teacher."""
    scale = 100 if score == "accuracy" else 1

    def mean(title: str, key: str) -> float:
        return statistics.mean(scores[key] for scores in rows[title])

    yield f"| Model | Test {score} | Gap closed | Validation |\n|---|---|---|---|"
    teacher, alone = mean(TEACHER, score), mean(ALONE, score)
    for title, by_seed in rows.items():
        test, closed = f"{scale * mean(title, score):.2f}", ""
        if len(by_seed) > 1:
            test += f" ({', '.join(f'{scale * x[score]:.1f}' for x in by_seed)})"
        if title not in (TEACHER, ALONE) and teacher != alone:
            closed = f"{(mean(title, score) - alone) / (teacher - alone):.0%}"
        cells = title, test, closed, f"{scale * mean(title, f'validation_{score}'):.2f}"
        yield f"| {' | '.join(cells)} |"
    # Both from the first run, so that they are for the same sample.
    student = next(title for title in rows if title not in (TEACHER, ALONE))
    yield "\n| Model | Parameters | MFLOPs | Latency |\n|---|---|---|---|"
    for title, first in ((TEACHER, rows[TEACHER][0]), ("Student", rows[student][0])):
        sizes = f"{first['parameters']:,} | {first['flops'] / 1e6:,.2f}"
        yield f"| {title} | {sizes} | {first['latency_ms']:.2f} ms |"
