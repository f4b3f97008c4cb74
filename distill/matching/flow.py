"""One model's recorded dataflow, as far as matching needs it."""

from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from distill.graph import (
    CONVOLUTION,
    OUTPUT,
    PRODUCTS,
    RESHAPES,
    RNN_KERNELS,
    Model,
    Op,
    Value,
    Variable,
    values_in,
)
from distill.layout import UNKNOWN

# Ops that change how values are laid out or stored, and hardly what they are.
CARRIES = RESHAPES | frozenset(
    """dropout dropout1d dropout2d flatten unflatten squeeze unsqueeze permute transpose movedim
    contiguous clone to float type_as""".split()
)
# An op is the dearest to tap.
_KINDS = {"module": 0, "input": 1, "op": 2}


def is_weighted(op: Op) -> bool:
    """Whether it is a layer: a convolution, or a product with weights."""
    if op.name == "linear" or op.name in PRODUCTS or CONVOLUTION.fullmatch(op.name):
        return len(op.reads) > 1 and op.reads[-1].meaning.origin is None
    return is_recurrent(op)


def is_recurrent(op: Op) -> bool:
    return op.name in RNN_KERNELS or op.name.endswith("_cell")


def data_of(op: Op) -> Value | None:
    """The first operand that comes from the model's inputs."""
    return next((value for value in op.reads if value.meaning.origin is not None), None)


def depth_of(variable: Variable) -> int:
    """How many modules deep it is made."""
    depth, call = 0, variable.call
    while call is not None and call.parent is not None:
        depth, call = depth + 1, call.parent
    return depth


class Dataflow:
    """A model's recorded ops in order, with the variables that they make."""

    def __init__(self, model: Model) -> None:
        self.model = model
        program = model.names.program
        self.ops = [step for step in program.body.walk() if isinstance(step, Op)]
        self.made_at = {
            value: index for index, op in enumerate(self.ops) for value in (*op.results, *op.layers)
        }
        self.variables = list(self._listed())
        self._named: dict[Value, list[Variable]] = defaultdict(list)
        for variable in self.variables:
            if variable.value is not None and not self.is_stacked(variable):
                self._named[variable.value].append(variable)

    def _listed(self) -> Iterable[Variable]:
        """The floating variables of the example's run that its inputs reach."""
        for variable in self.model.names.variables().values():
            value, call = variable.value, variable.call
            if value is None or call is None or call.speculative or value not in self.made_at:
                continue
            in_order = not variable.layout.shuffled or call.key == OUTPUT
            follows_input = value.meaning.origin is not None and in_order
            if value.dtype.is_floating_point and follows_input and value.shape:
                yield variable

    @staticmethod
    def is_stacked(variable: Variable) -> bool:
        """Whether the variable stacks the steps of a loop."""
        value, call = variable.value, variable.call
        return bool(value and call and call.looped and len(variable.shape) > len(value.shape))

    def time(self, variable: Variable) -> int:
        """The position of the op that makes the variable."""
        return self.made_at[variable.value] if variable.value is not None else -1

    def producer(self, value: Value | None) -> Op | None:
        return self.ops[self.made_at[value]] if value in self.made_at else None

    def name_of(self, value: Value | None) -> Variable | None:
        """The plainest variable that holds `value`."""
        named = self._named.get(value, []) if value is not None else []
        return min(named, key=lambda x: (_KINDS[x.kind], depth_of(x)), default=None)

    def only_moves(self, variable: Variable) -> bool:
        """Whether it is an op that merely reshapes or copies another variable."""
        op = self.producer(variable.value)
        return variable.kind == "op" and op is not None and op.name in CARRIES

    def outputs(self) -> list[Variable]:
        return [x for x in self.variables if x.call is not None and x.call.key == OUTPUT]

    def is_carried(self, variable: Variable) -> bool:
        """Whether the first step of a looped variable is read by the next trip of its loop."""
        start, seen = self.time(variable), {op.site for op in self.ops[: self.time(variable) + 1]}
        for op in self.ops[start + 1 :]:
            if op.site in seen and variable.value in op.reads:
                return True
            if op.site == self.ops[start].site:
                break
        return False

    def joined(self, variable: Variable) -> Variable:
        """The variable; or, if it is one direction of two, what puts their features together."""
        states = {variable.value}
        for op in self.ops[self.time(variable) :]:
            if op.name == "gather" and op.reads[0] in states:  # which puts them back in order
                states.update(op.results)
            elif op.name == "cat" and not states.isdisjoint(op.reads):
                whole = self.name_of(next(iter(op.results)))
                if whole is not None and whole.shape[:-1] == variable.shape[:-1]:
                    return whole
        return variable

    def rejoined_states(self) -> list[Variable]:
        """Where the states are joined, for each stock RNN that reads its input reordered."""
        variables = self.model.names.variables().values()
        shuffled = (x for x in variables if x.layout.shuffled and x.value in self.made_at)
        outputs = [x for x in shuffled if x.call and isinstance(x.call.module, nn.RNNBase)]
        return [whole for x in outputs if (whole := self.joined(x)) is not x]

    def before_dropout(self, value: Value | None) -> Variable | None:
        """The variable for `value`, or for what it was before any dropout and reshaping."""
        best = self.name_of(value)
        while (op := self.producer(value)) is not None and op.name in CARRIES:
            value = data_of(op)
            earlier = self.name_of(value)
            if earlier is None or UNKNOWN in earlier.layout.axes:
                continue
            if best is None or (op.name.startswith("dropout") and earlier.shape == best.shape):
                best = earlier
        return best

    def feeding(self, ends: Iterable[Value]) -> set[Value]:
        """The values that `ends` are made from, through writes and bodies too."""
        needed = set(ends)
        needed.update(x for op in self.ops for body in op.bodies for x in values_in(body.outputs))
        storages = {value.storage for value in needed}
        for op in reversed(self.ops):
            if op.writes & storages or not needed.isdisjoint(op.results):
                needed.update(op.reads, op.layers, op.results if op.name in RNN_KERNELS else ())
                storages.update(value.storage for value in op.reads)
        return needed
