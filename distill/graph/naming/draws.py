"""Steer a model's random draws, so that one run passes through the layers that it may drop."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from distill.graph import hooks, modes, operators
from distill.graph.program import Op, Program, Value

_SEEDS_SEARCHED = 128
_DRAWING_NAMES = frozenset(
    name
    for source in (random.Random, np.random.RandomState, np.random.Generator)
    for name in dir(source)
    if not name.startswith("_")
)


class Seeds(NamedTuple):
    """A seed for each library's default generator."""

    torch: int
    numpy: int
    python: int


def _by_first_draw(draw: Callable[[int], float]) -> list[int]:
    return sorted(range(_SEEDS_SEARCHED), key=draw)


@cache
def extreme_seeds() -> list[Seeds]:
    """Seeds whose first uniform draws are in turn near 1 and near 0.

    One of the two keeps a layer, whether its test is `draw < drop` or `draw < survive`.
    """
    orders = zip(
        _by_first_draw(_torch_draw),
        _by_first_draw(lambda seed: np.random.RandomState(seed).random_sample()),
        _by_first_draw(lambda seed: random.Random(seed).random()),
        strict=True,
    )
    rising = [Seeds(*seeds) for seeds in orders]
    return [seeds for pair in zip(reversed(rising), rising, strict=True) for seeds in pair]


def _torch_draw(seed: int) -> float:
    generator = torch.Generator().manual_seed(seed)
    return float(torch.rand((), generator=generator, device="cpu"))


def _restart(seeds: Seeds) -> None:
    # `torch.manual_seed` would also queue a seed for a GPU that is not yet in use.
    for generator in modes.default_generators():
        generator.manual_seed(seeds.torch)
    np.random.seed(seeds.numpy)
    random.seed(seeds.python)


@contextmanager
def same_draws(model: nn.Module, seeds: Seeds) -> Iterator[None]:
    """Restart the default generators around each module, so that every layer meets one draw."""
    passed: set[tuple[nn.Module, str]] = set()

    def restart(place: tuple[nn.Module, str], _: Any) -> None:
        if place not in passed:  # once only, or a loop that a draw ends would never end
            passed.add(place)
            _restart(seeds)

    with modes.preserved_random_state(), ExitStack() as stack:
        for module in modes.all_modules(model)[1:]:
            hooks.before_call(stack, module, partial(restart, (module, "input")))
            hooks.after_call(stack, module, partial(restart, (module, "output")))
        _restart(seeds)
        yield


def may_draw_its_path(program: Program) -> bool:
    """Whether a random draw may have chosen which ops ran.

    Python's and NumPy's draws are no ops. They change a generator's state, which is an obstacle,
    and the model's code names the function that makes them.
    """
    if program.obstacle is not None and not _DRAWING_NAMES.isdisjoint(program.names_read):
        return True
    drawn: set[Value] = set()
    for op in program.body.walk():
        # Dropout and noise that a layer takes are part of the activations, and choose no path.
        if not isinstance(op, Op) or "dropout" in op.name:
            continue
        if any(isinstance(value.stored, nn.Parameter) for value in op.reads):
            continue
        if op.random or not drawn.isdisjoint(op.reads):
            if op.guard is not None and not operators.reads_a_size(op.target):
                return True
            drawn.update(op.results, op.reads[:1] if op.writes else ())
    return False
