"""Run the `distill` command as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

Metrics = dict[str, dict[str, float]]


def run(folder: Path, *overrides: str) -> Metrics:
    """One run on one thread, so that several can share a machine."""
    command = [sys.executable, "-m", "distill", f"output_dir='{folder}'", *overrides]
    subprocess.run(
        [*command, "trainer.progress=false"],
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    return json.loads((folder / "metrics.json").read_text())
