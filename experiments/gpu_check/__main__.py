"""Runs the CUDA tests, a resumed shell run and the benchmarks, and writes one table of results.

It needs no network and installs nothing: it works in a temporary copy of the checkout.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from experiments.gpu_check import parts
from experiments.gpu_check.results import FAILED, Result, markdown
from experiments.gpu_check.workspace import Workspace

# The most telling come first, in case time runs out. The last and slowest gets all that is left.
BENCHMARKS = "vision text language recurrent vit decoder tiny whisper sentences".split()
PARTS = ["tests", "resume", *BENCHMARKS]
# The tests and the shell run share the machine, since neither is timed. Benchmarks run alone.
_CHECKS_SHARE = 0.4
_SECONDS_TO_CLEAN_UP = 20


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at small sizes")
    add("--output", type=Path, default=Path("runs/gpu-check.md"), help="a .log goes beside it")
    add("--wheels", type=Path, help="a folder of wheels to import from; see `make gpu-wheels`")
    add("--seconds", type=float, default=470, help="the limit for all parts together")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--compile", action="store_true", help="add the compiled sides; pick a few parts for it")
    options = parser.parse_args()
    if options.wheels is not None and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels. `make gpu-wheels` downloads them.")
    names = [x.name.split("-")[0] for x in options.wheels.glob("*.whl")] if options.wheels else []
    if twice := sorted({name for name in names if names.count(name) > 1}):
        parser.error(f"{options.wheels} holds several versions of {', '.join(twice)}. Keep one.")
    if options.output.is_dir() or options.output.suffix == ".log":
        parser.error(f"--output is a Markdown file, such as {options.output.parent}/gpu-check.md.")
    if options.seconds <= _SECONDS_TO_CLEAN_UP:
        parser.error(f"--seconds must be over {_SECONDS_TO_CLEAN_UP}.")
    return options


def _guarded(name: str, part: Callable[[], Iterator[Result]]) -> list[Result]:
    """A part's results, with its time. An error in one part does not end the others."""
    results, start = [], time.monotonic()
    try:
        results.extend(part())
    except Exception as error:
        results.append(Result(name, "", f"{FAILED}: {type(error).__name__}: {error}"))
    return [*results, Result(name, "took", f"{time.monotonic() - start:.0f} s")]


def _results(space: Workspace, options: argparse.Namespace, end: float) -> Iterator[list[Result]]:
    """Each part's results, as it ends."""
    machine = parts.machine(space, options.device, end)
    yield [machine]
    if machine.is_failure:
        return
    benchmarks = [name for name in BENCHMARKS if name in options.only]
    checks = {"resume": partial(parts.resume, device=options.device), "tests": parts.tests}
    now = time.monotonic()
    deadline = now + _CHECKS_SHARE * (end - now) if benchmarks else end
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(_guarded, name, partial(check, space, deadline=deadline))
            for name, check in checks.items()
            if name in options.only
        ]
        try:
            yield from (job.result() for job in jobs)
        finally:
            space.kill_running()
    for index, name in enumerate(benchmarks):
        now = time.monotonic()
        # Up to three fair shares of what is left: most parts need less than one.
        deadline = now + (end - now) * min(1, 3 / (len(benchmarks) - index))
        settings = {"device": options.device, "compiles": options.compile, "deadline": deadline}
        yield _guarded(name, partial(parts.benchmark, space, name, **settings))


def main() -> None:
    options = _options()
    end = time.monotonic() + options.seconds - _SECONDS_TO_CLEAN_UP
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        space = Workspace(Path(folder), options.wheels)
        try:
            for new in _results(space, options, end):
                results += new
                options.output.write_text(markdown(results), "utf-8")
                print(*(result.row() for result in new), sep="\n", flush=True)
        except KeyboardInterrupt:
            results.append(Result("all later parts", "", f"{FAILED}: interrupted"))
            options.output.write_text(markdown(results), "utf-8")
        finally:
            with options.output.with_suffix(".log").open("wb") as whole:
                for path in sorted(space.logs.iterdir()):
                    whole.write(f"\n===== {path.name}\n".encode())
                    with path.open("rb") as log:
                        shutil.copyfileobj(log, whole)
    failures = sum(result.is_failure for result in results)
    print(f"\n{failures} failed. Wrote {options.output} and {options.output.with_suffix('.log')}.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
