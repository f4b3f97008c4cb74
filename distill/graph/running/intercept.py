"""Run a model's own Python, with chosen ops of its recording passed through a function."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill.graph import hooks, modes, operators, sites, trees
from distill.graph.arguments import Arguments
from distill.graph.opened import control, recurrent
from distill.graph.program import Op

# Stands in for one call: given its recorded op, the function, and the live arguments.
Handler = Callable[[Op, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
# Is shown each module's key and output.
Observer = Callable[[str, Any], None]

# Where a function takes its rate of dropout.
_DROPOUT = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}
_DRAWS = frozenset("rand randn rand_like randn_like bernoulli normal uniform".split())


def _without_chance(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Random numbers follow a tensor's shape, so two models of other widths never draw alike."""
    place = (1, "p") if "dropout" in name else _DROPOUT.get(name)
    if name in recurrent.KERNELS:
        place = 5 if isinstance(args[3], bool) else 6, "dropout"
    if place is not None and place[0] < len(args):
        args = (*args[: place[0]], 0.0, *args[place[0] + 1 :])
    elif place is not None and place[1] in kwargs:
        kwargs = kwargs | {place[1]: 0.0}
    result = func(*args, **kwargs)
    return result.fill_(1) if name in _DRAWS else result


class Interception(TorchFunctionMode):
    """One run, without dropout or other random draws of PyTorch's."""

    def __init__(self, ops: Iterable[Op] = (), handler: Handler | None = None) -> None:
        super().__init__()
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
        args, kwargs = trees.copy_tensors(arguments, Tensor.clone)
        with ExitStack() as stack:
            stack.enter_context(modes.preserved_random_state())
            if modes.compiler_is_loaded():
                stack.enter_context(control.intercepting())
            for module, key in hooks.first_keys(hooks.module_keys(model)).items():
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

    def _body(self, call: control.ControlCall, index: int, *operands: Any) -> control.Outcome:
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
                return self._handler(op, partial(_without_chance, name, func), args, kwargs)
        return _without_chance(name, func, *args, **kwargs)
