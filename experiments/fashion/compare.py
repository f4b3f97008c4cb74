"""The automatic recipe beside the student alone, plain KD and DKD, on Fashion-MNIST.

Prints the Fashion-MNIST table of docs/results.md. The data is Debian's `dataset-fashion-mnist`,
or the four files of github.com/zalandoresearch/fashion-mnist in the folder that --data names.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from distill.data.fashion_mnist import FOLDER
from experiments.shell import Metrics, run

# Each experiment, and the one whose teacher it shares.
PAIRS = {
    "fashion_resnet": "fashion_resnet",
    "fashion_vit": "fashion_resnet",
    "fashion_rnn": "fashion_rnn",
}
RECIPES = {"kd": "Plain KD", "dkd": "DKD", "auto": "`losses=auto`"}


def one_run(root: Path, data: str, pair: str, recipe: str, seed: int) -> Metrics:
    """The first `auto` run of a teacher's own experiment trains the teacher for all the others."""
    folder, first = root / f"{pair}-{recipe}-{seed}", root / f"{PAIRS[pair]}-auto-0"
    overrides = [f"experiment={pair}", f"losses={recipe}", f"seed={seed}", f"data.folder='{data}'"]
    if folder != first:
        overrides.append(f"teacher.weights='{first}/teacher.safetensors'")
    metrics = run(folder, *overrides, f"baseline={recipe == 'auto'}", "trainer.validate_every=99")
    print(folder.name, metrics, file=sys.stderr, flush=True)
    return metrics


def table(found: dict[tuple[str, str, int], Metrics], pair: str, seeds: range) -> list[str]:
    def column(recipe: str, model: str, key: str = "accuracy") -> list[float]:
        return [100 * found[pair, recipe, seed][model][key] for seed in seeds]

    teacher = statistics.mean(column("auto", "teacher"))
    alone = statistics.mean(column("auto", "baseline"))
    checked = column("auto", "teacher", "validation_accuracy")[0]
    lines = [f"| `{pair}` | Teacher | {teacher:.2f} | | {checked:.2f} |"]
    rows = [("Alone", "auto", "baseline"), *((title, x, "student") for x, title in RECIPES.items())]
    for title, recipe, model in rows:
        test, validation = column(recipe, model), column(recipe, model, "validation_accuracy")
        mean, each = statistics.mean(test), ", ".join(f"{x:.1f}" for x in test)
        closed = f"{(mean - alone) / (teacher - alone):.0%}"
        lines.append(
            f"| | {title} | {mean:.2f} ({each}) | {closed} | {statistics.mean(validation):.2f} |"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="make fashion")
    parser.add_argument("--data", default=FOLDER)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    seeds, found = range(options.seeds), {}
    firsts = [(pair, "auto", 0) for pair in dict.fromkeys(PAIRS.values())]
    rest = [
        (x, y, seed) for seed, x, y in product(seeds, PAIRS, RECIPES) if (x, y, seed) not in firsts
    ]
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(options.workers) as pool:
        for runs in (firsts, rest):
            results = pool.map(partial(one_run, Path(root), options.data), *zip(*runs, strict=True))
            found |= dict(zip(runs, results, strict=True))
    print(
        "| Experiment | Model | Test accuracy, % | Gap closed | Validation |\n|---|---|---|---|---|"
    )
    print("\n".join(line for pair in PAIRS for line in table(found, pair, seeds)))


if __name__ == "__main__":
    main()
