"""The runs of the example that a student's structure is read from."""

from collections.abc import Callable, Iterator

from torch import nn

from distill.graph import modes
from distill.graph.program import Program


def first_run(model: nn.Module, record: Callable[[], Program]) -> Program:
    """The example in the model's own mode, or in eval mode if it does not suit that."""
    try:
        return record()
    except (ValueError, AssertionError, RuntimeError) as error:
        # BatchNorm refuses to train on a batch of 1, and a detector without targets.
        try:
            with modes.in_mode(model, training=False):
                return record()
        except (ValueError, AssertionError, RuntimeError):
            raise error from error.__cause__


def other_runs(model: nn.Module, record: Callable[[], Program]) -> Iterator[Program]:
    """The example in train mode and in eval mode, where it suits them."""
    for training in (True, False):
        try:
            with modes.in_mode(model, training):
                program = record()
        except (ValueError, AssertionError, RuntimeError, TypeError):
            continue
        yield program
