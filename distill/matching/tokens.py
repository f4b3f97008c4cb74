"""Tell whether two models read the same token ids, and whether they predict those tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from distill.adapters import is_padding
from distill.graph import Model, Op, Variable, distinct_tensors

# A smaller table holds token types or the like, and a head of that width is for classes.
_LEAST_VOCABULARY = 8


class TokenComparison(NamedTuple):
    """How a student's variable and a teacher's relate to their models' token ids."""

    # Both variables come from token ids, and those are not the same on the example.
    both: bool
    differ: bool
    # Both have an entry for each token of their model's vocabulary.
    predicted: bool


def source_of(model: Model, variable: Variable) -> Tensor | None:
    """The example's input that a variable's positions come from."""
    origin = variable.origin
    inputs = distinct_tensors(model.example)
    return None if origin is None or origin >= len(inputs) else inputs[origin]


def _tables(model: Model, variable: Variable) -> list[int]:
    """The rows of the embedding tables that the variable's input is looked up in."""
    origin = variable.origin
    steps = model.names.program.body.walk()
    ops = (step for step in steps if isinstance(step, Op) and step.name == "embedding")
    pairs = (op.reads for op in ops if len(op.reads) == 2 and origin is not None)
    return [table.shape[0] for ids, table in pairs if ids.meaning.origin == origin]


def predicts_tokens(model: Model, variable: Variable) -> bool:
    """Whether the variable has an entry for each token of the model's vocabulary."""
    if len(variable.shape) < 2:
        return False
    width, has_positions = variable.shape[variable.layout.features or -1], len(variable.shape) > 2
    return width >= _LEAST_VOCABULARY and any(
        rows == width or (has_positions and is_padding(rows, width))
        for rows in _tables(model, variable)
    )


def compare(models: tuple[Model, Model], variables: tuple[Variable, Variable]) -> TokenComparison:
    student, teacher = map(source_of, models, variables)
    if student is None or teacher is None or not all(map(_tables, models, variables)):
        return TokenComparison(both=False, differ=False, predicted=False)
    student, teacher = student.cpu().long(), teacher.cpu().long()
    same = torch.equal(student, teacher) or (student.ndim == 2 and torch.equal(student.T, teacher))
    predicted = all(map(predicts_tokens, models, variables))
    return TokenComparison(both=True, differ=not same, predicted=predicted)
