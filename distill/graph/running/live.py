"""Run a model's own Python, and tap its variables as they are made."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill import trees
from distill.arguments import Arguments
from distill.errors import Unsupported
from distill.graph import hooks, operators, private, sites
from distill.graph.hooks import OUTPUT
from distill.graph.naming.names import Names
from distill.graph.naming.taps import CallSlot, SlotMatcher, Tap, combine
from distill.graph.ops import attention, control, recurrent
from distill.graph.program import CallSide, ModuleCall, Value

_ENCODER_FORWARD = nn.TransformerEncoder.forward.__code__


class _StopRun(BaseException):
    """The exception that ends a teacher's run early. No `except Exception` catches it."""


@dataclass(frozen=True)
class EarlyStop:
    """Permission to end a run once every tap has its value."""

    # The module call that shows that the tapped loops have ended.
    after_loops: Tap | None


@dataclass
class _TapGroup:
    """The taps on one side of one module or op."""

    matcher: SlotMatcher
    taps: list[Tap] = field(default_factory=list)
    # Those that took the last call, and a quick test that the next call is for them too.
    taking: list[Tap] = field(default_factory=list)
    repeat: sites.SameSiteCheck | None = None


@lru_cache(maxsize=4096)
def _op_name(func: Any) -> str:
    return operators.variable_name(operators.raw_name(func))


