"""A teacher: when its copied ops run, when it is recorded again, and when it runs live."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.arguments import Arguments
from distill.errors import DistillError
from distill.graph import hooks, modes, operators, private
from distill.graph.model import Model
from distill.graph.naming.taps import Tap, combine
from distill.graph.passes.drop_dead_ops import drop_dead_ops
from distill.graph.passes.find_heads import RecordedHead, find_head
from distill.graph.passes.plan_stop import ProvedStop, plan_stop
from distill.graph.passes.run_loops_ahead import looped_layers
from distill.graph.program import CallSide, ModuleCall, Op, Program
from distill.graph.recording.record import distinct_tensors
from distill.graph.running import guards
from distill.graph.running.failures import explained
from distill.graph.running.live import EarlyStop
from distill.graph.running.replay import (
    GraphVariant,
    PreparedWeights,
    Replay,
    can_fold,
    is_worth_folding,
)
from distill.graph.speedups.checksums import Checksums
from distill.graph.speedups.compiled_blocks import is_compiler_outside
from distill.graph.speedups.deferred import materialize
from distill.graph.speedups.logits import Logits
from distill.graph.speedups.products import OneDnnProducts, has_large_products
from distill.graph.speedups.selection import Speedups, Thresholds, microseconds

# A teacher keeps this many programs, and starts with as many credits. A recording costs one credit,
# and a replay that fails midway an eighth. With none left, the teacher runs live for good.
_MAX_PROGRAMS = 8
_MAX_RECORDINGS_IN_A_ROW = 4
_REPLAYS_A_CREDIT = 100
# The last calls, among which a shape must have repeated before it is recorded.
_RECENT_CALLS = 8
# How often an early stop is proved anew after the code changed.
_MAX_REPROVED_STOPS = 64


@dataclass(eq=False)
class _CopiedProgram:
    """A recording, the inputs that it holds for, and the graphs that were copied from it."""

    signature: guards.InputSpec
    program: Program
    graphs: dict[GraphVariant, Replay] = field(default_factory=dict)
    worth_folding: bool | None = None

    def __post_init__(self) -> None:
        self.ops = [step for step in self.program.body.steps if isinstance(step, Op)]
        self.random = any(op.random for op in self.ops)
        self.has_guards = any(op.guard or op.bodies for op in self.ops)
        self.is_on_cpu = all(x.stored.is_cpu for x in self.program.stored if x.stored is not None)


def _cloned_inputs(arguments: Arguments) -> Arguments:
    """A copy of the inputs, since a teacher may write to them and the student must not see that."""
    copied: Arguments = trees.copy_tensors(arguments, lambda x: trees.with_attributes(x, x.clone()))
    return copied


class Teacher(Model):
    """A frozen model. It replays its copied ops wherever they are sure to equal its Python."""

    frozen = True
    # Whether a live run may end once it has given every wanted value.
    may_stop = True

    def __init__(
        self, module: nn.Module, role: str, example: Arguments, debug: bool, speedups: Speedups
    ) -> None:
        # Why no recording can stand for its Python, if none can.
        self.why_not_replayable: str | None = None
        # The recording whose path the last run is known to have taken.
        self.last_program: Program | None = None
        self.checksums = Checksums()
        self._prepared = PreparedWeights(self.checksums)
        # Whether the run's length is known. It is then folded from its first step.
        self.is_planned = False
        self._copies: list[_CopiedProgram] = []
        self._credit = float(_MAX_PROGRAMS)
        self._recordings_in_a_row = self._replays = self._reproved_stops = 0
        self._is_always_live = False
        self._stops: dict[tuple[str, ...], ProvedStop | None] = {}
        self._recent = deque[guards.InputSpec](maxlen=_RECENT_CALLS)
        super().__init__(module, role, example, debug, speedups)
        if not self._set_live(self._temporary_obstacle(example)):
            with modes.frozen(module):
                self._adopt(self.program, guards.input_spec(_cloned_inputs(example)))
        # Whether its linear layers and cells go to oneDNN, which changes their last digits.
        run_ahead = self._looped if speedups.loops else ()
        self.uses_onednn = speedups.products and has_large_products(self.program, run_ahead)
        if speedups.compile and self.is_eager and not self._is_always_live:
            self._stay_live("compile=True compiles its own blocks")

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy records anew, but must not go back to ops that were found or said to be unsafe.
        state = (self.why, self.why_not_replayable) if self._is_always_live else None
        return *super().__reduce__(), state

    def __setstate__(self, state: tuple[str, str | None]) -> None:
        self._stay_live(state[0])
        self.why_not_replayable = state[1]

    def _record_example(self) -> Program:
        with modes.frozen(self.module):
            return self.record(self.example)

    def _set_live(self, reason: str | None) -> bool:
        """Note why this run is live, or with None that it is not. Returns whether it is."""
        self.live = reason is not None
        self.why = reason or "its copied ops run, under guards"
        return self.live

    def keep_live(self, reason: str) -> None:
        """Run as Python from now on, and let no recording stand for it."""
        self.why_not_replayable = reason
        self._stay_live(reason)

    def _stay_live(self, reason: str) -> None:
        self._is_always_live = True
        self._copies.clear()
        self._prepared.clear()
        self._set_live(reason)

    def _temporary_obstacle(self, arguments: Arguments) -> str | None:
        hook = hooks.user_hook(self.module)
        return f"there is a user's hook on {hook}" if hook else guards.why_unguardable(arguments)

    def _adopt(self, program: Program, signature: guards.InputSpec) -> _CopiedProgram | None:
        """Make `program` the latest recording. Returns its copy, if it can be replayed."""
        self.program, self._stops = program, {}
        self.names.learn(program)
        if program.obstacle is not None:
            self.keep_live(program.obstacle)
        if program.obstacle is not None or program.filled_cache:
            return None
        self._copies = [_CopiedProgram(signature, program), *self._copies][:_MAX_PROGRAMS]
        return self._copies[0]

    def run(
        self,
        arguments: Arguments,
        wanted: Sequence[str],
        deferred: Collection[str] = (),
        once: bool = False,
    ) -> tuple[Any, dict[str, Any]]:
        """Compute the `wanted` variables. `once` runs live, for inputs that will not come again."""
        taps, stored = self.resolve(wanted)
        variables = {name: tensor.detach().clone() for name, tensor in stored.items()}
        self.last_program = None
        if taps:
            with modes.frozen(self.module), explained(self.role, self.module), self._products():
                is_live = self._is_always_live or once
                values = None if is_live else self._run_copied(arguments, taps, deferred)
                if values is None:
                    taps = self.resolve(wanted)[0]
                    stop = self._stop(arguments, taps)
                    values = self._run_live(_cloned_inputs(arguments), taps, stop, deferred)[1]
            variables |= trees.map_tensors(_usable, _only_deferred(values, deferred))
        return None, variables

    def _products(self) -> AbstractContextManager[Any]:
        if not (self.uses_onednn and self.is_eager) or self.speedups.compile:
            return nullcontext()
        on_cpu = all(weight.is_cpu for weight in islice(self.module.parameters(), 1))
        gains = on_cpu and torch.backends.mkldnn.enabled and not modes.autocast_state()
        # A user's own function mode would no longer see the products.
        if not gains or is_compiler_outside() or not private.is_innermost_mode(None):
            return nullcontext()
        would_differ = hooks.has_nested_encoder(self.module) or operators.is_any_patched()
        return nullcontext() if would_differ else OneDnnProducts()

    def run_unoptimized(self, arguments: Arguments, wanted: Sequence[str]) -> dict[str, Any]:
        """Run its own Python as far as the `wanted` variables need, with no speed-up."""
        taps, stored = self.resolve(wanted)
        variables = {name: tensor.detach() for name, tensor in stored.items()}
        if taps:
            with modes.frozen(self.module):
                variables |= self.run_plainly(
                    _cloned_inputs(arguments), taps, self._stop(arguments, taps)
                )[1]
        return variables

    def path_for(self, arguments: Arguments, deferred: Collection[str]) -> Program | None:
        """A new recording that can stand for its Python on these very inputs, if there is one."""
        with modes.frozen(self.module), explained(self.role, self.module):
            if self.why_not_replayable or self._temporary_obstacle(arguments):
                return None
            program = self._record_without_logits(arguments, (), deferred)
        if program is not None and program.obstacle is not None:
            self.keep_live(program.obstacle)
        return None if program is None or program.obstacle or program.filled_cache else program

    def _record_without_logits(
        self, arguments: Arguments, taps: Sequence[Tap], deferred: Collection[str]
    ) -> Program | None:
        """Record a run that skips the `deferred` logits. None if the model needs their values."""
        heads = self.heads(deferred)
        if not heads:
            return self.record(arguments, keep=taps)

        def is_head(*call: Any) -> bool:
            return any(head.operands(*call) is not None for head in heads.values())

        try:
            program = self.record(arguments, leaves_out=is_head)
        except Exception:  # if the fault is the model's own, its live run will meet it too
            return None
        has_every_head = len(self.heads_in(program, heads)) == len(heads)
        return program if has_every_head and not program.obstacle else None

    def heads_in(self, program: Program, names: Collection[str]) -> dict[str, RecordedHead]:
        """The head behind each of these variables that has one in `program`."""
        return {name: head for name in names if (head := find_head(program, self.names.tap(name)))}

    def microseconds(self, wanted: Sequence[str]) -> float:
        """An estimate of the time that the `wanted` variables take, by the last recording."""
        return microseconds(drop_dead_ops(self.program, self.resolve(wanted)[0]).ops)

    def _run_copied(
        self, arguments: Arguments, taps: Sequence[Tap], deferred: Collection[str]
    ) -> dict[str, Any] | None:
        """The taps' values from copied ops, or None if this run must be live."""
        if self._set_live(guards.why_unguardable(arguments)):
            return None
        cloned = _cloned_inputs(arguments)
        signature, change = guards.input_spec(cloned), "its inputs' shapes or types keep changing"
        is_rare = self._recent.count(signature) < Thresholds.repeats
        self._recent.append(signature)
        for copy in [copy for copy in self._copies if copy.signature == signature]:
            if hooks.has_global_hooks() and self._set_live(self._temporary_obstacle(arguments)):
                return None
            is_rare = False
            if not copy.program.holds():
                self._copies.remove(copy)
                change = "its attributes, globals or closure values keep changing"
                continue
            if (values := self._replay(copy, cloned, arguments, taps, deferred)) is not None:
                self._recordings_in_a_row = 0
                return values
            cloned = _cloned_inputs(arguments)
            change = "its path keeps changing with its inputs' values"
            self._credit -= 1 / _MAX_PROGRAMS
            if self._credit < 0:
                break
        if is_rare and not self._must_record_at_once():
            self._set_live("inputs like these have been rare so far")
            return None
        if self._set_live(self._temporary_obstacle(arguments)):
            return None
        if self._credit < 1 or self._recordings_in_a_row >= _MAX_RECORDINGS_IN_A_ROW:
            self._stay_live(change)
            return None
        return self._record_and_run(signature, cloned, arguments, taps, deferred)

    def _must_record_at_once(self) -> bool:
        """Whether a live run might give other last digits than a copy, in a run that may resume."""
        if not self.is_planned:
            return False
        ops = [step for step in self.program.body.steps if isinstance(step, Op)]
        loops = self.speedups.loops and looped_layers(self.program)
        # Its own Python takes a fused kernel there, which a recording does not see.
        attends = any(op.name == "multi_head_attention_forward" for op in ops)
        return attends or bool(loops) or (self.speedups.fold and can_fold(ops))

    def _record_and_run(
        self,
        signature: guards.InputSpec,
        cloned: Arguments,
        arguments: Arguments,
        taps: Sequence[Tap],
        deferred: Collection[str],
    ) -> dict[str, Any] | None:
        program = self._record_without_logits(arguments, taps, deferred)
        self._credit -= 1  # only now, so that a refused input costs none
        self._recordings_in_a_row += 1
        if program is None:
            self._set_live("it reads its own logits")
            return None
        kept = dict(program.kept)
        program.kept.clear()
        copy = self._adopt(program, signature)
        if copy is None:
            return None
        taps = self.resolve([tap.name for tap in taps])[0]
        # The recording's own values will do, unless it drew numbers that were then put back,
        # or never made the value: an RNN's inner layer, a part of fused attention, or logits.
        calls = (call for tap in taps for call in tap.select(program.calls))
        has_every_value = kept and not copy.random and not any(x.fused or x.derived for x in calls)
        # Or unless a speed-up gives other last digits in a planned run, which may be resumed.
        rounds_otherwise = self._folds(copy) or (self.speedups.loops and looped_layers(program))
        if has_every_value and not (rounds_otherwise and self.is_planned):
            self.last_program = program
            return {tap.name: _from_recording(tap, kept) for tap in taps}
        values = self._replay(copy, cloned, arguments, taps, deferred)
        if values is None:
            self.keep_live("its copied ops do not hold even for the input that they came from")
        return values

    def _folds(self, copy: _CopiedProgram) -> bool:
        if copy.worth_folding is None:
            copy.worth_folding = self.speedups.fold and is_worth_folding(copy.ops)
        # Folded weights follow a checksum, and to read that at each step would wait for the device.
        if not (copy.is_on_cpu or self.checksums.is_owned):
            return False
        return copy.worth_folding and (self.is_planned or self._replays >= Thresholds.replays)

    def _build(self, copy: _CopiedProgram, variant: GraphVariant, inputs: Sequence[Tensor]) -> None:
        if variant not in copy.graphs and len(copy.graphs) >= _MAX_PROGRAMS:
            del copy.graphs[next(iter(copy.graphs))]
        taps, speedups = self.resolve(variant.wanted)[0], replace(self.speedups, fold=variant.folds)
        heads = list(self.heads_in(copy.program, variant.deferred).values())
        copy.graphs[variant] = Replay(copy.program, taps, speedups, inputs, heads, variant.stops)

    def _replay(
        self,
        copy: _CopiedProgram,
        cloned: Arguments,
        arguments: Arguments,
        taps: Sequence[Tap],
        deferred: Collection[str],
    ) -> dict[str, Any] | None:
        """The taps' values from one copy's graph. None if a guard or an op fails."""
        wanted, inputs = tuple(tap.name for tap in taps), distinct_tensors(cloned)
        stops = copy.has_guards and self._stop(arguments, taps) is not None
        variant = GraphVariant(wanted, tuple(deferred), self._folds(copy), stops)
        if variant not in copy.graphs:
            self._build(copy, variant, inputs)
        graph, random_state = copy.graphs[variant], modes.RandomState() if copy.random else None
        try:
            values = dict(zip(wanted, graph(inputs, self._prepared), strict=True))
        except (DistillError, RuntimeError, IndexError, ValueError) as error:
            # A failed guard, or an input that the model's own Python will refuse more clearly.
            if random_state is not None:
                random_state.restore()
            if graph.lays_out and "stride" in str(error):  # its code takes a view of a map
                self._build(copy, variant, ())
                return self._replay(copy, _cloned_inputs(arguments), arguments, taps, deferred)
            return None
        self._replays += 1
        self._credit = min(self._credit + 1 / _REPLAYS_A_CREDIT, _MAX_PROGRAMS)
        self._copies = [copy, *(other for other in self._copies if other is not copy)]
        self.last_program = copy.program
        return values

    def _stop(self, arguments: Arguments, taps: Sequence[Tap]) -> EarlyStop | None:
        """Where this run may end, if all the code after that is proved to write nothing."""
        wanted = tuple(tap.name for tap in taps)
        if not self.may_stop or self._stops.get(wanted, True) is None:
            return None
        if guards.why_unguardable(arguments) or hooks.has_global_hooks():
            return None
        proved = self._stops.get(wanted)
        if proved is None or not proved.holds():
            self._reproved_stops += proved is not None
            is_allowed = self._reproved_stops < _MAX_REPROVED_STOPS
            proved = plan_stop(self.module, self.program, self.names, taps) if is_allowed else None
            self._stops[wanted] = proved
        return None if proved is None else proved.stop


def _only_deferred(values: Mapping[str, Any], deferred: Collection[str]) -> dict[str, Any]:
    """`values`, in which only those with the `deferred` names may still be `Logits`."""
    return {
        name: value if name in deferred and isinstance(value, Logits) else materialize(value)
        for name, value in values.items()
    }


def _from_recording(tap: Tap, kept: Mapping[tuple[ModuleCall, CallSide], Any]) -> Any:
    calls = tap.select(call for call, side in kept if side == tap.side)
    values = [trees.pick(kept[call, tap.side], tap.path) for call in calls]
    return combine(tap.name, values, tap.looped, tap.step)


def _usable(tensor: Tensor) -> Tensor:
    """A teacher's value as a loss can take it: without a gradient, and fit to be saved."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return tensor.clone()
    return tensor.detach() if tensor.requires_grad else tensor
