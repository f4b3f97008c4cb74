"""Watch the optimisers that train a student: count their steps, and catch a stale one."""

import gc
import warnings
import weakref
from functools import cache
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from distill.errors import StaleOptimizer

# Each term whose parameters no optimiser step has yet been seen to cover, with its student.
_unconfirmed: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()
# The counters whose programs have run for training since the student was last updated.
_waiting: weakref.WeakSet["StepCounter"] = weakref.WeakSet()
_WARN_AFTER_CALLS = 2000


class StepCounter:
    """Counts the updates of a student, so that schedules do not depend on accumulation."""

    def __init__(self, student: nn.Module) -> None:
        self.student = student
        self.step = 0
        self.total: int | None = None
        self._calls_at_zero = 0

    def tick(self) -> None:
        self.step += 1

    def note_call(self, scheduled: bool) -> None:
        """Note a training call, so that the student's next optimiser step is counted."""
        _install()
        _waiting.add(self)
        if scheduled and not self.step:
            self._calls_at_zero += 1
        if self._calls_at_zero == _WARN_AFTER_CALLS:
            message = "No optimiser has stepped, so the schedules stand still. Set merged.step."
            warnings.warn(message, stacklevel=7)


def _held(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


def _trains(optimizer: Optimizer, student: nn.Module) -> bool:
    return not _held(optimizer).isdisjoint(map(id, student.parameters()))


def _tick(optimizer: Optimizer, *_: Any) -> None:
    for counter in [counter for counter in _waiting if _trains(optimizer, counter.student)]:
        counter.tick()
        _waiting.discard(counter)


def _check(optimizer: Optimizer, *_: Any) -> None:
    for term, student in list(_unconfirmed.items()):
        due = {id(parameter) for parameter in term.parameters() if parameter.grad is not None}
        if not due or not _trains(optimizer, student):
            continue
        # A second optimiser for the adapters is fine, and may not have stepped yet.
        if missing := due - _held(optimizer):
            others = (x for x in gc.get_objects() if issubclass(type(x), Optimizer))
            if missing.difference(*map(_held, others)):
                raise StaleOptimizer(
                    f"No optimiser holds the parameters of the loss '{term.name}', so they would "
                    "never train. Build the optimiser from merged.parameters() after the last "
                    "add_loss, or freeze them with requires_grad_(False)."
                )
        del _unconfirmed[term]


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_check)
    register_optimizer_step_post_hook(_tick)


def expect_training(term: nn.Module, student: nn.Module) -> None:
    """Check `term` at the first step of an optimiser that trains `student`."""
    if next(term.parameters(), None) is not None:
        _install()
        _unconfirmed[term] = student
