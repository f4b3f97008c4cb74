"""Prints the tables of docs/speed.md."""

import argparse

import torch

from experiments.benchmarks import merging, step
from experiments.benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("--only", nargs="+", choices=["merge", *WORKLOADS])
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
options = parser.parse_args()
device, chosen = torch.device(options.device), options.only or ["merge", *WORKLOADS]
print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads, fp32\n")

if "merge" in chosen:
    times = ", ".join(f"{seconds:.2f} s" for seconds in merging.resnets(device))
    print(f"merge() of ResNet-50 and ResNet-18, three times: {times}\n")
    print("| Ops in each model | Layers | Loop steps |\n|---|---|---|")
    for ops in (250, 1000, 4000):
        cells = [merging.scaling(kind, ops) for kind in ("layers", "steps")]
        row = " | ".join(f"{x:.2f} s ({x / ops * 1e3:.2f} ms an op)" for x in cells)
        print(f"| {ops} | {row} |", flush=True)

print("\n| Workload | Lengths | torchdistill | distill | Ratio |\n|---|---|---|---|---|")
for name in filter(chosen.__contains__, WORKLOADS):
    for varying in (False, True):
        torch.manual_seed(0)
        theirs, ours = step.compare(WORKLOADS[name](), varying, options.rounds, device)
        times = f"{theirs * 1e3:.1f} ms | {ours * 1e3:.1f} ms | {ours / theirs:.2f}"
        print(f"| {name} | {'new each batch' if varying else 'fixed'} | {times} |", flush=True)