class _LiveRun(TorchFunctionMode):
    """Collects the taps' values in one live run. It is entered as a mode only where needed."""

    def __init__(
        self, names: Names, taps: Sequence[Tap], root: FrameType, stop: EarlyStop | None
    ) -> None:
        super().__init__()
        self.values: dict[Tap, list[tuple[Any, Any]]] = {tap: [] for tap in taps}
        # The calls of modules that no earlier run reached.
        self.unseen: list[ModuleCall] = []
        self.groups: dict[tuple[str, CallSide], _TapGroup] = {}
        self._names, self._root, self.stop = names, root, stop
        self._gradients = torch.is_grad_enabled()
        self._pending = set(taps)
        self._copying = False
        self._ops: dict[str, set[str]] = defaultdict(set)
        # The scopes with a tapped inner RNN layer; and each scope's tapped parts of attention.
        self._rnns: set[str] = set()
        self._attention_parts: dict[str, set[str]] = defaultdict(set)
        # How many of the modules that hold tapped ops are running.
        self._depth = 0
        for tap in taps:
            if tap.slots and tap.key != OUTPUT:
                group = _TapGroup(SlotMatcher(tap.slots))
                self.groups.setdefault((tap.key, tap.side), group).taps.append(tap)
                if (call := tap.slots[0].calls[0]).module is None:
                    scope, _, name = tap.key.rpartition("/")
                    if call.derived:
                        self._attention_parts[scope].add(name)
                    else:
                        (self._rnns if call.fused else self._ops[name]).add(scope)

    @property
    def scopes(self) -> set[str]:
        """The modules that hold tapped ops; the model itself is the empty name."""
        return self._rnns.union(self._attention_parts, *self._ops.values())

    def enter_scope(self, _: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self.__enter__()

    def leave_scope(self, _: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.__exit__(None, None, None)

    def leave_scopes(self) -> None:
        """Leave the mode after an interruption, which skips even the hooks that always run."""
        while self._depth > 0:
            self.leave_scope(None)

    def capture(self, key: str, side: CallSide, value: Any) -> None:
        group = self.groups[key, side]
        if group.repeat is None or not group.repeat.holds():
            slot, exact = group.matcher.match(sites.current_site(self._root))
            group.taking = [tap for tap in group.taps if tap.takes(slot)]
            is_looped = slot is not None and slot.looped
            group.repeat = sites.SameSiteCheck(self._root) if is_looped else None
            if exact:
                self._pending -= {tap for tap in group.taking if not tap.looped}
        for tap in group.taking:
            part = trees.pick(value, tap.path)
            self.values[tap].append((self._snapshot(part), self._awaiting_gradient(part)))
        self._stop_if_allowed()

    def _snapshot(self, value: Any) -> Any:
        """A copy of a tapped value, since the model may go on to change it in place."""
        self._copying = True
        try:
            return trees.map_tensors(self._copy, value)
        finally:
            self._copying = False

    def _copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_nested:
            return tensor.clone()
        # On its fused path, `nn.TransformerEncoder` hands its layers nested tensors.
        callers = (f for f in sites.frames(self._root) if f.f_code is _ENCODER_FORWARD)
        size = next((frame.f_locals["src"].shape[:2] for frame in callers), None)
        return tensor.to_padded_tensor(0.0, size and (*size, tensor.size(-1)))

    def _awaiting_gradient(self, value: Any) -> Any:
        """`value`, if a reentrant checkpoint has put its gradient off."""
        put_off = self._gradients and not torch.is_grad_enabled()
        if put_off and sites.in_reentrant_checkpoint(self._root):
            return value, list(map(private.version, trees.tensors_in(value)))
        return None

    def note_unseen(self, key: str, side: CallSide, value: Any) -> None:
        if side == "input":
            site = self._names.loops.locate(self._root)
            call = ModuleCall(key, site, None, self._names.modules[key], self._snapshot(value))
            call.looped = bool(self._names.loops.over_steps(site))
            self.unseen.append(call)
        else:
            call = next(call for call in reversed(self.unseen) if call.key == key)
            call.output = self._snapshot(value)

    def loops_ended(self, matcher: SlotMatcher, slots: tuple[CallSlot, ...], _: Any) -> None:
        slot, exact = matcher.match(sites.current_site(self._root))
        if exact and slot in slots:
            self._pending -= {tap for tap, values in self.values.items() if tap.looped and values}
            self._stop_if_allowed()

    def _stop_if_allowed(self) -> None:
        if self.stop is not None and not self._pending:
            raise _StopRun

    def _scope(self) -> str:
        keys = self._names.keys
        return next((keys[m] for m in sites.running_modules(self._root) if m in keys), "")

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = control.control_name(func)
        if name is not None:
            result = self._control(control.ControlCall.unpack(name, args))
        elif (name := _op_name(func)) in recurrent.RNN_KERNELS and self._scope() in self._rnns:
            result = self._by_layer(func, args)
        else:
            result = func(*args, **(kwargs or {}))
        wanted = name in self._ops and not self._copying and trees.tensors_in(result, 0)
        if wanted and (scope := self._scope()) in self._ops[name]:
            self.capture(f"{scope}/{name}", "output", result)
        if name in attention.KERNELS and (scope := self._scope()) in self._attention_parts:
            parts = attention.shapes(name, args, kwargs or {}).keys()
            for part in parts & self._attention_parts[scope]:
                derived = attention.derive(name, part, args, kwargs or {})
                self.capture(f"{scope}/{part}", "output", derived)
        return result

    def _refuse_checkpoint(self, what: str) -> None:
        if self._gradients and sites.is_checkpointed(self._root):
            raise Unsupported(
                f"{self._names.role} runs {what} under activation checkpointing, whose second "
                "pass would not match the first. Leave that part out of the checkpoint."
            )

    def _control(self, call: control.ControlCall) -> Any:
        self._refuse_checkpoint(call.name)

        def body(index: int, *operands: Any) -> control.BodyResult:
            with self:
                return call.body(index, *operands)

        return call.structured(call.run([partial(body, i) for i in range(len(call.functions))]))

    def _by_layer(self, kernel: Callable[..., Any], args: Sequence[Any]) -> Any:
        caller = recurrent.stock_caller(self._root)
        if caller is None:
            return kernel(*args)
        self._refuse_checkpoint("an RNN with a tapped inner layer")
        result, layers = recurrent.run_by_layer(kernel, args, recurrent.batch_order(caller))
        for index, layer in enumerate(layers):
            if (key := recurrent.layer_key(self._scope(), index), "output") in self.groups:
                self.capture(key, "output", layer)
        return result


def _final_value(tap: Tap, copy: Any, original: Any) -> Any:
    """The tapped value. What a reentrant checkpoint returns gets its gradient only afterwards."""
    if original is None:
        return copy
    value, versions = original
    tensors = trees.tensors_in(value)
    if list(map(private.version, tensors)) == versions and any(x.requires_grad for x in tensors):
        return value
    raise Unsupported(
        f"'{tap.name}' is made inside a reentrant checkpoint, where it has no gradient. "
        "Checkpoint with use_reentrant=False."
    )


def _described(value: Any) -> Any:
    return trees.abstract(lambda x: Value(x.shape, x.dtype) if isinstance(x, Tensor) else x, value)


def run_live(
    model: nn.Module,
    names: Names,
    arguments: Arguments,
    taps: Sequence[Tap],
    *,
    control_flow: bool,
    compiled: bool,
    stop: EarlyStop | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Run the model. Returns its output (None if it was stopped), and each tap's value by name."""
    names.follow_replacements(taps)
    run = _LiveRun(names, taps, sys._getframe(), stop)
    try:
        output = _call(model, names, arguments, run, control_flow=control_flow, compiled=compiled)
        return output, _gather(names, run, output)
    finally:
        del run  # it refers to this frame, and a cycle would keep the step's tensors alive


def _needs_whole_model(model: nn.Module, names: Names, scopes: set[str]) -> bool:
    """Whether the function mode must span the whole model.

    Only a mode around `nn.TransformerEncoder` stops it giving its layers nested tensors.
    """
    outer = {".".join(x.split(".")[:depth]) for x in scopes for depth in range(x.count(".") + 1)}
    around = (names.modules.get(key, model) for key in outer)
    return not scopes <= names.modules.keys() or any(
        isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor for module in around
    )


def _call(
    model: nn.Module,
    names: Names,
    arguments: Arguments,
    run: _LiveRun,
    *,
    control_flow: bool,
    compiled: bool,
) -> Any:
    unseen = {tap.key for tap in run.values if not tap.slots}
    with ExitStack() as stack:
        stack.callback(run.groups.clear)  # they hold frames too
        attach = {"input": hooks.before_call, "output": hooks.after_call}
        for key, side in run.groups:
            if key in names.modules:
                attach[side](stack, names.modules[key], partial(run.capture, key, side))
        for key in unseen:
            for side in ("input", "output"):
                attach[side](stack, names.modules[key], partial(run.note_unseen, key, side))
        if run.stop is not None and (end_of_loops := run.stop.after_loops) is not None:
            ended = partial(run.loops_ended, SlotMatcher(end_of_loops.slots), end_of_loops.chosen)
            hooks.before_call(stack, names.modules[end_of_loops.key], ended)
        if control_flow:
            stack.enter_context(control.intercepting())
        elif compiled and (run.groups or unseen):  # compiled code would not call the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        scopes = run.scopes
        if control_flow or (scopes and (compiled or _needs_whole_model(model, names, scopes))):
            stack.enter_context(run)
        elif scopes:  # a mode slows every op, so the rest of the model runs without it
            stack.callback(run.leave_scopes)
            for module in {names.modules[scope] for scope in scopes}:
                hooks.before_call(stack, module, run.enter_scope)
                hooks.after_call(stack, module, run.leave_scope, always=True)
        with suppress(_StopRun):
            return model(*arguments[0], **arguments[1])
    return None


def _gather(names: Names, run: _LiveRun, output: Any) -> dict[str, Any]:
    """Each tap's value by name, once the run is over."""
    variables: dict[str, Any] = {}
    if run.unseen:
        names.learn_calls(
            replace(call, input=_described(call.input), output=_described(call.output))
            for call in run.unseen
        )
    for tap, captured in run.values.items():
        values = [_final_value(tap, *pair) for pair in captured]
        if tap.key == OUTPUT:
            values = [trees.pick(output, tap.path)]
        elif not tap.slots:
            tap = names.tap(tap.name) or tap
            values = [tap.part(call) for call in tap.select(run.unseen)]
        variables[tap.name] = combine(tap.name, values, tap.looped, tap.step)
    return variables
