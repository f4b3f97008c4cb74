"""Find the first variable of a model that is NaN or infinite."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from distill import trees
from distill.arguments import Arguments
from distill.graph import sites
from distill.graph.describe import describe_value
from distill.graph.model import Model
from distill.graph.program import Op
from distill.graph.recording.tracker import is_ordinary


def _fault(tensors: Sequence[Tensor]) -> str | None:
    """The worst that the tensors hold, "NaN" or "infinite"; None if they are finite."""
    floats = [x.detach() for x in tensors if x.is_floating_point() and is_ordinary(x)]
    if any(x.isnan().any() for x in floats):
        return "NaN"
    return "infinite" if any(x.isinf().any() for x in floats) else None


def first_non_finite(model: Model, arguments: Arguments, prefix: str) -> str | None:
    """A sentence on the first op to give NaN or infinity. None if no op does.

    It runs the model once more, leaving no trace. An infinity that an op is given is a mask.
    """
    reports: list[str] = []
    turns = Counter[str]()

    def inspect(op: Op, operands: Sequence[Any]) -> Callable[[Any], None]:
        faults_before = [_fault([x]) for x in operands if isinstance(x, Tensor)]
        is_infinite = (isinstance(x, float) and math.isinf(x) for x in operands)
        is_mask = "infinite" in faults_before or any(is_infinite)
        name = f"{op.scope}/{op.name}"
        turn, turns[name] = turns[name], turns[name] + 1

        def look(result: Any) -> None:
            fault = None if reports or "empty" in op.name else _fault(trees.tensors_in(result, 0))
            if fault == "NaN" or (fault and not is_mask):
                variable = name if model.names.has_run(name) or not op.scope else op.scope
                text = f"'{prefix}{variable}' {describe_value(result)} is the first to be {fault}"
                if turn:
                    text += f", in its call {turn}"
                text += f". It comes from {op.name} at {sites.source_location(op.site)}"
                pairs = zip(op.reads, faults_before, strict=False)
                if spoilt := [value.name or "an input" for value, was in pairs if was == "NaN"]:
                    text += f", which is given NaN in {spoilt[0]}"
                reports.append(text)

        return look

    with model.running_mode():
        model.record(arguments, inspector=inspect)
    return next(iter(reports), None)
