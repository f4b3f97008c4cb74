"""A temporary copy of the checkout, in which Python runs against a deadline."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from experiments.gpu_check.results import FAILED

_CHECKOUT = Path(__file__).parents[2]
_COPIED = "distill", "conf", "experiments", "tests", "docs"
_SECONDS_TO_STOP = 5
_MISSING = re.compile(r"ModuleNotFoundError: No module named '(?!distill|experiments|tests)(\w+)")


def missing_package(error: str) -> str | None:
    """The package, other than ours, that an error says is not there."""
    match = _MISSING.search(error)
    return match[1] if match else None


@dataclass
class Finished:
    """A process that has ended. Its status is None if it ran out of time."""

    status: int | None
    stdout: str
    stderr: str

    def why(self) -> str:
        """The outcome of a process that did not end as it should."""
        if self.status is None:
            return f"{FAILED}: ran out of its share of the time"
        lines = self.stderr.strip().splitlines() or [""]
        last = next((line for line in reversed(lines) if re.match(r"[\w.]+: ", line)), lines[-1])
        if package := missing_package(last):
            return f"skipped: needs {package}"
        return f"{FAILED} with status {self.status}: {last}"


class Workspace:
    """The checkout, laid out as it is when installed, with any wheels unpacked beside it."""

    def __init__(self, folder: Path, wheels: Path | None = None) -> None:
        self.root, self.logs = folder / "checkout", folder / "logs"
        self.logs.mkdir()
        skipped = shutil.ignore_patterns("__pycache__", "conf")
        for name in _COPIED:
            shutil.copytree(_CHECKOUT / name, self.root / name, ignore=skipped)
        for name in ("pyproject.toml", "setup.cfg", "README.md"):
            shutil.copy(_CHECKOUT / name, self.root)
        shutil.copytree(self.root / "conf", self.root / "distill/conf")
        for wheel in wheels.glob("*.whl") if wheels else ():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder / "wheels")
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [self.root, folder / "wheels", *map(os.path.abspath, filter(None, inherited))]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        self._running: set[subprocess.Popen[bytes]] = set()

    def python(self, name: str, *arguments: str, deadline: float, **variables: str) -> Finished:
        """Run Python with more environment `variables`. The deadline stops it and its children."""
        if time.monotonic() >= deadline:
            return Finished(None, "", "")
        paths = self.logs / f"{name}.stdout", self.logs / f"{name}.stderr"
        with paths[0].open("wb") as stdout, paths[1].open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.root,
                env=self._environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )
        self._running.add(process)
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            status = None
            _signal_group(process, signal.SIGINT)  # so that it says where it was
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
        finally:
            _signal_group(process, signal.SIGKILL)
            self._running.discard(process)
        return Finished(status, *(path.read_text("utf-8", "replace") for path in paths))

    def kill_running(self) -> None:
        """Kill the processes that other threads are waiting for."""
        for process in list(self._running):
            _signal_group(process, signal.SIGKILL)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
