"""Find where a teacher can stop, and whether skipping the rest is proved harmless."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from distill.graph import sites
from distill.graph.hooks import OUTPUT
from distill.graph.naming.names import Names
from distill.graph.naming.taps import Tap
from distill.graph.program import Mark, ModuleCall, Op, Program
from distill.graph.recording.side_effects import prove_harmless
from distill.graph.running.live import EarlyStop


@dataclass(frozen=True)
class ProvedStop:
    """A place to end a run, and a test that the model's code is still what allows that."""

    stop: EarlyStop
    holds: Callable[[], bool]


def _call_after_loops(
    program: Program, names: Names, steps: Sequence[ModuleCall]
) -> ModuleCall | None:
    """The first module call that shows that the loops around `steps` have ended."""
    loops = {loop for call in steps for loop in sites.loops_around(call.site)}
    ended = max(call.end for call in steps)
    later = [
        call
        for call in program.calls
        if call.start > ended and call.key in names.modules and not call.looped
        if loops.isdisjoint(sites.loops_around(call.site))
    ]
    return min(later, key=lambda call: call.start, default=None)


def _has_effect_after(program: Program, time: int) -> bool:
    """Whether the recording itself shows a random draw, or an unknown op, that would be lost."""
    is_later = False
    for step in program.body.steps:
        if isinstance(step, Mark):
            is_later |= (step.call.start if step.side == "input" else step.call.end) >= time
        elif is_later and isinstance(step, Op) and (step.random or step.opaque):
            return True
    return False


def plan_stop(
    model: nn.Module, program: Program, names: Names, taps: Sequence[Tap]
) -> ProvedStop | None:
    """Where a run can end without losing a tap or a lasting effect; None if nowhere."""
    calls = {tap: tap.select(program.calls) for tap in taps}
    if any(tap.key == OUTPUT or not selected for tap, selected in calls.items()):
        return None
    needed = [(tap.time(call), call) for tap in taps for call in calls[tap]]
    steps = [call for tap in taps if tap.looped for call in calls[tap]]
    end_of_loops = None
    if steps:
        if (after := _call_after_loops(program, names, steps)) is None:
            return None
        end_of_loops = names.tap_of(after)
        needed.append((after.start, after))
    time, last = max(needed, key=lambda pair: pair[0])
    holds = None if _has_effect_after(program, time) else prove_harmless(model, last.site)
    return None if holds is None else ProvedStop(EarlyStop(end_of_loops), holds)
