"""Call sites: where in the model's own code something runs, as a chain of places.

A variable is tied to its site, not to a count of calls, so that a branch taken or not taken
never makes a name mean something else.
"""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from distill.graph.bytecode import ControlFlow
from distill.graph.loops import SourceLoop
from distill.graph.ops import control

Site = tuple[tuple[ControlFlow, int], ...]

_GRAPH = os.path.dirname(__file__)
_TORCH = os.path.dirname(torch.__file__)
_OWN_AND_TORCH = (_GRAPH + os.sep, _TORCH + os.sep, "<frozen ")
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_MODULE_CALL = nn.Module._call_impl.__code__

# By the id of a code object, which the entry keeps alive. The control-flow runners count as
# the model's own code, which makes their loops and branches like any other.
RUNNER_FLOWS = {ControlFlow(runner.__code__): name for name, runner in control.RUNNERS.items()}
_flows: dict[int, tuple[CodeType, ControlFlow | None]] = {
    id(flow.code): (flow.code, flow) for flow in RUNNER_FLOWS
}


def is_library(code: CodeType) -> bool:
    """Whether `code` is PyTorch's, NumPy's, Python's or ours, and so not the model's."""
    path = code.co_filename
    if path.startswith(_OWN_AND_TORCH) or f"-packages{os.sep}numpy{os.sep}" in path:
        return True
    return path.startswith(_STDLIB) and "-packages" not in path


def is_ours(code: CodeType) -> bool:
    """Whether `code` is this package's, other than the models that it ships."""
    package = os.path.dirname(_GRAPH) + os.sep
    return code.co_filename.startswith(package) and not code.co_filename.startswith(
        package + "models"
    )


def is_comprehension(flow: ControlFlow) -> bool:
    """Whether `flow` is a generator expression's or, before Python 3.12, a comprehension's."""
    return flow.code.co_name in ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is _MODULE_CALL


def frames(root: FrameType | None) -> Iterator[FrameType]:
    """The running frames above `root`, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not root:
        yield frame
        frame = frame.f_back


def _flow_of(code: CodeType) -> ControlFlow | None:
    """The control flow of `code`, or None if that is not the model's."""
    if id(code) not in _flows:
        _flows[id(code)] = code, None if is_library(code) else ControlFlow(code)
    return _flows[id(code)][1]


def current_site(root: FrameType | None) -> Site:
    """The site of the running code, counted from the frame `root`."""
    places = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not root:
        known = _flows.get(id(frame.f_code))  # this runs for every frame of every tapped call
        if flow := known[1] if known else _flow_of(frame.f_code):
            places.append((flow, flow.place(frame.f_lasti)))
        frame = frame.f_back
    return tuple(places[::-1])


def _is_in_sites(frame: FrameType) -> bool:
    """Whether `current_site`, which has just seen this frame, counted it."""
    return _flows.get(id(frame.f_code), (None, None))[1] is not None


class SameSiteCheck:
    """A quick test that a call comes from the same frame and instruction as the last one.

    That is so for nearly every step of a loop, and saves walking the stack. It must be made and
    asked in the same function.
    """

    def __init__(self, root: FrameType) -> None:
        self._depth, self._frame, self._offset = 0, None, -1
        for depth, frame in enumerate(frames(root)):
            if _is_in_sites(frame):
                # A generator's frame stays the same wherever it is resumed from.
                if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                    self._depth, self._frame, self._offset = depth, frame, frame.f_lasti
                break

    def holds(self) -> bool:
        try:
            frame = sys._getframe(self._depth)
        except ValueError:
            return False
        return frame is self._frame and frame.f_lasti == self._offset


def running_modules(root: FrameType) -> Iterator[nn.Module]:
    """The modules being called, innermost first."""
    return (frame.f_locals["self"] for frame in frames(root) if is_module_call(frame))


def is_checkpointed(root: FrameType | None = None) -> bool:
    return any(frame.f_code.co_filename == _CHECKPOINT for frame in frames(root))


