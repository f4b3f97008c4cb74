"""Worker processes that make batches ahead of the steps, and the choice of how many to start.

A `DataLoader` would need one set of workers for training and another for each validation, since
it serves one iterator at a time.
"""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import statistics
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from queue import SimpleQueue
from time import perf_counter
from types import FunctionType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from distill import trees
from distill.data.cores import cores_per_rank
from distill.data.spool import Spool

Step = TypeVar("Step")
# The arguments that a step is made from.
Request = tuple[Any, ...]

# Not the process's default, which is "spawn" in a rank that the launcher has started.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
# How long steps are made in this process, and timed, before workers are considered.
_TRIAL_SECONDS = 1.0
# A worker for each so many seconds that a step takes to make. A quicker step is not worth sending.
_SECONDS_A_WORKER = 0.003
_MOST_WORKERS = 16
# A terminal or a scheduler sends these to every process, and the trainer saves before it stops.
_TRAINERS_SIGNALS = {"SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# Their data sets and transforms keep no state outside themselves. A user's own code may.
_KNOWN_PACKAGES = frozenset(
    """distill torch torchvision timm transformers tokenizers datasets pyarrow numpy PIL builtins
    array collections copyreg enum functools pathlib""".split()
)


class _ForkCheck(pickle.Pickler):
    """A pickler that copies no data, and fails at whatever forked workers could not share."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, _GENERATORS):
            raise pickle.PicklingError("each worker would draw the same numbers")
        if isinstance(value, Tensor) and (not value.is_cpu or value.requires_grad):
            raise pickle.PicklingError("a worker has no device, and gives no gradients")
        code = value if isinstance(value, type | FunctionType) else type(value)
        if code.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            raise pickle.PicklingError("it may read through a global file, or change in the run")
        if isinstance(value, FunctionType):
            return tuple, (), [cell.cell_contents for cell in value.__closure__ or ()]
        return (
            (tuple, ()) if isinstance(value, type | Tensor | np.ndarray | Spool) else NotImplemented
        )


def _can_fork(make: Callable[..., object]) -> bool:
    """Whether forked workers would make the same steps as this process.

    What cannot be pickled, such as an open file with its one position, is taken not to be safe.
    """
    if _START_METHOD != "fork" or multiprocessing.current_process().daemon:
        return False  # a spawned worker would run a script that has no `__main__` guard again
    try:
        with open(os.devnull, "wb") as sink:
            _ForkCheck(sink, protocol=5, buffer_callback=lambda _: None).dump(make)
    except Exception:  # a user's object may raise anything
        return False
    return True


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _serve(make: Callable[..., object], pipe: Connection, dtype: torch.dtype, folder: str) -> None:
    """A worker's life: it answers each request with a step, or with a text of what went wrong."""
    gc.freeze()  # the parent's garbage may hold tensors on a device
    for kind in signal.Signals:
        if kind.name in _TRAINERS_SIGNALS:
            signal.signal(kind, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    torch.set_default_dtype(dtype)
    tempfile.tempdir = folder  # a worker is killed, and so cannot remove its sockets
    with suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            try:
                pipe.send(make(*request))
            except Exception as error:  # the parent makes the step again, and so raises it itself
                pipe.send(f"{type(error).__name__}: {error}")


def _pinned(step: Step) -> Step:
    pinned: Step = trees.map_tensors(lambda x: x.pin_memory() if x.is_cpu else x, step, 0)
    return pinned


def _ask(idle: "SimpleQueue[Connection]", request: Request, device: int | None) -> Any:
    """An idle worker's answer. With the index of a `device`, it is pinned for that."""
    pipe = idle.get()
    try:
        pipe.send(request)
        answer = pipe.recv()
        if device is None:
            return answer
        torch.accelerator.set_device_index(device)  # a new thread would open the first device
        return _pinned(answer)
    except (EOFError, ConnectionError):
        return "it ended, perhaps for lack of memory"
    except (OSError, RuntimeError) as error:
        return str(error)
    finally:
        idle.put(pipe)


class _Pool:
    """Running workers, and for each a thread that waits for its answers."""

    def __init__(self, make: Callable[..., object], count: int, pinned: bool) -> None:
        self.count, self._device = (
            count,
            torch.accelerator.current_device_index() if pinned else None,
        )
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._threads, undo = ThreadPoolExecutor(count), ExitStack()
        # This also runs on garbage collection, and at exit before Python waits for its children.
        self.stop = Finalize(self, undo.close, exitpriority=0)
        folder = undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        context: Any = multiprocessing.get_context(_START_METHOD)
        with ExitStack() as starting:
            # Hugging Face's tokenisers hang if they use their threads after a fork.
            name = "TOKENIZERS_PARALLELISM"
            if name in os.environ:
                starting.callback(os.environ.__setitem__, name, os.environ[name])
            starting.callback(os.environ.pop, name)
            os.environ[name] = "false"
            for _ in range(count):
                pipe, workers_end = context.Pipe()
                arguments = make, workers_end, torch.get_default_dtype(), folder
                process = context.Process(target=_serve, args=arguments, daemon=True)
                with workers_end:
                    process.start()
                undo.callback(process.join)
                undo.callback(process.kill)
                self._idle.put(pipe)
        undo.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    def submit(self, request: Request) -> Future[Any]:
        return self._threads.submit(_ask, self._idle, request, self._device)


class Loader(Generic[Step]):
    """Calls `make` for each request: in this process, or ahead of time in workers that persist.

    With `workers=None` it begins in this process, and starts workers once they are seen to pay.
    """

    def __init__(
        self,
        make: Callable[..., Step],
        workers: int | None,
        *,
        ranks: int,
        on_cpu: bool,
        pinned: bool,
    ) -> None:
        self._make, self._workers = make, workers
        self._ranks, self._on_cpu, self._pins = ranks, on_cpu, pinned
        self._pool: _Pool | None = None
        # How long each step of the present trial took to make, and all of them.
        self._durations: list[float] = []
        self._elapsed = 0.0

    @property
    def running(self) -> int:
        """How many workers are running."""
        return self._pool.count if self._pool else 0

    def close(self) -> None:
        """Stops the workers, until the next request."""
        if self._pool is not None:
            self._pool.stop()
            self._pool = None

    def pin(self, step: Step) -> Step:
        """A step in page-locked memory, if that is asked for."""
        return _pinned(step) if self._pins else step

    def _consider_workers(self, duration: float) -> None:
        self._durations.append(duration)
        self._elapsed += duration
        if self._elapsed < _TRIAL_SECONDS:
            return
        useful = int(statistics.median(self._durations) / _SECONDS_A_WORKER)
        self._durations, self._elapsed = [], 0.0
        # A step on the CPU needs its threads' cores, and their hyperthreads.
        busy = 2 * torch.get_num_threads() if self._on_cpu else 1
        count = min(useful, cores_per_rank(self._ranks) - busy, _MOST_WORKERS)
        if count > 0:
            self._workers = count if _can_fork(self._make) else 0

    def _made_here(self, request: Request) -> Step:
        start = perf_counter()
        step = self._make(*request)
        if self._workers is None:
            self._consider_workers(perf_counter() - start)
        return self.pin(step)

    def _give_up_workers(self, reason: str) -> None:
        self.close()
        self._workers = 0
        warnings.warn(
            f"A worker could not make a batch ({reason}). The run goes on without workers, with "
            "the same results. trainer.workers=0 does so from the start.",
            stacklevel=2,
        )

    def _started_pool(self) -> _Pool | None:
        if self._workers and self._pool is None:
            try:
                self._pool = _Pool(self._make, self._workers, self._pins)
            except (
                Exception
            ) as error:  # no process is to be had, or a user's object does not pickle
                self._give_up_workers(f"{type(error).__name__}: {error}")
        return self._pool

    def map(self, requests: Iterable[Request]) -> Generator[Step, None, None]:
        """The steps, in order. Several of these iterators may share the workers."""
        requests = iter(requests)
        ahead: deque[tuple[Request, _Pool, Future[Any]]] = deque()
        try:
            while True:
                if pool := self._started_pool():
                    more = islice(requests, max(pool.count + 2 - len(ahead), 0))
                    ahead.extend((request, pool, pool.submit(request)) for request in more)
                if ahead:
                    yield self._collected(*ahead.popleft())
                elif (request := next(requests, None)) is not None:
                    yield self._made_here(request)
                else:
                    return
        finally:
            for _, _, future in ahead:
                future.cancel()

    def _collected(self, request: Request, pool: _Pool, future: Future[Step | str]) -> Step:
        if pool is not self._pool:  # it has been stopped since
            return self._made_here(request)
        answer = future.result()
        if not isinstance(answer, str):
            return answer
        step = self._made_here(request)  # a fault of the data's is raised here, as without workers
        self._give_up_workers(answer.partition("\n")[0])
        return step
