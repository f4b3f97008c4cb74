"""A teacher's copied ops for one set of taps, with the passes that make them faster."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, fx

from distill.graph.modes import autocast_state
from distill.graph.naming.taps import Tap
from distill.graph.passes.drop_dead_ops import KeepGuards, drop_dead_ops
from distill.graph.passes.find_heads import RecordedHead, defer_heads
from distill.graph.passes.fold_weights import fold_weights
from distill.graph.passes.run_loops_ahead import run_loops_ahead
from distill.graph.program import Op, Program
from distill.graph.running.copy import GraphBuilder, copy_program
from distill.graph.speedups.checksums import Checksums
from distill.graph.speedups.selection import Speedups, Thresholds, microseconds
from distill.graph.speedups.streams import CudaGraphRunner


class GraphVariant(NamedTuple):
    """The options that one recording's graphs differ in."""

    wanted: tuple[str, ...]
    # The names among those whose heads give `Logits`.
    deferred: tuple[str, ...]
    folds: bool
    # Whether the guards after the last needed op are left out.
    stops: bool


class PreparedWeights:
    """A cache of a teacher's folded weights. It keeps one set, which most shapes share."""

    def __init__(self, checksums: Checksums) -> None:
        self._checksums = checksums
        self.clear()

    def clear(self) -> None:
        self._kept: tuple[Any, Sequence[Tensor]] = None, ()

    def from_graph(self, graph: fx.GraphModule, held: Sequence[Any]) -> Sequence[Tensor]:
        """The results of `graph`, cached. `held` has the weights and constants that it reads."""
        weights = [x for x in held if isinstance(x, Tensor)]
        constants = repr([x for x in held if not isinstance(x, Tensor)])
        key = graph.code, constants, autocast_state(), self._checksums.of(weights)[0]
        kept = self._kept
        if kept[0] != key:
            del kept
            self.clear()
            kept = self._kept = key, graph.forward()
        return kept[1]


def can_fold(ops: Collection[Op]) -> bool:
    return bool(autocast_state()) or any(op.name.startswith("conv") for op in ops)


def is_worth_folding(ops: Collection[Op]) -> bool:
    return can_fold(ops) and microseconds(ops) >= Thresholds.folding


def _minds_layout(op: Op, written: set[int]) -> bool:
    """Whether an op's result depends on the memory layout, as a draw or a reshape's alias does."""
    may_copy = op.name in ("reshape", "reshape_as", "flatten", "contiguous")
    is_written = any(value.storage in written for value in (*op.reads, *op.results))
    return op.random or op.opaque or op.name == "as_strided" or (may_copy and is_written)


def _can_capture(ops: Collection[Op], tensors: Sequence[Tensor]) -> bool:
    """Whether the ops suit a CUDA graph, which skips host work and holds its memory for good."""
    is_small = microseconds(ops) <= Thresholds.capturing * len(ops)
    on_cuda = all(x.is_cuda for x in tensors)
    return is_small and on_cuda and not any(op.random or op.opaque or op.bodies for op in ops)


class Replay:
    """A callable from a teacher's input tensors to the values of its taps."""

    def __init__(
        self,
        program: Program,
        taps: Sequence[Tap],
        speedups: Speedups,
        inputs: Sequence[Tensor],
        heads: Sequence[RecordedHead],
        stops: bool,
    ) -> None:
        """Build the graph. Without `inputs`, feature maps keep their recorded memory layout."""
        builder = GraphBuilder()
        kept = drop_dead_ops(
            program, taps, KeepGuards.EARLIER_GUARDS if stops else KeepGuards.GUARDS
        )
        nodes = [builder.graph.placeholder(f"x{i}") for i in range(len(program.body.inputs))]
        tapped = copy_program(builder, program, kept, nodes, "teacher_")
        results, self._prepare = [tapped[tap.name] for tap in taps], None
        defer_heads(builder, heads)
        self.lays_out = False
        device = next(
            (x.stored.device.type for x in program.stored if x.stored is not None), "meta"
        )
        if speedups.fold and device != "meta" and is_worth_folding(kept.ops):
            # A GPU only gains from the layout in half precision.
            self.lays_out = (
                device == "cpu" and bool(inputs) and all(x.is_contiguous() for x in inputs)
            )
            self.lays_out &= not any(_minds_layout(op, kept.written) for op in kept.ops)
            listed = builder.call(list, results)
            results, self._prepare = fold_weights(builder, listed, device, self.lays_out)
        self._sources = [x.stored for x in program.stored if x.stored is not None]
        captures = (
            speedups.graphs and not heads and _can_capture(kept.ops, [*inputs, *self._sources])
        )
        if speedups.loops and not captures:
            run_loops_ahead(builder, program)
        self.graph = builder.finish(results, "Teacher")
        self._cuda_graph = CudaGraphRunner(self.graph.forward) if captures else None
        nodes = [] if self._prepare is None else self._prepare.graph.find_nodes(op="get_attr")
        self._folded_from = [attrgetter(str(node.target))(self._prepare) for node in nodes]

    def __call__(self, inputs: Sequence[Tensor], prepared: PreparedWeights) -> Sequence[Any]:
        ready = (
            () if self._prepare is None else prepared.from_graph(self._prepare, self._folded_from)
        )
        if self._cuda_graph is not None and inputs:
            return self._cuda_graph(inputs, ready, self._sources)
        results: Sequence[Any] = self.graph.forward(*inputs, *ready)
        return results
