"""Watch a model's Python while it is recorded, for what a function mode cannot see."""

import cProfile
import gc
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from distill.graph import sites
from distill.graph.recording import c_calls
from distill.graph.recording.references import references
from distill.graph.recording.state import ReachableState
from distill.graph.recording.thread_writes import ThreadWrites

# From 3.12 on, each `setprofile` makes Python rewrite the bytecode of all that runs.
_SWITCHING_IS_CHEAP = sys.version_info < (3, 12)
# Nothing that happens inside a call of these modules bears on a result.
_UNWATCHED = ("importlib._bootstrap", "_frozen_importlib", "logging", "warnings", "_py_warnings")


class TracerListener(Protocol):
    """What a `PythonTracer` reports to: obstacles, and calls of custom autograd functions."""

    def note_obstacle(self, what: str) -> None: ...
    def enter_function(self, function: type, args: tuple[Any, ...], gradients: bool) -> None: ...
    def leave_function(self, returned: Any) -> None: ...


def _arguments(frame: FrameType) -> tuple[Any, ...]:
    info = inspect.getargvalues(frame)
    rest = info.locals[info.varargs] if info.varargs else ()
    return (*(info.locals[name] for name in info.args[: frame.f_code.co_argcount]), *rest)


def _is_recorder(code: CodeType) -> bool:
    return sites.is_ours(code) and sites.is_library(code)


def _helps_the_recorder(frame: FrameType) -> bool:
    """Whether it runs Python's own library for the recorder, as its `with` statements do."""
    caller: FrameType | None = frame
    while caller is not None and caller.f_globals.get("__name__") in sys.stdlib_module_names:
        caller = caller.f_back
    return (
        caller is not None
        and caller is not frame
        and _is_recorder(caller.f_code)
        and sites.is_library(frame.f_code)
    )


class PythonTracer:
    """A profile function that passes all code that runs to `state`, and reports impure calls."""

    def __init__(
        self, state: ReachableState, listener: TracerListener, follow_functions: bool
    ) -> None:
        self.paused = False
        self._state = state
        self._listener = listener
        self._follow_functions = follow_functions
        self.thread_writes = ThreadWrites()
        self.starts_threads = False
        # Whether each code that has run is the recorder's. By id, since equal code may differ in
        # its globals.
        self._codes: dict[int, tuple[CodeType, bool]] = {}
        self._settings: set[Any] = set()
        self._unwatched: FrameType | None = None
        # The outermost custom autograd function being applied, and what is known of it so far.
        self._function: Any = None
        self._gradients = False
        self._depth = 0
        self._forward: FrameType | None = None
        self._returned: Any = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        collecting = gc.isenabled()
        gc.disable()  # or other people's finalisers would pass for the model's code
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if collecting:
                gc.enable()
            if isinstance(previous, cProfile.Profile):
                previous.enable()

    @contextmanager
    def pausing(self, paused: bool = True) -> Iterator[None]:
        """Pause tracing for the recorder's own work, and for what happens inside an op."""
        before = self.paused
        self._switch(paused)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, paused: bool) -> None:
        self.paused = paused
        if _SWITCHING_IS_CHEAP:
            sys.setprofile(None if paused else self._event)

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self.paused:
            return
        if self._unwatched is not None:
            if event == "return" and frame is self._unwatched:
                self._unwatched = None
            return
        self.paused = True
        try:
            if event == "call":
                self._called(frame)
            elif event == "return":
                if frame is self._forward:
                    self._returned = argument
            elif self._is_apply(argument):
                self._applied(argument.__self__, event)
            elif event == "c_call":
                self._called_builtin(frame, argument)
        finally:
            self.paused = False

    def _called(self, frame: FrameType) -> None:
        code = frame.f_code
        if frame.f_globals.get("__name__") in _UNWATCHED:
            self._unwatched = frame
            return
        if id(code) not in self._codes and not _helps_the_recorder(frame):
            is_recorder = _is_recorder(code)
            self._codes[id(code)] = code, is_recorder
            if not is_recorder:
                self._state.enter(code, frame.f_globals, references(code))
                self.thread_writes.ran(code)
            if code.co_qualname == "manual_seed" and sites.is_library(code):
                self._listener.note_obstacle("seeds a random generator")
            if code.co_qualname in ("Thread.start", "ThreadPoolExecutor.submit"):
                self.starts_threads = True
                self._listener.note_obstacle("starts a thread")
        awaited = self._function is not None and self._forward is None
        if awaited and code is getattr(self._function.forward, "__code__", None):
            self._forward = frame
            args = _arguments(frame)
            has_context = args and isinstance(args[0], torch.autograd.function.FunctionCtx)
            args = args[1:] if has_context else args
            self._listener.enter_function(self._function, args, self._gradients)

    def _is_apply(self, builtin: Any) -> bool:
        owner = getattr(builtin, "__self__", None)
        is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
        return is_function and builtin.__name__ == "apply"

    def _applied(self, function: type, event: str) -> None:
        if not self._follow_functions:
            return
        self._depth += 1 if event == "c_call" else -1
        if event == "c_call" and self._depth == 1:
            self._function, self._gradients = function, torch.is_grad_enabled()
        elif self._depth == 0:
            if self._forward is None:
                self._listener.note_obstacle(
                    f"applies {function.__name__}, whose forward is not Python"
                )
            else:
                self._listener.leave_function(self._returned)
            self._function = self._forward = self._returned = None

    def _called_builtin(self, frame: FrameType, builtin: Any) -> None:
        if self._codes.get(id(frame.f_code), (None, True))[1]:
            return
        owner, name = builtin.__self__, builtin.__name__
        self.thread_writes.called(builtin)
        if isinstance(owner, random.Random) or name == "urandom":
            self._listener.note_obstacle("draws Python random numbers")
        elif isinstance(owner, torch.Generator) and name in ("manual_seed", "seed", "set_state"):
            self._listener.note_obstacle("seeds a random generator")
        elif c_calls.is_pure(builtin) or c_calls.is_for_machinery(frame):
            return
        elif c_calls.is_setting(builtin):
            if builtin not in self._settings:
                self._settings.add(builtin)
                self._state.snapshot.add_condition(builtin)
        else:
            self._listener.note_obstacle(f"calls {c_calls.full_name(builtin)}")
