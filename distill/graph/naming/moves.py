"""Find where an op moves a tensor's positions, by running it on their numbers.

There are too many ways to reverse a sequence to list them. So the list here is of the ops that
are known to keep the order, and every other op is tried.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distill.graph import operators
from distill.graph.naming import axes
from distill.graph.naming.evaluator import OpEvaluator, call_with, is_repeatable
from distill.graph.ops import attention, recurrent
from distill.graph.program import Op, Value, values_in
from distill.layout import Order

_KEEP_ORDER = frozenset(
    """embedding flatten unflatten squeeze unsqueeze expand expand_as repeat tile contiguous clone
    repeat_interleave detach data copy to type type_as float double half bfloat16 long int bool
    unbind split chunk tensor_split select narrow pad unfold softmax
    log_softmax mean sum amax amin max min var std norm normalize cumsum logsumexp masked_fill
    masked_scatter where interpolate glu prelu hardswish leaky_relu pixel_shuffle tril triu stft
    cross_entropy pack_padded_sequence pad_packed_sequence""".split()
).union(axes.RESHAPES, axes.PERMUTES, recurrent.RNN_KERNELS, attention.KERNELS)
_LAYERS = re.compile(r"conv.*|.*pool.*|.*_norm|.*dropout.*|.*_cell|.*_loss")
_PRODUCTS = axes.PRODUCTS | {"linear"}
# These write their last argument into their first.
_WRITES = re.compile(r"setitem|scatter.*|index_(copy|put|add)")
# A fixed matrix with more entries in a row mixes positions, and so makes positions of its own.
_MAX_IN_A_ROW = 4


class AxisMove(NamedTuple):
    """What an op does to one axis of its source."""

    source_axis: int
    # The result's order; or, if the op picks a single position, that one's index.
    outcome: Order | int


def keeps_order(op: Op) -> bool:
    """Whether an op is known to leave the order of all positions as it is."""
    if op.name in ("getitem", "setitem"):
        if not axes.has_tensor_index(op):
            return True
        return any(x.dtype is torch.bool for x in values_in(op.args[1]))
    if op.name == "linear":
        return len(op.reads) < 2 or isinstance(op.reads[1].stored, nn.Parameter)
    return _always_keeps_order(op.name)


@cache
def _always_keeps_order(name: str) -> bool:
    return name in _KEEP_ORDER or bool(_LAYERS.fullmatch(name)) or operators.is_pointwise(name)


def _is_selection(matrix: Tensor) -> bool:
    entries = matrix.count_nonzero(-1) if matrix.ndim > 1 else matrix.new_zeros(1)
    return 0 < int(entries.max()) <= min(_MAX_IN_A_ROW, max(matrix.shape[-1] - 1, 1))


class OrderProbe:
    """Runs one op on the numbers of its source's positions, to see where they go."""

    def __init__(
        self,
        op: Op,
        source: Value,
        controls: Mapping[Value, Tensor | None],
        varying: Sequence[Value],
    ) -> None:
        """`controls` are its other tensors, None where unknown; the `varying` follow the batch."""
        self.op, self.source, self._controls, self._varying = (
            op,
            source,
            controls,
            varying,
        )
        self.result = next(iter(op.results), op.reads[0])
        # Where no tensor has to fit the stand-ins, they need neither features nor a map's batch.
        meaning, idle = source.meaning, set()
        if not controls and op.name != "getitem":
            is_map = len(source.shape) > 3 and not any(
                x.data_dependent_moves for x in meaning.orders
            )
            idle = {meaning.features, meaning.batch if is_map else None}
        self._shape = [1 if axis in idle else size for axis, size in enumerate(source.shape)]

    @classmethod
    def of(cls, op: Op, evaluator: OpEvaluator) -> "OrderProbe | None":
        """The probe of an op. None for a learned layer, or without one source from the inputs."""
        if not is_repeatable(op) or len(op.results) > 1:
            return None
        if op.name in _PRODUCTS:
            return cls._of_product(op, evaluator)
        writes = bool(_WRITES.fullmatch(op.name))
        source = op.reads[-1 if writes else 0]
        if source.meaning.origin is None or len(source.shape) < 2 or source.dtype.is_complex:
            return None
        controls: dict[Value, Tensor | None] = {}
        varying = []
        for value in op.reads[1:-1] if writes else op.reads[1:]:
            if value.dtype.is_floating_point:
                return None
            derivation = evaluator.derivation(value)
            controls[value] = None if derivation is None else evaluator.tensor(value, derivation)
            if derivation is None or derivation.reads_inputs or controls[value] is None:
                varying.append(value)
        if writes:
            controls[op.reads[0]] = torch.zeros(op.reads[0].shape)
        return cls(op, source, controls, varying)

    @classmethod
    def _of_product(cls, op: Op, evaluator: OpEvaluator) -> "OrderProbe | None":
        if len(op.reads) != 2:
            return None
        for source, other in (op.reads, op.reads[::-1]):
            derivation = None if source.meaning.origin is None else evaluator.derivation(other)
            matrix = None if derivation is None else evaluator.tensor(other, derivation)
            if derivation is not None and matrix is not None and _is_selection(matrix):
                varying = [other] if derivation.reads_inputs else []
                return cls(op, source, {other: matrix.abs().float()}, varying)
        return None

    def _run(self, stand_in: Tensor, controls: Mapping[Value, Tensor]) -> Tensor:
        tensors = {value: tensor.clone() for value, tensor in controls.items()}
        tensors[self.source] = stand_in.expand(self._shape)
        with torch.autocast("cpu", enabled=False):
            result: Tensor | None = call_with(self.op, tensors)
        return tensors[self.op.reads[0]] if result is None else result

    def _numbers(self, axis: int, order: Order | None = None) -> Tensor:
        """Each position's place in the input, to broadcast over the source."""
        shape = [1] * len(self.source.shape)
        shape[axis] = self.source.shape[axis]
        if order is None or order.places is None:
            return torch.arange(shape[axis], dtype=torch.float32).view(shape)
        table, batch = torch.tensor(order.places, dtype=torch.float32), self._batch_axis(axis)
        shape[batch] = len(table)
        return (table if batch < axis else table.T).reshape(shape)

    def _batch_axis(self, axis: int) -> int:
        batch = self.source.meaning.batch
        return int(axis == 0) if batch is None or batch == axis else batch

    def moves(self) -> list[AxisMove]:
        """What the op does to each axis that can be followed. Empty unless it only moves values."""
        try:
            return self._moves()
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            return []

    def _moves(self) -> list[AxisMove]:
        # With every steered index at 0, the axes that they index are those that turn constant.
        known = {value: x for value, x in self._controls.items() if x is not None}
        neutral = dict(known)
        for value in self._varying:
            shape, is_matrix = value.shape, value.dtype.is_floating_point
            neutral[value] = torch.ones(shape) if is_matrix else torch.zeros(shape).long()
        weights, moves = self._run(torch.ones(()), neutral), []
        if not torch.allclose(self._run(torch.tensor(-2.0), neutral), -2 * weights):
            return []
        for axis in (axis for axis, size in enumerate(self._shape) if size > 1):
            before = next((x for x in self.source.meaning.orders if x.axis == axis), None)
            indices = self._run(self._numbers(axis), neutral) / weights
            varying = _varying_axes(indices)
            if varying:
                target = axis if axis in varying else varying[-1]
                order = self._order(indices, axis, target, None)
                if before is not None and order.places == (tuple(range(before.size)),):
                    order = before._replace(axis=target)
                elif before is not None:
                    places = self._run(self._numbers(axis, before), neutral) / weights
                    order = self._order(places, axis, target, before)
                moves.append(AxisMove(axis, order))
            elif self._varying:
                moves += self._varying_move(axis, before, known)
            elif (picked := indices[indices.isfinite()]).numel():
                moves.append(AxisMove(axis, int(picked[0])))
        return moves

    def _varying_move(
        self, axis: int, before: Order | None, known: Mapping[Value, Tensor]
    ) -> list[AxisMove]:
        shape = self.result.shape
        if len(shape) != len(self.source.shape) or shape[axis] == 1:
            return []  # it picks one position of each sample
        places = None
        if len(known) == len(self._controls):
            places = self._run(self._numbers(axis, before), known)
            places = places / self._run(torch.ones(()), known)
        order = self._order(places, axis, axis, before)
        return [AxisMove(axis, order._replace(data_dependent_moves=order.data_dependent_moves + 1))]

    def _order(self, places: Tensor | None, axis: int, target: int, before: Order | None) -> Order:
        """The order on the result's axis `target`, which was the source's `axis`."""
        order = (before or Order(target, 0, None))._replace(
            axis=target, size=self.result.shape[target], places=None
        )
        order = order._replace(ops=(*order.ops, self.op.name))
        if places is None:
            return order._replace(is_arbitrary=True)
        batch = self._batch_axis(axis)
        others = set(_varying_axes(places)) - {target}
        if (before is not None and before.places is None) or others - {batch}:
            return order
        places = places.nan_to_num(-1, -1, -1)  # where nothing of the source arrives
        kept = [batch, target] if others else [target]
        table = places.movedim(kept, list(range(len(kept))))
        table = table.reshape(-1, order.size, places.numel() // table.shape[: len(kept)].numel())
        return order._replace(places=tuple(map(tuple, table.amax(2).round(decimals=2).tolist())))


def _varying_axes(places: Tensor) -> list[int]:
    """The axes along which `places` varies. Entries that are not finite differ from none."""
    low, high = places.nan_to_num(*[torch.inf] * 3), places.nan_to_num(*[-torch.inf] * 3)
    return [x for x in range(places.ndim) if (high.amax(x) - low.amin(x) > 0.01).any()]
