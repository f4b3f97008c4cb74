"""Find what a model returns, logits or plain values, and what its head takes."""

from dataclasses import dataclass
from typing import Literal

from distill.batch import MAIN_OUTPUTS
from distill.graph import OUTPUT, Op, Value, Variable
from distill.matching.flow import CARRIES, Dataflow, data_of, is_recurrent, is_weighted

_MAIN = (OUTPUT, *(f"{OUTPUT}[{key}]" for key in MAIN_OUTPUTS))
_MASKING = frozenset({"masked_fill", "where"})
# What may stand between a head and its logits: biases, scales, masks, pooling and upsampling.
_KEEPS_LOGITS = (CARRIES | _MASKING).union(
    "add mul div getitem split chunk unbind interpolate mean adaptive_avg_pool2d stack cat".split()
)


@dataclass(frozen=True)
class Ending:
    """One tensor that a model returns."""

    # The output; or, where the model ends in a softmax or a sigmoid, what goes into that.
    variable: Variable
    # "masked" logits may rule classes out, with minus infinity or the like.
    kind: Literal["logits", "masked", "sigmoid", "values"]
    head: Op | None
    # What its head takes.
    features: Variable | None


def _layer(flow: Dataflow, value: Value | None) -> Op | None:
    op = flow.producer(value)
    return op if op is not None and is_weighted(op) and not is_recurrent(op) else None


def _head(flow: Dataflow, value: Value | None) -> tuple[Op | None, bool]:
    """The layer whose result `value` is, give or take a bias or a shape; and if it is masked."""
    masked = False
    while (op := flow.producer(value)) is not None and not is_weighted(op):
        data = [x for x in op.reads if x.meaning.origin is not None and x.dtype.is_floating_point]
        if op.name == "add" and len(data) == 2:  # two heads; a residual sum has but one
            first, second = (_layer(flow, summand) for summand in data)
            return min(first, second, key=flow.ops.index) if first and second else None, masked
        before = flow.producer(data_of(op))
        soft_cap = op.name == "tanh" and before is not None and before.name == "div"
        if not data or (op.name not in _KEEPS_LOGITS and not soft_cap):
            return None, masked
        value, masked = data[0], masked or op.name in _MASKING
    return _layer(flow, value), masked


def _ending(flow: Dataflow, variable: Variable) -> Ending:
    last = flow.producer(variable.value)
    activation = last.name if last and last.name in ("softmax", "log_softmax", "sigmoid") else None
    inner = flow.name_of(data_of(last)) if last and activation else None
    head, masked = _head(flow, (inner or variable).value)
    features = flow.before_dropout(data_of(head)) if head else None
    if inner is None and head is None:
        return Ending(variable, "values", None, None)
    if inner is not None and activation == "sigmoid":
        return Ending(inner, "sigmoid", head, features)
    return Ending(inner or variable, "masked" if masked else "logits", head, features)


def find_endings(flow: Dataflow) -> dict[str, Ending]:
    """Each output's ending by its name, the main one first. Nested parts are left out."""
    outputs = {x.name: x for x in flow.outputs() if x.name.count("[") < 2}
    order = dict.fromkeys([*filter(outputs.__contains__, _MAIN), *outputs])
    return {name: _ending(flow, outputs[name]) for name in order}