def in_reentrant_checkpoint(root: FrameType) -> bool:
    return any(frame.f_code is CheckpointFunction.forward.__code__ for frame in frames(root))


def source_location(site: Site) -> str:
    """The innermost line of the model's code, as `file:line`."""
    lines = [flow.where(place) for flow, place in site if flow not in RUNNER_FLOWS]
    return lines[-1] if lines else "PyTorch's own code"


def loops_around(site: Site) -> list[SourceLoop]:
    return [loop for flow, place in site for loop in flow.loops_at(place)]


def exclusive(first: Site, second: Site) -> bool:
    """Whether two sites are alternatives: one pass through the code cannot reach both."""
    for (flow, place), (other_flow, other_place) in zip(first, second, strict=False):
        if flow is not other_flow:
            return True
        if place != other_place:
            return flow.exclusive(place, other_place)
    return False


def _holds_layers(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return any(map(_holds_layers, value))
    return isinstance(value, (nn.Module, nn.Parameter))


def _targets(loop: SourceLoop, frame: FrameType) -> dict[str, Any]:
    """The values of a loop's targets, but for those that an inlined comprehension now hides."""
    flow = _flow_of(frame.f_code)
    hidden = flow.hidden_from(loop, flow.place(frame.f_lasti)) if flow else set()
    return {name: frame.f_locals.get(name) for name in loop.targets if name not in hidden}


def _picks_layers(loop: SourceLoop, frame: FrameType, inner: Mapping[str, Any]) -> bool:
    """Whether `loop` picks a layer. `inner` has the variables of the comprehensions it runs."""
    variables = {**frame.f_locals, **inner}
    targets = _targets(loop, frame).values()
    if loop.looks_up or any(_holds_layers(x) or inspect.isroutine(x) for x in targets):
        return True
    for first, *attributes in loop.indexed:
        value = variables.get(first)
        for attribute in attributes:
            value = getattr(value, attribute, None) if isinstance(value, nn.Module) else None
        # A parameter indexed by the step is a table of positions, not a list of layers.
        if not isinstance(value, nn.Parameter) and _holds_layers(value):
            return True
    return False


def step_loops_in(frame: FrameType, offset: int) -> list[str]:
    """The source lines of the loops over steps around an instruction of a frame."""
    flow = _flow_of(frame.f_code)
    if flow is None:
        return []
    loops = flow.loops_at(flow.place(offset))
    return [flow.where(loop.header) for loop in loops if not _picks_layers(loop, frame, {})]


class LoopKinds:
    """Sorts a run's loops into those over layers, which are no blocks, and those over steps."""

    def __init__(self) -> None:
        self.over_layers: set[SourceLoop] = set()
        # Loops that hand their counter to other code, which may pick a layer by it.
        self.counting: set[SourceLoop] = set()
        self._seen: set[Site] = set()

    def locate(self, root: FrameType) -> Site:
        """The current site, after looking at the variables of the loops around it."""
        site = current_site(root)
        if site not in self._seen:
            self._seen.add(site)
            model_frames = filter(_is_in_sites, frames(root))
            inner: dict[str, Any] = {}
            for frame, (flow, place) in zip(model_frames, reversed(site), strict=True):
                for loop in flow.loops_at(place):
                    self._classify(loop, frame, inner)
                inner = {**frame.f_locals, **inner} if is_comprehension(flow) else {}
        return site

    def _classify(self, loop: SourceLoop, frame: FrameType, inner: Mapping[str, Any]) -> None:
        if loop in self.over_layers or _picks_layers(loop, frame, inner):
            self.over_layers.add(loop)
            return
        targets = _targets(loop, frame)
        if any(type(targets.get(name)) is int for name in loop.passed_on):
            self.counting.add(loop)

    def over_steps(self, site: Site) -> list[SourceLoop]:
        return [loop for loop in loops_around(site) if loop not in self.over_layers]
