"""Prints the tables of docs/benchmarks.md."""

import argparse
import os
import tempfile
from collections.abc import Iterator

import torch

from experiments.benchmarks.workloads import WORKLOADS

PARTS = ["merge", "losses", "trainer", "loading", "pruning", *WORKLOADS, "language"]


def _lines(part: str, options: argparse.Namespace) -> Iterator[str]:
    """One part's table. Each is imported late, so that it needs only its own peers."""
    device = torch.device(options.device)
    if part == "merge":
        from experiments.benchmarks import merging

        yield from merging.table(device)
    elif part == "losses":
        from experiments.benchmarks import losses

        yield from losses.table(device)
    elif part == "trainer":
        from experiments.benchmarks import trainer

        yield from trainer.table(device)
    elif part == "loading":
        from experiments.benchmarks import loading

        loading.main()
    elif part == "pruning":
        from experiments.benchmarks import pruning

        yield from pruning.table(device)
    elif part == "language":
        from experiments.benchmarks import language

        yield from language.table(device, small=options.small)
    else:
        from experiments.benchmarks import step

        work = WORKLOADS[part](small=options.small)
        yield from step.table(work, device, rounds=options.rounds, compiles=options.compile)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="tiny steps and heads, to rehearse")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as cache:
        # An earlier run's compiled code would hide the time that compiling takes.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for part in options.only:
            torch.manual_seed(0)
            print(f"\n{part}\n", flush=True)
            for line in _lines(part, options):
                print(line, flush=True)


if __name__ == "__main__":
    main()
