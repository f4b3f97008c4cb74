"""A teacher: when its copied ops run, when it is recorded again, and when it runs live."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from distill.errors import DistillError, ReplayMismatch
from distill.graph import hooks, modes, trees
from distill.graph.arguments import Arguments
from distill.graph.faster.speedups import Speedups, Thresholds
from distill.graph.model import Model
from distill.graph.naming.taps import Tap, combine
from distill.graph.passes.plan_stop import plan_stop
from distill.graph.program import Call, Op, Program, Side
from distill.graph.recording.record import distinct_tensors
from distill.graph.running import guards
from distill.graph.running.failures import explained
from distill.graph.running.live import Stop
from distill.graph.running.replay import Prepared, Replay, is_worth_folding

CHECK_EVERY = 100
# A teacher keeps this many programs. Each new one uses up one of as many credits; a replay that
# fails midway uses an eighth, and a passed check earns one back. With none left it runs live.
MOST_PROGRAMS = 8
MOST_RECORDINGS_IN_A_ROW = 4


@dataclass(eq=False)
class _Copy:
    signature: guards.Signature
    program: Program
    # One graph for each set of wanted names, folded or not.
    graphs: dict[tuple[tuple[str, ...], bool], Replay] = field(default_factory=dict)
    worth_folding: bool | None = None

    def __post_init__(self) -> None:
        self.ops = [step for step in self.program.body.steps if isinstance(step, Op)]
        self.random = any(op.random for op in self.ops)


def _own_copy(arguments: Arguments) -> Arguments:
    """A teacher may write to its inputs, and the student must not see that."""
    copied: Arguments = trees.copy_tensors(arguments, Tensor.clone)
    return copied


class Teacher(Model):
    """A frozen model. Its copied ops run wherever they are sure to equal its Python."""

    frozen = True
    # Whether a live run may end once it has given every wanted value.
    may_stop = True

    def __init__(
        self, module: nn.Module, role: str, example: Arguments, debug: bool, speedups: Speedups
    ) -> None:
        # Why the same inputs might not give the same values twice, if they might not.
        self.fickle: str | None = None
        self._prepared = Prepared()
        # Whether the run's length is known. It is then folded from its first step.
        self.is_planned = False
        self._copies: list[_Copy] = []
        self._credit = float(MOST_PROGRAMS)
        self._in_a_row = self._replays = 0
        self._for_good = False
        self._stops: dict[tuple[str, ...], Stop | None] = {}
        super().__init__(module, role, example, debug, speedups)
        if not self._set_live(self._temporary_obstacle(example)):
            with modes.frozen(module):
                self._adopt(self.program, guards.signature(_own_copy(example)))
        if speedups.compile and self.is_eager and not self._for_good:
            self._stay_live("compile=True compiles its own blocks")

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy records anew, but must not go back to ops that were found or said to be unsafe.
        return *super().__reduce__(), (self.why, self.fickle) if self._for_good else None

    def __setstate__(self, state: tuple[str, str | None]) -> None:
        self._stay_live(state[0])
        self.fickle = state[1]

    def _record_example(self) -> Program:
        with modes.frozen(self.module):
            return self.record(self.example)

    def _set_live(self, reason: str | None) -> bool:
        self.live = reason is not None
        self.why = reason or "its copied ops run, under guards"
        return self.live

    def keep_live(self, reason: str) -> None:
        self.fickle = reason
        self._stay_live(reason)

    def _stay_live(self, reason: str) -> None:
        self._for_good = True
        self._copies.clear()
        self._prepared.clear()
        self._set_live(reason)

    def _temporary_obstacle(self, arguments: Arguments) -> str | None:
        hook = hooks.user_hook(self.module)
        return f"there is a user's hook on {hook}" if hook else guards.unguardable(arguments)

    def _adopt(self, program: Program, signature: guards.Signature) -> _Copy | None:
        self.program, self._stops = program, {}
        self.names.learn(program)
        if program.obstacle is not None:
            self.keep_live(program.obstacle)
        if program.obstacle is not None or program.settles:
            return None
        self._copies = [_Copy(signature, program), *self._copies][:MOST_PROGRAMS]
        return self._copies[0]

    def run(
        self, arguments: Arguments, wanted: Sequence[str], heads: Any = (), once: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """With `once`, inputs like these are not expected again, and so it runs live.

        With `heads` that are left out, it is not recorded anew, since that would run them.
        """
        taps, stored = self.resolve(wanted)
        found = {name: tensor.detach().clone() for name, tensor in stored.items()}
        if taps:
            with modes.frozen(self.module), explained(self.role, self.module):
                is_live = self._for_good or once
                copied = None if is_live else self._run_copied(arguments, taps, not heads)
                if copied is None:
                    taps = self.resolve(wanted)[0]
                    copied = self._run_live(_own_copy(arguments), taps, self._stop(taps))[1]
            found |= trees.map_tensors(_usable, copied)
        return None, found

    def run_as_written(self, arguments: Arguments, wanted: Sequence[str]) -> dict[str, Any]:
        """Its own Python as far as it is needed, with no speed-up."""
        taps, stored = self.resolve(wanted)
        with modes.frozen(self.module):
            found = (
                self.run_plainly(_own_copy(arguments), taps, self._stop(taps))[1] if taps else {}
            )
        return found | {name: tensor.detach() for name, tensor in stored.items()}

    def _run_copied(
        self, arguments: Arguments, taps: Sequence[Tap], records: bool
    ) -> dict[str, Any] | None:
        """The taps' values from copied ops, or None if this run must be live."""
        if self._set_live(guards.unguardable(arguments)):
            return None
        own = _own_copy(arguments)
        signature, change = guards.signature(own), "its inputs' shapes or types keep changing"
        for copy in [copy for copy in self._copies if copy.signature == signature]:
            if hooks.has_global_hooks() and self._set_live(self._temporary_obstacle(arguments)):
                return None
            if not copy.program.holds():
                self._copies.remove(copy)
                change = "its attributes, globals or closure values keep changing"
                continue
            if (found := self._replay(copy, own, arguments, taps)) is not None:
                self._in_a_row = 0
                return found
            own, change = _own_copy(arguments), "its path keeps changing with its inputs' values"
            self._credit -= 1 / MOST_PROGRAMS
            if self._credit < 0:
                break
        if self._set_live(self._temporary_obstacle(arguments)):
            return None
        if not records and self._credit >= 1:
            self._set_live("recording these inputs would compute its logits whole")
            return None
        if self._credit < 1 or self._in_a_row >= MOST_RECORDINGS_IN_A_ROW:
            self._stay_live(change)
            return None
        program = self.record(arguments, keep=taps)  # a refused input costs no credit
        kept = dict(program.kept)
        program.kept.clear()
        self._credit -= 1
        self._in_a_row += 1
        fresh = self._adopt(program, signature)
        if fresh is None:
            return None
        taps = self.resolve([tap.name for tap in taps])[0]
        # The recording's own values will do, unless it drew numbers that were then put back,
        # or never made the value: an RNN's inner layer, or a part of fused attention.
        calls = (call for tap in taps for call in tap.select(program.calls))
        whole = not fresh.random and not any(call.fused or call.derived for call in calls)
        recorded = {tap.name: _from_recording(tap, kept) for tap in taps} if whole else None
        # Or unless a speed-up gives other last digits in a planned run, which may be resumed.
        rounds = self._folds(fresh) or (self.speedups.loops and self._looped)
        if recorded is not None and not (rounds and self.is_planned):
            return recorded
        found = self._replay(fresh, own, arguments, taps)
        if found is None:
            self.keep_live("its copied ops do not hold even for the input that they came from")
        return found

    def _folds(self, copy: _Copy) -> bool:
        if copy.worth_folding is None:
            copy.worth_folding = self.speedups.fold and is_worth_folding(copy.ops)
        return copy.worth_folding and (self.is_planned or self._replays >= Thresholds.replays)

    def _graph(self, copy: _Copy, wanted: tuple[str, ...], inputs: Sequence[Tensor]) -> Replay:
        key = wanted, self._folds(copy)
        if key not in copy.graphs:
            if len(copy.graphs) >= MOST_PROGRAMS:
                del copy.graphs[next(iter(copy.graphs))]
            speedups = replace(self.speedups, fold=key[1])
            copy.graphs[key] = Replay(copy.program, self.resolve(wanted)[0], speedups, inputs)
        return copy.graphs[key]

    def _replay(
        self, copy: _Copy, own: Arguments, arguments: Arguments, taps: Sequence[Tap]
    ) -> dict[str, Any] | None:
        wanted = tuple(tap.name for tap in taps)
        graph = self._graph(copy, wanted, distinct_tensors(own))
        check = (self._replays + 1) % CHECK_EVERY == 0
        before = modes.RandomState() if copy.random or check else None
        try:
            found = dict(zip(wanted, graph(distinct_tensors(own), self._prepared), strict=True))
        except (DistillError, RuntimeError, IndexError, ValueError) as error:
            # A failed guard, or an input that the model's own Python will refuse more clearly.
            if before is not None:
                before.restore()
            if graph.lays_out and "stride" in str(error):  # its code takes a view of a map
                del copy.graphs[wanted, True]
                self._graph(copy, wanted, ())
                return self._replay(copy, _own_copy(arguments), arguments, taps)
            return None
        self._replays += 1
        self._copies.remove(copy)
        self._copies.insert(0, copy)
        if check and before is not None:
            before.restore()
            self._check(found, arguments)
        return found

    def _check(self, found: dict[str, Any], arguments: Arguments) -> None:
        own = self.run_plainly(_own_copy(arguments), self.resolve(list(found))[0])[1]
        for name, value in found.items():
            if not guards.agree(value, own[name]):
                self.keep_live(f"its copied ops gave another '{name}' than its own Python")
                raise ReplayMismatch(
                    f"The copied ops of {self.role} give another '{name}' than its own Python, so "
                    f"it reads something that no guard covers, and up to {CHECK_EVERY} steps may "
                    "be wrong. It now runs live; merged.keep_live() does so from the start."
                )
        self._credit = min(self._credit + 1, MOST_PROGRAMS)

    def _stop(self, taps: Sequence[Tap]) -> Stop | None:
        wanted = tuple(tap.name for tap in taps)
        if wanted not in self._stops:
            self._stops[wanted] = plan_stop(self.program, self.names, taps)
        return self._stops[wanted] if self.may_stop else None


def _from_recording(tap: Tap, kept: Mapping[tuple[Call, Side], Any]) -> Any:
    calls = tap.select(call for call, side in kept if side == tap.side)
    values = [trees.pick(kept[call, tap.side], tap.path) for call in calls]
    return combine(tap.name, values, tap.looped, tap.step)


def _usable(tensor: Tensor) -> Tensor:
    """A teacher's value as a loss can take it: without a gradient, and fit to be saved."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return tensor.clone()
    return tensor.detach() if tensor.requires_grad else tensor
