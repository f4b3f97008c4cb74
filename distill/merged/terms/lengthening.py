"""The direction of a sequence that is too short on the example to show it."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from distill.errors import DistillError
from distill.graph import modes, trees
from distill.graph.arguments import Arguments
from distill.graph.model import Model
from distill.graph.naming.names import Names, Variable
from distill.graph.recording.record import distinct_tensors

# One step has no direction, and of two, a roll is a reversal.
_LEAST_STEPS = 3
_REPEATS = 4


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


def with_direction(model: Model, variable: Variable) -> Variable:
    """The variable; if it is that short, with the order that it has on a longer example."""
    axis = _short_axis(variable)
    if axis is None:
        return variable
    for example in _longer_examples(model, variable, axis):
        try:
            with modes.frozen(model.module):
                names = Names(model.module, model.role, model.record(example))
            names.inputs = distinct_tensors(example)
            longer = names.variable(variable.name)
        except (DistillError, RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            continue  # that axis was not time
        if longer is not None and longer.shape[axis:][:1] > variable.shape[axis:][:1]:
            backwards, shuffled = longer.layout.backwards, longer.layout.shuffled
            layout = replace(variable.layout, backwards=backwards, shuffled=shuffled)
            return replace(variable, layout=layout)
    return variable
