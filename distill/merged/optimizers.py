"""Catch an optimiser that trains the student but was built without an adapter."""

import gc
import weakref
from functools import cache
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distill.errors import StaleOptimizer
from distill.merged.terms import Term

# Each term whose parameters no optimiser step has yet been seen to cover, with its student.
_unconfirmed: weakref.WeakKeyDictionary[Term, nn.Module] = weakref.WeakKeyDictionary()


def _held(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


def _check(optimizer: Optimizer, *_: Any) -> None:
    for term, student in list(_unconfirmed.items()):
        due = {id(parameter) for parameter in term.parameters() if parameter.grad is not None}
        if not due or _held(optimizer).isdisjoint(map(id, student.parameters())):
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


def expect_training(term: Term, student: nn.Module) -> None:
    """Check `term` at the first step of an optimiser that trains `student`."""
    if next(term.parameters(), None) is not None:
        _install()
        _unconfirmed[term] = student
