"""Run a model's own Python, with chosen ops of its recording passed through a function."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from distill.arguments import Arguments
from distill.graph import hooks, operators, private, sites
from distill.graph.ops import control
from distill.graph.program import Op
from distill.graph.recording.find_control_flow import reaches_control_flow
from distill.graph.running import draws
from distill.graph.running.inputs import copied_inputs

# Runs in place of one call. It takes the recorded op, the function, and the live arguments.
Handler = Callable[[Op, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
# Takes each module's key and output.
Observer = Callable[[str, Any], None]

# By model. The search is slow beside a short run, and a copy is run many times.
_has_control_flow: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Interception(TorchFunctionMode):
    """One run of a model's copy, in which `handler` runs in place of the recorded `ops`.

    Dropout is off, and the draws are those that `seed` stands for.
    """

    def __init__(
        self, ops: Iterable[Op] = (), handler: Handler | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self._seed, self._draws = seed, draws.PinnedDraws(seed)
        self._ops: dict[tuple[str, str, sites.Site], list[Op]] = defaultdict(list)
        for op in ops:
            self._ops[op.name, op.scope, op.site].append(op)
        self._names = {key[0] for key in self._ops}
        self._handler, self._turns = handler, Counter[Any]()
        self._root: FrameType | None = None
        self._observing = False
        # The keys of the modules that are running. After an error, those that were.
        self.scopes = [""]

    def run(self, model: nn.Module, arguments: Arguments, observe: Observer | None = None) -> Any:
        args, kwargs = copied_inputs(arguments)
        with ExitStack() as stack:
            stack.enter_context(draws.seeded_draws(self._seed, draws.generators_of(model)))
            if model not in _has_control_flow:
                _has_control_flow[model] = reaches_control_flow(model)
            if _has_control_flow[model]:
                stack.enter_context(control.intercepting())
            elif private.compiler_is_loaded():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            watched = hooks.module_keys(model) if self._ops or observe is not None else {}
            for module, key in hooks.first_keys(watched).items():
                hooks.before_call(stack, module, partial(self._enter, key))
                hooks.after_call(stack, module, partial(self._leave, observe))
            self._root = sys._getframe()
            stack.callback(setattr, self, "_root", None)
            with self:
                return model(*args, **kwargs)

    def _enter(self, key: str, _: Any) -> None:
        self.scopes.append(key)

    def _leave(self, observe: Observer | None, output: Any) -> None:
        if observe is not None:
            self._observing = True
            observe(self.scopes[-1], output)
            self._observing = False
        self.scopes.pop()

    def _body(self, call: control.ControlCall, index: int, *operands: Any) -> control.BodyResult:
        with self:
            return call.body(index, *operands)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tuple(args), kwargs or {}
        if self._observing:
            return func(*args, **kwargs)
        if kind := control.control_name(func):
            call = control.ControlCall.unpack(kind, args)
            bodies = [partial(self._body, call, index) for index in range(len(call.functions))]
            return call.structured(call.run(bodies))
        name = operators.variable_name(operators.raw_name(func))
        if name in self._names and self._handler is not None and self._root is not None:
            key = name, self.scopes[-1], sites.current_site(self._root)
            if recorded := self._ops.get(key):
                op = recorded[self._turns[key] % len(recorded)]
                self._turns[key] += 1
                return self._handler(op, partial(self._draws.call, name, func), args, kwargs)
        return self._draws.call(name, func, *args, **kwargs)
