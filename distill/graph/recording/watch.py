"""Watch a model's Python while it is recorded, for what a function mode cannot see."""

import cProfile
import datetime
import gc
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ClassMethodDescriptorType, CodeType, FrameType, MethodDescriptorType, ModuleType
from typing import Any, Protocol

import torch

from distill.graph import sites
from distill.graph.recording.state import State

_OUTSIDE_WORLD = frozenset({"time", "posix", "nt", "io", "_io", "_socket", "_sqlite3"})
# From 3.12 on, each `setprofile` makes Python rewrite the bytecode of all that runs.
_SWITCHING_IS_CHEAP = sys.version_info < (3, 12)
_C_METHODS = (MethodDescriptorType, ClassMethodDescriptorType)
_HARMLESS = frozenset({"write", "flush", "fspath", "sleep"})
_PURE_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "optree", "pybind11_builtins"}


class Listener(Protocol):
    def obstruct(self, what: str, lasting: bool = False) -> None: ...
    def enter_function(self, function: type, args: tuple[Any, ...], gradients: bool) -> None: ...
    def leave_function(self, returned: Any) -> None: ...


def _home(builtin: Any) -> str:
    """The top-level package that a function written in C belongs to."""
    owner = builtin.__self__
    if isinstance(owner, ModuleType):
        module = builtin.__module__ or owner.__name__
    else:
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        defining = (k for k in kinds if isinstance(vars(k).get(builtin.__name__), _C_METHODS))
        module = builtin.__module__ or next(defining, object).__module__
    return str(module).partition(".")[0]


def _arguments(frame: FrameType) -> tuple[Any, ...]:
    given = inspect.getargvalues(frame)
    rest = given.locals[given.varargs] if given.varargs else ()
    return (*(given.locals[name] for name in given.args[: frame.f_code.co_argcount]), *rest)


class Watcher:
    """A profile function. It shows `state` all code that runs, and reports impure calls."""

    def __init__(self, state: State, listener: Listener, follow_functions: bool) -> None:
        self.paused = False
        self._state = state
        self._listener = listener
        self._follow_functions = follow_functions
        self._is_library: dict[CodeType, bool] = {}
        self._importing: FrameType | None = None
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
        """Look away from the recorder's own work, and from what happens inside an op."""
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
        if self._importing is not None:
            if event == "return" and frame is self._importing:
                self._importing = None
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
        if code.co_name == "_find_and_load":
            self._importing = frame
            return
        if code not in self._is_library:
            self._is_library[code] = sites.is_library(code)
            if not self._is_library[code]:
                self._state.enter(frame)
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
                self._listener.obstruct(f"applies {function.__name__}, whose forward is not Python")
            else:
                self._listener.leave_function(self._returned)
            self._function = self._forward = self._returned = None

    def _called_builtin(self, frame: FrameType, builtin: Any) -> None:
        owner, name = builtin.__self__, builtin.__name__
        if isinstance(owner, random.Random) or name == "urandom":
            self._listener.obstruct("draws Python random numbers", lasting=True)
        elif isinstance(owner, torch.Generator) and name in ("manual_seed", "seed", "set_state"):
            self._listener.obstruct("seeds a random generator", lasting=True)
        elif not self._is_library.get(frame.f_code, True) and name not in _HARMLESS:
            home = _home(builtin)
            is_clock = owner in (datetime.datetime, datetime.date) if type(owner) is type else False
            if is_clock or home in _OUTSIDE_WORLD or home not in _PURE_PACKAGES:
                self._listener.obstruct(f"calls {home}.{name}")
