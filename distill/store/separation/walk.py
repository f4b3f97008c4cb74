"""Follow the samples through a recording, op by op.

Masks and positions are made in many ways, from inputs alone and cheaply. Those ops, the *prologue*,
need no proof: they are run for each batch, and their results are part of each sample's key.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from distill.graph import Fingerprint, KeptOps, Mark, Op, Program, Value
from distill.store.separation.operands import PaddedEntries, SymbolicOp
from distill.store.separation.padding import KeyMask, MaskCondition
from distill.store.separation.rules import rule_for
from distill.store.separation.shapes import (
    BATCH,
    TOKENS,
    MixesSamples,
    Shape,
    SymbolSizes,
    is_plain,
    plain,
    require,
)

# These can give a symbol to a value that has none.
_MAKING_SYMBOLS = frozenset("expand expand_as repeat getitem new_zeros new_ones new_full".split())


@dataclass(frozen=True)
class Separation:
    """A proof that each sample's values are one function of its part of some tensors."""

    # That function's ops, with no mention of the batch's size or, if padded, of its length.
    fingerprint: Fingerprint
    prologue: list[Op]
    # The inputs and the prologue's results that the function takes.
    sources: dict[Value, Shape]
    # What those must be like, in each batch, for the padding to go unseen.
    conditions: list[MaskCondition]
    # Of each tap.
    results: list[Shape]


class _ShapeTracker:
    """Gives each op's results their symbolic shapes, and hashes the ops as it goes."""

    def __init__(self, program: Program, sizes: SymbolSizes, mask: Value | None) -> None:
        self._sizes, self._inputs = sizes, set(program.body.inputs)
        self.fingerprint, self.prologue = Fingerprint(), list[Op]()
        self.sources: dict[Value, Shape] = {}
        self.conditions: list[MaskCondition] = []
        # None for a value that may mix samples.
        self._shapes: dict[Value, Shape | None] = {}
        self._paddings: dict[Value, PaddedEntries] = {}
        lasting = (x for x in program.stored if not isinstance(x.stored, nn.Parameter))
        self._cheap = {x for x in (*self._inputs, *lasting) if not x.dtype.is_floating_point}
        self._cheap |= {mask} if mask is not None else set()
        # The storages that the ops after the prologue have read, and have written.
        self._read: set[int] = set()
        self._written: set[int] = set()

    def _is_cheap(self, value: object) -> bool:
        return (
            isinstance(value, Value) and value in self._cheap and value.storage not in self._written
        )

    def _is_key(self, value: object) -> bool:
        return self._is_cheap(value) and isinstance(value, Value) and value.stored is None

    def shape(self, value: Value) -> Shape:
        require(not value.dynamic)
        if value not in self._shapes:
            if value.stored is None:
                self._shapes[value] = self.sources[value] = self._sizes.guess(value.shape)
            else:
                self._shapes[value] = plain(value.shape)
            self.fingerprint.add(value, self._shapes[value])
        self._read.add(value.storage)
        shape = self._shapes[value]
        if shape is None:
            raise MixesSamples
        return shape

    def _padding(self, value: Value) -> PaddedEntries:
        return self._paddings.get(value, PaddedEntries())

    def _condition(
        self, masks: Sequence[KeyMask], shape: Shape, axis: int, visible: bool
    ) -> MaskCondition:
        require(shape[axis] == (TOKENS,) and shape.count((BATCH,)) == 1)
        require(is_plain(x for x in shape if x not in ((BATCH,), (TOKENS,))))
        places = list(self.sources)
        return MaskCondition(
            tuple((places.index(x.value), x.hides) for x in masks), shape, axis, visible
        )

    def _apply_rule(self, call: SymbolicOp, results: Sequence[Value]) -> Sequence[Shape | None]:
        op, rule = call.op, rule_for(call.op)
        operands = [self.shape(value) for value in op.reads]
        are_plain = all(map(is_plain, operands))
        if are_plain and (rule is None or op.name not in _MAKING_SYMBOLS):
            return [plain(value.shape) for value in results]
        if rule is None:
            raise MixesSamples
        try:
            shapes = rule(call)
        # The built-in errors come of arguments in an unusual form.
        except (MixesSamples, TypeError, ValueError, IndexError, KeyError):
            require(are_plain and op.name == "getitem")
            shapes, call.arguments = [plain(results[0].shape)], None
        require(len(shapes) == len(results))
        for value, shape in zip(results, shapes, strict=True):
            require(shape is None or self._sizes.concrete(shape) == tuple(value.shape))
        conditions = [self._condition(*condition) for condition in call.conditions]
        self.conditions += [x for x in conditions if x not in self.conditions]
        return shapes

    def visit(self, op: Op) -> None:
        if all(map(self._is_cheap, op.reads)):
            require(op.writes.isdisjoint(self._read))  # else the key would miss what was read
            self.prologue.append(op)
            self._cheap.update(op.results)
            return
        call = SymbolicOp(op, self._sizes, self.shape, self._padding, self._is_key)
        results = [*op.results, *op.layers, *op.parts.values()]
        try:
            shapes = self._apply_rule(call, results)
        except MixesSamples:
            require(not op.writes)
            shapes = [None] * len(results)
        if op.writes:
            self._written |= op.writes
            self._paddings = {x: y for x, y in self._paddings.items() if x.storage not in op.writes}
        self._shapes |= dict(zip(results, shapes, strict=True))
        if results and call.result_padding != PaddedEntries():
            self._paddings[results[0]] = call.result_padding
        self.fingerprint.add_op(op, call.arguments)
        self.fingerprint.add(shapes)


def separate(program: Program, kept: KeptOps, sizes: SymbolSizes, mask: Value | None) -> Separation:
    """Prove that the `kept` ops keep the samples apart, or raise `MixesSamples`."""
    tracker, steps = _ShapeTracker(program, sizes, mask), [list[Shape]() for _ in kept.taps]
    for step in program.body.steps:
        if isinstance(step, Mark):
            for index, value in kept.tapped.get(step, ()):
                require(isinstance(value, Value))
                steps[index].append(tracker.shape(value))
                tracker.fingerprint.add(index, value)
        elif step in kept.ops:
            require(not step.bodies)
            tracker.visit(step)
    results = []
    for tap, shapes in zip(kept.taps, steps, strict=True):
        require(len(set(shapes)) == 1)
        shape, is_stacked = shapes[0], tap.looped and tap.step is None
        results.append((*shape[:1], *plain([len(shapes)]), *shape[1:]) if is_stacked else shape)
    return Separation(
        tracker.fingerprint, tracker.prologue, tracker.sources, tracker.conditions, results
    )
