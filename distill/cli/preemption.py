"""A SLURM job that is pre-empted, or runs out of time, saves itself and later goes on."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from distill.errors import Interrupted

# SLURM may send SIGTERM before the signal to requeue on, and kills the job this much later.
_GRACE_SECONDS = 30


def is_requeued(folder: str) -> bool:
    """Whether SLURM has started this job again, and its first try began a run in `folder`."""
    has_restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return has_restarted and Path(folder, "config.yaml").expanduser().is_file()


@contextmanager
def saving_before_requeue() -> Iterator[None]:
    """Under submitit, hold its signal back until the run has saved. It then requeues the job."""
    if "SUBMITIT_EXECUTOR" not in os.environ:
        yield
        return
    kind = signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]
    requeue, idle_handler = signal.getsignal(kind), signal.getsignal(signal.SIGTERM)
    received = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal received
        if signal.getsignal(signal.SIGTERM) is not idle_handler:  # the run will save and stop
            received = True
            signal.raise_signal(signal.SIGTERM)
        elif callable(requeue):
            requeue(number, frame)

    signal.signal(kind, stop)
    try:
        yield
    except Interrupted as error:
        if error.signal == signal.SIGTERM and not received:
            time.sleep(_GRACE_SECONDS)
        raise
    finally:
        signal.signal(kind, requeue)
        if received:
            signal.raise_signal(kind)
