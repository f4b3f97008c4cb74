"""A small HRNet on Fashion-MNIST: sensitivity analysis, pruning to half its FLOPs, distillation.

Prints the table of docs/results.md. The data is as for experiments/fashion.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distill.data.fashion_mnist import FOLDER
from experiments.shell import Metrics, run

# The overrides of each run that starts from the plan, and the rows that it gives.
RUNS = {
    "distilled": ([], {"student": "Pruned and distilled", "baseline": "Pruned and fine-tuned"}),
    "scratch": (
        ["student.scratch=true", "optimizer.lr=0.01"],
        {"student": "Its shape from scratch, distilled", "baseline": "Its shape from scratch"},
    ),
}


def row(title: str, scores: list[dict[str, float]]) -> str:
    test, validation = (
        [100 * x[key] for x in scores] for key in ("accuracy", "validation_accuracy")
    )
    by_seed = f" ({', '.join(f'{x:.1f}' for x in test)})" if len(test) > 1 else ""
    sizes = f"{scores[0]['parameters']:,} | {scores[0]['flops'] / 1e6:.1f} M"
    means = statistics.mean(test), statistics.mean(validation)
    return f"| {title} | {means[0]:.2f}{by_seed} | {means[1]:.2f} | {sizes} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make pruning")
    parser.add_argument("--data", default=FOLDER)
    parser.add_argument("--teacher", help="the weights of a teacher that is trained already")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    shared = [
        "experiment=fashion_hrnet",
        f"data.folder='{options.data}'",
        "trainer.validate_every=99",
    ]
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(options.workers) as pool:
        pruned = Path(root, "pruned")
        teacher = [f"teacher.weights='{options.teacher}'"] if options.teacher else []
        first = run(pruned, *shared, *teacher, "command=prune")
        shared += teacher or [f"teacher.weights='{pruned}/teacher.safetensors'"]
        shared += [
            "student.flops=null",
            "student.sensitivity=false",
            f"student.plan='{pruned}/plan.json'",
        ]

        def metrics_of(name: str, seed: int) -> Metrics:
            return run(Path(root, f"{name}-{seed}"), *shared, *RUNS[name][0], f"seed={seed}")

        jobs = {
            name: [pool.submit(metrics_of, name, x) for x in range(options.seeds)] for name in RUNS
        }
        print(
            "| Model | Test accuracy, % | Validation | Parameters | FLOPs |\n|---|---|---|---|---|"
        )
        print(row("Teacher", [first["teacher"]]), row("Pruned", [first["student"]]), sep="\n")
        for name, (_, titles) in RUNS.items():
            for model, title in titles.items():
                print(row(title, [job.result()[model] for job in jobs[name]]), flush=True)
    print("\nLatency, ms:", *(f"{x} {first[x]['latency_ms']:.2f}" for x in ("teacher", "student")))


if __name__ == "__main__":
    main()
