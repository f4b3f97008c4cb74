"""`trainer.devices=N`: start one process a device on this machine, and stop them together."""

import copy
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FrameType
from typing import Any

from joblib import cpu_count  # type: ignore[import-untyped]
from tqdm import tqdm

from distill.errors import DistillError, Interrupted, TrainingError


def _end_with_parent() -> None:
    """Exit when the launcher does, so that no rank writes to the run's folder after `kill -9`."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _run_rank(function: Callable[[], Any], environment: dict[str, str], sender: Connection) -> None:
    os.environ.update(environment)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leak
    watcher = threading.Thread(target=_end_with_parent, daemon=True)
    watcher.start()
    try:
        outcome = function()
    except DistillError as error:
        outcome = copy.copy(error)  # without its traceback, which holds the whole run
    gc.collect()  # so that temporary files go
    sender.send(outcome)
    # The launcher ends all ranks together, so that none leaves another in mid-exchange.
    watcher.join()


def launch(function: Callable[[], Any], count: int) -> Any:
    """Call `function` in `count` processes. Returns rank 0's result, or raises the first error."""
    context, ranks = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store").as_uri()
        threads = os.environ.get("OMP_NUM_THREADS", str(max(cpu_count() // count, 1)))
        shared = {"WORLD_SIZE": str(count), "DISTILL_RENDEZVOUS": store, "OMP_NUM_THREADS": threads}
        for rank in map(str, range(count)):
            receiver, sender = context.Pipe(duplex=False)
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks[receiver] = process = context.Process(
                target=_run_rank, args=(function, environment, sender)
            )
            process.start()
            sender.close()
            stack.callback(process.join)
            stack.callback(process.kill)

        def forward_signal(number: int, _: FrameType | None) -> None:
            for process in ranks.values():
                if process.pid is not None and process.is_alive():
                    os.kill(process.pid, number)

        for kind in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, kind, signal.signal(kind, forward_signal))
        results: dict[Connection, Any] = {}
        while waiting := [pipe for pipe in ranks if pipe not in results]:
            ready = wait(waiting)
            for pipe in (pipe for pipe in waiting if pipe in ready):
                try:
                    results[pipe] = outcome = pipe.recv()
                except EOFError:
                    number = list(ranks).index(pipe)
                    raise TrainingError(
                        f"Rank {number} ended without a result, so the others were stopped."
                    ) from None
                if isinstance(outcome, DistillError) and not isinstance(outcome, Interrupted):
                    raise outcome
        first = results[next(iter(ranks))]
    if isinstance(first, Interrupted):
        raise first
    return first
