"""The direction of a sequence where the example's ops do not show it, from further runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from distill import trees
from distill.arguments import Arguments
from distill.errors import DistillError
from distill.graph import Model, Names, Variable, distinct_tensors, frozen
from distill.merged.terms.rehearsing import rehearsal

# One step has no direction, and of two, a roll is a reversal.
_LEAST_STEPS = 3
_REPEATS = 4
_FAILURES = DistillError, RuntimeError, ValueError, IndexError, TypeError, AssertionError


def _short_axis(variable: Variable) -> int | None:
    layout = variable.layout
    if len(layout.axes) < 3 or layout.grid or not (variable.steps or len(layout.axes) == 3):
        return None
    axis = layout.positions[0]
    size = variable.shape[axis]
    return axis if size == 1 or (size < _LEAST_STEPS and layout.backwards) else None


def _longer_examples(model: Model, variable: Variable, axis: int) -> Iterator[Arguments]:
    """The example, repeated along each axis of the variable's input that may be time."""
    inputs = distinct_tensors(model.example)
    if variable.origin is None or variable.origin >= len(inputs):
        return
    source, framing = inputs[variable.origin], variable.framing(axis)
    is_strided = bool(variable.steps) or (framing is not None and framing.stride is not None)
    for index, size in sorted(enumerate(source.shape), key=lambda pair: pair[1]):
        # Token ids are only lengthened from very few, since a table of positions may end.
        may_be_time = size < _LEAST_STEPS or (is_strided and source.is_floating_point())
        if may_be_time and index != model.names.batch_axis:

            def repeated(tensor: Tensor, index: int = index, size: int = size) -> Tensor:
                has_axis = tensor.ndim > index and tensor.shape[index] == size
                return torch.cat([tensor] * _REPEATS, index) if has_axis else tensor

            yield trees.copy_tensors(model.example, repeated)


def _changed_positions(model: Model, variable: Variable, source: Tensor, *place: int) -> Tensor:
    """Which of a variable's positions change with one frame of an input: its axis and index."""
    shifted = source.detach().clone()
    shifted.select(*place).add_(1)
    changed = trees.copy_tensors(model.example, lambda x: shifted if x is source else x)
    taps, values = model.resolve([variable.name])[0], []
    for arguments in (model.example, changed):
        example = trees.copy_tensors(arguments, lambda x: x.detach().clone())
        with frozen(model.module), rehearsal(model.module):
            values.append(model.run_plainly(example, taps)[1][variable.name])
    differs: Tensor = (values[0] != values[1]).movedim(variable.layout.positions[0], 0)
    return differs.flatten(1).any(1)


def _depends_backwards(model: Model, variable: Variable) -> bool:
    """Whether an input's first frame reaches only late positions, or its last only early ones."""
    length = variable.shape[variable.layout.positions[0]]
    for source in distinct_tensors(model.example):
        has_frames = source.is_floating_point() and source.ndim > 1
        for axis in (
            index for index, size in enumerate(source.shape) if has_frames and size == length
        ):
            first = _changed_positions(model, variable, source, axis, 0)
            last = _changed_positions(model, variable, source, axis, length - 1)
            if (first[-1] and not first[0] and last[0]) or (last[0] and not last[-1] and first[-1]):
                return True
    return False


def with_direction(model: Model, variable: Variable) -> Variable:
    """The variable, with the order that its recorded ops could not tell.

    That is so if it is too short, or if its input comes through NumPy, TorchScript or the like.
    """
    if (axis := _short_axis(variable)) is not None:
        return _as_on_a_longer_example(model, variable, axis)
    is_sequence = len(variable.shape) == 3 and variable.layout.features is not None
    if is_sequence and variable.value is not None and variable.origin is None:
        with suppress(*_FAILURES):
            backwards = _depends_backwards(model, variable)
            return replace(variable, layout=replace(variable.layout, backwards=backwards))
    return variable


def _as_on_a_longer_example(model: Model, variable: Variable, axis: int) -> Variable:
    for example in _longer_examples(model, variable, axis):
        try:
            with frozen(model.module):
                names = Names(model.module, model.role, model.record(example))
            names.inputs = distinct_tensors(example)
            longer = names.variable(variable.name)
        except _FAILURES:
            continue  # that axis was not time
        if longer is not None and longer.shape[axis:][:1] > variable.shape[axis:][:1]:
            backwards, shuffled = longer.layout.backwards, longer.layout.shuffled
            layout = replace(variable.layout, backwards=backwards, shuffled=shuffled)
            return replace(variable, layout=layout)
    return variable
