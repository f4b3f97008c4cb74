"""Find where a live teacher can stop."""

from collections.abc import Sequence

from distill.graph import sites
from distill.graph.hooks import OUTPUT
from distill.graph.naming.names import Names
from distill.graph.naming.taps import Tap
from distill.graph.program import Program
from distill.graph.running.live import Stop


def plan_stop(program: Program, names: Names, taps: Sequence[Tap]) -> Stop | None:
    """How a live run may be cut short without losing a tap or a lasting effect."""
    calls = {tap: tap.select(program.calls) for tap in taps}
    if any(tap.key == OUTPUT or not own for tap, own in calls.items()):
        return None
    last = max(tap.time(call) for tap in taps for call in calls[tap])
    steps = [call for tap in taps if tap.looped for call in calls[tap]]
    sign = None
    if steps:
        loops = {loop for call in steps for loop in sites.loops_around(call.site)}
        ended = max(call.end for call in steps)
        later = [
            call
            for call in program.calls
            if call.start > ended and call.key in names.modules and not call.looped
            if loops.isdisjoint(sites.loops_around(call.site))
        ]
        if not later:
            return None
        first = min(later, key=lambda call: call.start)
        sign, last = names.tap_of(first), max(last, first.start)
    return Stop(sign) if program.last_effect <= last else None
