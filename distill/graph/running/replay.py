"""A teacher's copied ops for one set of taps, with the passes that make them faster."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from distill.graph.faster.ahead import Ahead
from distill.graph.faster.contents import contents_of
from distill.graph.faster.deferred import computed
from distill.graph.faster.speedups import Speedups, Thresholds, microseconds
from distill.graph.faster.streams import Captured
from distill.graph.modes import autocast_state
from distill.graph.naming.taps import Tap
from distill.graph.passes.drop_dead_ops import drop_dead_ops
from distill.graph.passes.fold_weights import fold_weights
from distill.graph.passes.run_loops_ahead import run_loops_ahead
from distill.graph.program import Op, Program
from distill.graph.running.copy import Builder, copy_program

# The weights that were last prepared: what from, and what came of it. Graphs for other shapes
# mostly prepare the same, so a teacher keeps only one set.
Prepared = dict[tuple[str, bytes], Sequence[Tensor]]


def is_worth_folding(ops: Collection[Op]) -> bool:
    gains = bool(autocast_state()) or any(op.name.startswith("conv") for op in ops)
    return gains and microseconds(ops) >= Thresholds.folding


def _minds_layout(op: Op, written: set[int]) -> bool:
    """Random numbers follow the layout, as does whether a write to a reshaped map reaches it."""
    may_copy = op.name in ("reshape", "reshape_as", "flatten", "contiguous")
    is_written = any(value.storage in written for value in (*op.reads, *op.results))
    return op.random or op.name == "as_strided" or (may_copy and is_written)


def _can_capture(ops: Collection[Op], tensors: Sequence[Tensor]) -> bool:
    """A CUDA graph would not repeat what the host does, and holds its memory for good."""
    is_small = microseconds(ops) <= Thresholds.capturing * len(ops)
    on_cuda = all(x.is_cuda for x in tensors)
    return is_small and on_cuda and not any(op.random or op.bodies for op in ops)


class Replay:
    def __init__(
        self, program: Program, taps: Sequence[Tap], speedups: Speedups, inputs: Sequence[Tensor]
    ) -> None:
        """Without `inputs`, maps keep the layout that they were recorded with."""
        builder, plan, self._ahead = Builder(), drop_dead_ops(program, taps), Ahead()
        nodes = [builder.graph.placeholder(f"x{i}") for i in range(len(program.body.inputs))]
        found = copy_program(builder, program, plan, nodes, "teacher_")
        results, self._prepare = [found[tap.name] for tap in taps], None
        self.lays_out = False
        device = next(
            (x.stored.device.type for x in program.stored if x.stored is not None), "meta"
        )
        if speedups.fold and device != "meta" and is_worth_folding(plan.ops):
            # A GPU only gains from the layout in half precision.
            self.lays_out = (
                device == "cpu" and bool(inputs) and all(x.is_contiguous() for x in inputs)
            )
            self.lays_out &= not any(_minds_layout(op, plan.written) for op in plan.ops)
            listed = builder.call(list, results)
            results, self._prepare = fold_weights(builder, listed, device, self.lays_out)
        self._sources = [x.stored for x in program.stored if x.stored is not None]
        captures = speedups.graphs and _can_capture(plan.ops, [*inputs, *self._sources])
        if speedups.loops and not captures:
            run_loops_ahead(builder, program, self._ahead)
        self.graph = builder.finish(results, "Teacher")
        self._captured = Captured(self.graph.forward) if captures else None

    def __call__(self, inputs: Sequence[Tensor], prepared: Prepared) -> Sequence[Any]:
        ready: Sequence[Tensor] = ()
        if self._prepare is not None:
            key = f"{self._prepare.code} {autocast_state()}", contents_of(self._sources)
            if key not in prepared:
                prepared.clear()
                prepared[key] = self._prepare.forward()
            ready = prepared[key]
        if self._captured is not None and inputs:
            return self._captured(inputs, ready, self._sources)
        try:
            results: Sequence[Any] = computed(self.graph.forward(*inputs, *ready))
        finally:
            self._ahead.clear()
        return results
