"""Random draws made repeatable, so that models of different widths take the same path."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill.graph import attributes, modes, operators
from distill.graph.ops import recurrent
from distill.graph.program import Op, Program, Value
from distill.graph.recording.c_objects import GENERATORS

# Where a function takes its rate of dropout.
_DROPOUT = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}
# The draws that `PinnedDraws` replaces by an end of their range, and those that it leaves.
PINNED_DRAWS = frozenset("rand randn rand_like randn_like bernoulli normal uniform".split())
_SEEDED = frozenset("randint randint_like randperm multinomial poisson random".split())
# The ends of the unit interval. Both lie strictly inside it, in bfloat16 too.
_LOW, _HIGH = 2**-12, 1 - 2**-8
# Later draws of single numbers are real ones, so that a loop that waits for one ends.
_MAX_PINNED_NUMBERS = 1000


def _without_dropout(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    place = (1, "p") if "dropout" in name else _DROPOUT.get(name)
    if name in recurrent.RNN_KERNELS:
        place = 5 if isinstance(args[3], bool) else 6, "dropout"
    if place is not None and place[0] < len(args):
        args = (*args[: place[0]], 0.0, *args[place[0] + 1 :])
    elif place is not None and place[1] in kwargs:
        kwargs = kwargs | {place[1]: 0.0}
    return args, kwargs


class PinnedDraws(TorchFunctionMode):
    """A function mode that turns dropout off, and pins each draw to an end of its range.

    That is the top, or for an odd seed the bottom.

    A seed alone would not do: the numbers that it gives follow a tensor's shape.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._is_high, self._numbers_drawn = seed % 2 == 0, 0

    def _end_of_range(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
        if name == "bernoulli":
            return float(self._is_high)
        if name in ("randn", "randn_like", "normal"):
            return 1.0 if self._is_high else -1.0
        share = _HIGH if self._is_high else _LOW
        if name != "uniform":
            return share
        bounds = dict(zip(("from", "to"), args[1:], strict=False)) | kwargs
        low, high = float(bounds.get("from", 0)), float(bounds.get("to", 1))
        return low + share * (high - low)

    def call(self, name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the op `func`, whose variable name is `name`."""
        args, kwargs = _without_dropout(name, args, kwargs)
        if name not in PINNED_DRAWS:
            return func(*args, **kwargs)
        before = modes.RandomState()
        drawn: Tensor = func(*args, **kwargs)
        if drawn.numel() == 1:
            self._numbers_drawn += 1
            if self._numbers_drawn > _MAX_PINNED_NUMBERS:
                return drawn
        before.restore()
        with torch.no_grad():
            return drawn.fill_(self._end_of_range(name, args, kwargs))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = operators.variable_name(operators.raw_name(func))
        return self.call(name, func, *args, **(kwargs or {}))


def generators_of(model: nn.Module) -> list[Any]:
    """The random generators that the model's modules hold."""
    return [x for x in attributes.attribute_values(model).values() if isinstance(x, GENERATORS)]


@contextmanager
def seeded_draws(seed: int, generators: Sequence[Any] = ()) -> Iterator[None]:
    """Seed the default generators for a while, and the `generators` of a model's copy for good."""
    generator: Any
    with modes.preserved_random_state():
        for generator in (random, np.random, *modes.default_generators(), *generators):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed)
        yield


def python_random_state(generators: Sequence[Any]) -> list[Any]:
    """A value that changes with each draw from Python's or NumPy's generators, or from these."""
    states: list[Any] = []
    for generator in (random, np.random, *generators):
        if isinstance(generator, np.random.Generator):
            states.append(repr(generator.bit_generator.state))
        elif hasattr(generator, "getstate"):
            states.append(generator.getstate())
        elif not isinstance(generator, torch.Generator):
            _, key, *position = generator.get_state()
            states.append((key.tobytes(), position))
    return states


def draws_read_by_python(program: Program) -> set[str]:
    """The names of the draws whose values reach the model's Python, and so may steer it."""
    sources: dict[Value, set[str]] = {}
    read: set[str] = set()
    for op in (step for step in program.body.walk() if isinstance(step, Op)):
        draws = {op.name} & (PINNED_DRAWS | _SEEDED)
        draws.update(*(sources.get(value, ()) for value in op.reads))
        if draws:
            sources.update(dict.fromkeys(op.results, draws))
            if not op.results and not op.writes and not operators.reads_a_size(op.target):
                read |= draws
    return read
