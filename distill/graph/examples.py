"""Record a student on the example in several ways, to learn its whole structure."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import nn

from distill import trees
from distill.graph import modes
from distill.graph.naming import draws
from distill.graph.program import Program, Value

_STEERED_RUNS = 8
# What a model raises for an example that does not suit its mode.
_EXAMPLE_ERRORS = ValueError, AssertionError, RuntimeError, TypeError


def first_run(model: nn.Module, record: Callable[[], Program]) -> Program:
    """Record the example in the model's own mode, or in eval mode if it does not suit that.

    Where the model drops layers at random, it is a run that has dropped none.
    """
    try:
        program = record()
    except (ValueError, AssertionError, RuntimeError) as error:
        # BatchNorm refuses to train on a batch of 1, and a detector without targets.
        try:
            with modes.in_mode(model, training=False):
                return _fullest_run(model, record, record())
        except (ValueError, AssertionError, RuntimeError):
            raise error from error.__cause__
    return _fullest_run(model, record, program)


def _weights_read(program: Program) -> set[int]:
    return {id(value.stored) for value in program.stored if isinstance(value.stored, nn.Parameter)}


def _output_parts(program: Program) -> list[tuple[object, ...]]:
    leaves = trees.named_leaves(program.calls[-1].output)
    return [path for path, leaf in leaves if isinstance(leaf, Value)]


@contextmanager
def _children_in_eval_mode(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for child in model.children():
            stack.enter_context(modes.in_mode(child, training=False))
        yield


def _attempts(model: nn.Module) -> Iterator[AbstractContextManager[None]]:
    """Ways to run without dropping a layer. Eval mode serves where no seed reaches the draws."""
    for number, seeds in enumerate(draws.extreme_seeds()[:_STEERED_RUNS]):
        yield draws.same_draws(model, seeds)
        if number == 1 and model.training:
            yield _children_in_eval_mode(model)
            yield modes.in_mode(model, training=False)


def _fullest_run(model: nn.Module, record: Callable[[], Program], first: Program) -> Program:
    """Of the runs that return what `first` does, the one that reads the most weights."""
    weights = {id(weight) for weight in model.parameters()}
    best, reached = first, _weights_read(first)
    if weights <= reached or not draws.may_draw_its_path(first):
        return first
    for number, attempt in enumerate(_attempts(model)):
        try:
            with attempt:
                program = record()
        except _EXAMPLE_ERRORS:
            continue
        read = _weights_read(program)
        reached |= read
        if len(read) > len(_weights_read(best)) and _output_parts(program) == _output_parts(first):
            best = program
        # After both extremes and eval mode, weights that no run has read are taken to be unused.
        if _weights_read(best) >= (reached if number >= 3 else weights):
            break
    return best


def other_runs(model: nn.Module, record: Callable[[], Program]) -> Iterator[Program]:
    """Record the example in train mode and in eval mode, where it suits them."""
    for training in (True, False):
        try:
            with modes.in_mode(model, training):
                program = _fullest_run(model, record, record())
        except _EXAMPLE_ERRORS:
            continue
        yield program
