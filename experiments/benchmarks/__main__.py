"""Prints the tables of docs/benchmarks.md."""

import argparse
import os
import tempfile

import torch

from experiments.benchmarks import language, losses, merging, pruning, step, trainer
from experiments.benchmarks.workloads import WORKLOADS

PARTS = ["merge", "losses", "trainer", "pruning", *WORKLOADS, "language"]
parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
options = parser.parse_args()
# An earlier run's compiled code would hide the time that compiling takes.
cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
device, chosen = torch.device(options.device), options.only
print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads\n")

if "merge" in chosen:
    times = ", ".join(f"{seconds:.2f} s" for seconds in merging.resnets(device))
    print(f"merge() of ResNet-50 and ResNet-18, three times: {times}\n")
    print("| Ops in each model | Layers | Loop steps |\n|---|---|---|")
    for ops in (250, 1000, 4000):
        cells = [merging.scaling(kind, ops) for kind in ("layers", "steps")]
        row = " | ".join(f"{x:.2f} s ({x / ops * 1e3:.2f} ms an op)" for x in cells)
        print(f"| {ops} | {row} |", flush=True)

if "losses" in chosen:
    print("\n| Loss | Batch | torchdistill | distill | Ratio |\n|---|---|---|---|---|")
    for batch in (64, 512):
        for case in losses.cases(batch, device):
            theirs, ours = losses.compare(case, batch, device)
            times = f"{theirs * 1e3:.3f} ms | {ours * 1e3:.3f} ms | {ours / theirs:.2f}"
            print(f"| {case.name} | {batch} | {times} |", flush=True)
    print(f"\nRKD at batch 512 and width 2048: {losses.rkd_memory(512, device) / 1e6:.0f} MB")

if "trainer" in chosen:
    print("\n| Models | Bare loop | Trainer | Ratio |\n|---|---|---|---|")
    for name in trainer.PAIRS:
        theirs, ours = trainer.compare(name, device)
        print(f"| {name} | {theirs * 1e3:.2f} ms | {ours * 1e3:.2f} ms | {ours / theirs:.2f} |")
    peaks = " and ".join(f"{trainer.peak_memory(rows):.0f} MB" for rows in (50_000, 500_000))
    print(f"\nPeak memory of a run on a table of 50,000 and 500,000 rows: {peaks}", flush=True)

if "pruning" in chosen:
    print()
    for line in pruning.table(device):
        print(line, flush=True)

for name in (name for name in WORKLOADS if name in chosen):
    torch.manual_seed(0)
    print(f"\n{name}\n")
    for line in step.table(WORKLOADS[name](), options.rounds, device, options.compile):
        print(line, flush=True)

if "language" in chosen:
    print("\n| Work | Time | Speed over eager | Peak |\n|---|---|---|---|")
    for part in (language.heads, language.whole_step):
        for line in part(device, 2):
            print(line, flush=True)
