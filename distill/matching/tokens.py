"""Whether two models read the same token ids, and whether their logits are over those tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from distill.adapters import is_padding
from distill.graph import Model, Op, Variable, distinct_tensors

# A smaller table holds token types or the like, and a head of that width is for classes.
_LEAST_VOCABULARY = 8


class Comparison(NamedTuple):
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
    """The rows of the embedding tables that the variable's own input is looked up in."""
    origin = variable.origin
    ops = (
        x for x in model.names.program.body.walk() if isinstance(x, Op) and x.name == "embedding"
    )
    pairs = (op.reads for op in ops if len(op.reads) == 2 and origin is not None)
    return [table.shape[0] for ids, table in pairs if ids.meaning.origin == origin]


def predicts_tokens(model: Model, variable: Variable) -> bool:
    if len(variable.shape) < 2:
        return False
    width, has_positions = variable.shape[variable.layout.features or -1], len(variable.shape) > 2
    return width >= _LEAST_VOCABULARY and any(
        rows == width or (has_positions and is_padding(rows, width))
        for rows in _tables(model, variable)
    )


def compare(models: tuple[Model, Model], variables: tuple[Variable, Variable]) -> Comparison:
    ours, theirs = map(source_of, models, variables)
    if ours is None or theirs is None or not all(map(_tables, models, variables)):
        return Comparison(False, False, False)
    ours, theirs = ours.cpu().long(), theirs.cpu().long()
    same = torch.equal(ours, theirs) or (ours.ndim == 2 and torch.equal(ours.T, theirs))
    return Comparison(True, not same, all(map(predicts_tokens, models, variables)))
