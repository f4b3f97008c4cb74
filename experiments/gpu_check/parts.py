"""The parts of the check. Each runs in processes of its own, and gives rows of the table."""

import json
import os
import signal
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from experiments.gpu_check.results import FAILED, Result, from_table
from experiments.gpu_check.workspace import Finished, Workspace, missing_package

_DESCRIBE = """
import os, platform, sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("PyTorch sees no GPU. To rehearse without one, add --device cpu.")
name = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "a rehearsal on the CPU"
versions = f"Python {platform.python_version()}, torch {torch.__version__}"
print(f"{name}, {os.cpu_count()} cores, {versions}")
"""
# Each of pytest's workers holds a CUDA context, and they take turns on one GPU.
_MOST_WORKERS = 12
# Inside the second of three epochs, when the teacher's store is in use.
_INTERRUPTED_STEP = 25


def machine(space: Workspace, device: str, deadline: float) -> Result:
    """The hardware and the versions, or a failure if the device cannot be used."""
    run = space.python("machine", "-c", _DESCRIBE, device, deadline=deadline)
    if run.status != 0:
        return Result("machine", device, f"{FAILED}: {run.why().rpartition(': ')[2]}")
    return Result("machine", device, run.stdout)


def tests(space: Workspace, deadline: float) -> Iterator[Result]:
    """The counts of `pytest -m gpu`, each failure, and each reason for a skip."""
    path = space.root / "outcomes.jsonl"
    path.touch()
    arguments = ["-m", "gpu", "-q", "--tb=short", "--durations=10"]
    arguments += ["--continue-on-collection-errors", "-p", "experiments.gpu_check.outcomes"]
    if find_spec("xdist"):
        workers = min(os.cpu_count() or 1, _MOST_WORKERS)
        arguments += [f"--numprocesses={workers}", "--dist=worksteal"]
    variables = {"GPU_CHECK_OUTCOMES": str(path), "OMP_NUM_THREADS": "1"}
    run = space.python("tests", "-m", "pytest", *arguments, deadline=deadline, **variables)
    latest = {}
    for test, outcome, reason in map(json.loads, path.read_text("utf-8").splitlines()):
        if outcome == "failed" and (package := missing_package(reason)):
            outcome, reason = "skipped", f"needs {package}"
        latest[test] = outcome, reason
    counts = Counter(outcome for outcome, _ in latest.values())
    yield Result("tests", "pytest -m gpu", ", ".join(f"{n} {x}" for x, n in counts.items()))
    if run.status not in (0, 1) or not latest:
        yield Result("tests", "pytest", run.why())
    skips = Counter(reason for outcome, reason in latest.values() if outcome == "skipped")
    for reason, count in skips.items():
        yield Result("tests", f"tests or files: {count}", f"skipped: {reason}")
    for test, (outcome, reason) in latest.items():
        if outcome in ("failed", "unfinished"):
            yield Result("tests", test, f"{FAILED}: {reason or outcome}")


def compare_weights(first: Path, second: Path) -> str:
    """Whether two files hold the same weights, as an outcome."""
    from safetensors.numpy import load_file

    weights, others = load_file(first), load_file(second)
    gaps = {name: abs(weight - others[name]).max() for name, weight in weights.items()}
    if unequal := [name for name, gap in gaps.items() if gap != 0]:
        return f"{FAILED}: {len(unequal)} tensors differ, by up to {max(gaps.values()):.2g}"
    return f"passed: the students' {len(gaps)} tensors are equal to the bit"


def resume(space: Workspace, device: str, deadline: float) -> Iterator[Result]:
    """The digits run from the shell: stopped by SIGTERM and resumed, and unbroken."""

    def distill(name: str, *overrides: str) -> Finished:
        variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "OMP_NUM_THREADS": "1"}
        command = "-m", "distill", *overrides, "trainer.progress=false"
        return space.python(f"resume-{name}", *command, deadline=deadline, **variables)

    callbacks = "experiments.gpu_check.callbacks"
    shared = [f"trainer.device={device}", "trainer.epochs=3", "baseline=false"]
    shared += [f"callbacks.deterministic._target_={callbacks}.Deterministic"]
    stop = (
        f"callbacks.stop._target_={callbacks}.Interrupt",
        f"callbacks.stop.step={_INTERRUPTED_STEP}",
    )
    with ThreadPoolExecutor(1) as pool:
        unbroken = pool.submit(distill, "unbroken", *shared, "output_dir=unbroken")
        stopped = distill("stopped", *shared, *stop, "output_dir=resumed")
        if stopped.status != 128 + signal.SIGTERM:
            yield Result("resume", "the run to interrupt", stopped.why())
            return
        runs = {"resumed": distill("resumed", "resume=resumed"), "unbroken": unbroken.result()}
    for name, run in runs.items():
        if run.status != 0:
            yield Result("resume", f"the {name} run", run.why())
            return
    outcome = compare_weights(*(space.root / name / "student.safetensors" for name in runs))
    yield Result("resume", f"SIGTERM at step {_INTERRUPTED_STEP}, against an unbroken run", outcome)


def benchmark(
    space: Workspace, name: str, *, device: str, compiles: bool, deadline: float
) -> Iterator[Result]:
    """The rows that one part of `make bench` prints before it ends or is stopped."""
    arguments = ["--only", name, "--device", device, "--compile" if compiles else "--no-compile"]
    arguments += ["--small", "--rounds=2"] if device == "cpu" else ["--rounds=6"]
    run = space.python(name, "-m", "experiments.benchmarks", *arguments, deadline=deadline)
    yield from from_table(name, run.stdout)
    if run.status != 0:
        yield Result(name, "the remaining rows", run.why())
