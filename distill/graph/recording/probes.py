"""Read and write state that lives in no dict: generators, arrays, cells and context variables."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Probe:
    """State that is read and written through functions, indexed like a dict."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]

    def __getitem__(self, _: Any) -> Any:
        return self.read()

    def __setitem__(self, _: Any, value: Any) -> None:
        self.write(value)


def _numpy_generator(value: Any) -> Probe:
    holder = getattr(value, "bit_generator", None) or value._bit_generator
    states: dict[str, Any] = {}

    def read() -> str:
        state = holder.state
        states.setdefault(repr(state), state)
        return repr(state)

    return Probe(read, lambda text: setattr(holder, "state", states[text]))


def probe_for(value: Any) -> Probe | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Probe(value.getstate, value.setstate)
    if isinstance(value, (np.random.Generator, np.random.RandomState)):
        return _numpy_generator(value)
    if isinstance(value, torch.Generator):
        return Probe(
            lambda: bytes(value.get_state().numpy()),
            lambda data: value.set_state(torch.tensor(list(data), dtype=torch.uint8)),
        )
    if isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
        return Probe(
            value.tobytes,
            lambda data: np.copyto(value, np.frombuffer(data, value.dtype).reshape(value.shape)),
        )
    if isinstance(value, ContextVar):
        return Probe(partial(value.get, None), value.set)
    return None


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
