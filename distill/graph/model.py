"""A model inside a merged program: its names, and running it live."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import islice, starmap
from typing import Any

from torch import Tensor, nn

from distill import trees
from distill.arguments import Arguments
from distill.errors import DistillError, RecordingError, Unsupported
from distill.graph import examples, hooks, modes, operators, private
from distill.graph.describe import describe_arguments
from distill.graph.naming.names import Names
from distill.graph.naming.taps import Tap
from distill.graph.passes.find_heads import RecordedHead, deferring, find_head
from distill.graph.passes.run_loops_ahead import (
    chains_states,
    layers_worth_fusing,
    returns_inner_states,
)
from distill.graph.program import Op, Program
from distill.graph.recording.find_control_flow import summarize_code
from distill.graph.recording.record import record
from distill.graph.recording.recorder import RecordOptions, log
from distill.graph.running.failures import explain_error, explained
from distill.graph.running.live import EarlyStop, run_live
from distill.graph.speedups.compiled_blocks import CompiledBlocks, compiled
from distill.graph.speedups.deferred import materialize
from distill.graph.speedups.live_loops import GRADIENT_VIEWERS, LoopFusionMode
from distill.graph.speedups.logits import Logits
from distill.graph.speedups.loop_fuser import can_run_ahead
from distill.graph.speedups.selection import Speedups


class Model:
    """A model that runs live. The student is one: only its Python defines its gradients."""

    frozen = False

    def __init__(
        self, module: nn.Module, role: str, example: Arguments, debug: bool, speedups: Speedups
    ) -> None:
        self.module, self.role, self.example, self.debug = module, role, example, debug
        self.speedups, self._blocks = speedups, CompiledBlocks()
        self.live = True
        self.why = "only its own Python is sure to give its gradients"
        code = summarize_code(module)
        self._control_flow, self._has_foreign_code = code.has_control_flow, code.has_foreign_code
        self._compiled = private.compiler_is_loaded() and hooks.is_compiled(module)
        self._tried_both_modes = self.frozen
        try:
            self._materialise()
            self.program = self._record_example()
        except DistillError:
            raise
        except Exception as error:
            raise RecordingError(
                f"{role} fails on the example inputs: {explain_error(error, module)}"
            ) from error
        self.names = Names(module, role, self.program)
        # A gradient does not pass through the states of steps that were computed ahead.
        views_gradients = not self.frozen and (
            not GRADIENT_VIEWERS.isdisjoint(code.names) or returns_inner_states(self.program)
        )
        # The kind of op of each module that may run ahead, by its key.
        self._looped = {} if views_gradients else layers_worth_fusing(self.program, self.frozen)
        # Not for a teacher, whose live runs must round as its copies do.
        self._starts_early = not self.frozen and chains_states(self.program)
        self._heads: dict[str, tuple[Program, RecordedHead | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Programs refer to code objects and to the identity of tensors, so a copy records anew.
        return type(self), (self.module, self.role, self.example, self.debug, self.speedups)

    def running_mode(self) -> AbstractContextManager[None]:
        """The context that it runs in: for a teacher, eval mode without gradients."""
        return modes.frozen(self.module) if self.frozen else nullcontext()

    def record(
        self, arguments: Arguments, for_graph: bool = False, keep: Sequence[Tap] = (), **more: Any
    ) -> Program:
        """Record one run. The values of the `keep` taps are kept; `more` are `RecordOptions`."""
        sides = {(tap.key, tap.side) for tap in keep}
        more["describes"] = arguments is self.example and not hasattr(self, "names")
        options = RecordOptions(
            frozen=self.frozen,
            control_flow=self._control_flow,
            for_graph=for_graph,
            debug=self.debug,
            keep=sides,
            **more,
        )
        if self.debug:
            log.info("Recording %s on %s", self.role, describe_arguments(*arguments))
        program = record(self.module, arguments, options)
        self._control_flow |= any(isinstance(x, Op) and x.bodies for x in program.body.steps)
        return program

    def _materialise(self) -> None:
        """Give lazy modules their weights now, so that an optimiser can be built."""
        if any(map(nn.parameter.is_lazy, (*self.module.parameters(), *self.module.buffers()))):
            args, kwargs = trees.copy_tensors(self.example, Tensor.clone)
            with modes.frozen(self.module):
                self.module(*args, **kwargs)

    def _record_example(self) -> Program:
        return examples.first_run(self.module, partial(self.record, self.example))

    def try_other_mode(self) -> bool:
        """Learn the names that only exist in train or in eval mode. False if already done."""
        if self._tried_both_modes:
            return False
        self._tried_both_modes = True
        for program in examples.other_runs(self.module, partial(self.record, self.example)):
            self.names.learn(program)
        return True

    def resolve(self, wanted: Sequence[str]) -> tuple[list[Tap], dict[str, Tensor]]:
        """The taps among `wanted`, and the parameters and buffers."""
        taps = {name: self.names.tap(name) for name in wanted}
        if self.program.starts_threads and (
            unseen := [tap.name for tap in taps.values() if tap is not None and not tap.slots]
        ):
            raise Unsupported(
                f"{self.role} starts threads, and '{unseen[0]}' does not run in the calling "
                "one. Name a module around them; of nn.DataParallel, merge its `.module`."
            )
        untapped = (name for name, tap in taps.items() if tap is None)
        stored = {name: x for name in untapped if (x := self.names.stored_at(name)) is not None}
        return [tap for tap in taps.values() if tap is not None], stored

    def run_plainly(
        self, arguments: Arguments, taps: Sequence[Tap], stop: EarlyStop | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Run the model's own Python with no speed-up. Returns its output and the taps' values."""
        return run_live(
            self.module,
            self.names,
            arguments,
            taps,
            control_flow=self._control_flow,
            compiled=self._compiled,
            stop=stop,
        )

    @property
    def is_eager(self) -> bool:
        """Whether it has neither a compiled part nor a control-flow op."""
        return not (self._compiled or self._control_flow)

    def heads(self, names: Collection[str]) -> dict[str, RecordedHead]:
        """The head behind each of these variables that has one, as the last recording shows it."""
        for name in names:
            if self._heads.get(name, (None,))[0] is not self.program:
                self._heads[name] = self.program, find_head(self.program, self.names.tap(name))
        heads = ((name, self._heads[name][1]) for name in names)
        return {name: head for name, head in heads if head is not None}

    def _looped_weights(self) -> Iterator[tuple[str, Tensor]]:
        for key, kind in self._looped.items():
            for weight in islice(self.names.modules.get(key, self.module).parameters(), 1):
                yield kind, weight

    def _may_run_loops_ahead(self) -> bool:
        if not self.speedups.loops or not any(starmap(can_run_ahead, self._looped_weights())):
            return False
        if hooks.has_nested_encoder(self.module) or operators.is_any_patched():
            return False
        return not (hooks.user_hook(self.module) or hooks.user_hook(self.module, backward=True))

    def _run_live(
        self,
        arguments: Arguments,
        taps: Sequence[Tap],
        stop: EarlyStop | None,
        deferred: Collection[str],
    ) -> tuple[Any, dict[str, Any]]:
        """Run with speed-ups. The output and the variables may hold `Deferred` tensors."""
        if not self.is_eager:
            return self.run_plainly(arguments, taps, stop)
        heads = {head.op: head for head in self.heads(deferred).values()}.values()
        spared = [head.op.scope for head in heads]
        blocks = self._blocks.stand_ins(self.names, taps, spared, self.speedups.compile)
        with ExitStack() as stack:
            if blocks:
                stack.enter_context(compiled(blocks))
            elif self._may_run_loops_ahead():  # its function mode would be compiled with them
                mode = LoopFusionMode(
                    self.role, defers=not self._has_foreign_code, starts_early=self._starts_early
                )
                cells = mode.stand_ins(filter(None, map(self.names.modules.get, self._looped)))
                stack.enter_context(hooks.replaced_forwards(cells))
                stack.enter_context(mode)
            for head in heads:
                stack.enter_context(deferring(self.module, head))
            return self.run_plainly(arguments, taps, stop)

    def run(
        self, arguments: Arguments, wanted: Sequence[str], deferred: Collection[str] = ()
    ) -> tuple[Any, dict[str, Any]]:
        """Run the model. Returns its output and the `wanted` variables by name.

        Those that are `deferred` may be `Logits`.
        """
        taps, stored = self.resolve(wanted)
        with explained(self.role, self.module):
            output, values = self._run_live(arguments, taps, None, deferred)
        has_pending_logits = any(isinstance(value, Logits) for value in values.values())
        if (deferred or self._looped) and not has_pending_logits:
            output, values = materialize((output, values))
        return output, values | stored
