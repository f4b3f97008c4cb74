"""The default run over several seeds, beside other recipes and the student alone at other rates.

Prints the digits table of docs/results.md.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from experiments.shell import run

_ALONE = ("losses.logits=null", "losses.first_state=null", "losses.state=null")
VARIANTS = {
    "Student, `losses=auto`": ("losses=auto",),
    "Student, plain KD": ("losses=kd",),
    "Student, DKD": ("losses=dkd",),
    "Student alone, half the learning rate": (*_ALONE, "optimizer.lr=0.01"),
    "Student alone, twice the learning rate": (*_ALONE, "optimizer.lr=0.04"),
}
DEFAULT = {"teacher": "Teacher", "student": "Student, default run", "baseline": "Student alone"}


def scores(seed: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        first = Path(name, "default")
        metrics = run(first, f"seed={seed}")
        by_title = {title: metrics[model] for model, title in DEFAULT.items()}
        shared = f"seed={seed}", f"teacher.weights={first}/teacher.safetensors", "baseline=false"
        for index, (title, overrides) in enumerate(VARIANTS.items()):
            by_title[title] = run(Path(name, str(index)), *shared, *overrides)["student"]
    return by_title


def main() -> None:
    parser = argparse.ArgumentParser(prog="make digits")
    parser.add_argument("--seeds", type=int, default=10)
    count = parser.parse_args().seeds
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(scores, range(count)))
    print(f"| Accuracy, % | Test, seeds 0 to 2 | Test, {count} seeds | Validation, {count} seeds |")
    print("|---|---|---|---|")
    for title in runs[0]:
        test, validation = (
            [100 * by_title[title][key] for by_title in runs]
            for key in ("accuracy", "validation_accuracy")
        )
        first = f"{statistics.mean(test[:3]):.2f} ({', '.join(f'{x:.1f}' for x in test[:3])})"
        rest = (
            f"{statistics.mean(x):.2f} ± {statistics.pstdev(x):.2f}" for x in (test, validation)
        )
        print(f"| {title} | {first} | {' | '.join(rest)} |")
    pairs = [(x[DEFAULT["student"]]["accuracy"], x[DEFAULT["baseline"]]["accuracy"]) for x in runs]
    print("\nDistilled less alone, by seed:", *(f"{100 * (a - b):+.2f}" for a, b in pairs))


if __name__ == "__main__":
    main()
