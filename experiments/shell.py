"""Run the `distill` command as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

Metrics = dict[str, dict[str, float]]


def run(folder: Path, *overrides: str, alone: bool = False) -> Metrics:
    """Run the command into a folder, and return its metrics.

    Unless it is `alone`, it gets one thread, so that several can share a machine.
    A run that the folder holds is resumed; if it is finished, it is only read.
    """
    arguments = [f"output_dir='{folder}'", *overrides]
    if (folder / "config.yaml").exists():
        arguments = [f"resume='{folder}'"]
    if not (folder / "report.html").exists():
        subprocess.run(
            [sys.executable, "-m", "distill", *arguments, "trainer.progress=false"],
            check=True,
            stdout=sys.stderr,
            env=os.environ | ({} if alone else {"OMP_NUM_THREADS": "1"}),
        )
    return json.loads((folder / "metrics.json").read_text())
