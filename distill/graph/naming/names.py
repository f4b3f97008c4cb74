"""The name table of one model: from what users write to the calls that they mean."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.errors import ALL_VARIABLES, AmbiguousVariable, InputError, UnknownVariable, nearest
from distill.graph import hooks
from distill.graph.naming.orders import follow_orders
from distill.graph.naming.strides import framing_of
from distill.graph.naming.taps import CallSlot, SlotMatcher, Tap
from distill.graph.naming.trips import note_layers
from distill.graph.passes.infer_layouts import infer_layouts, layout_of
from distill.graph.program import Block, CallSide, ModuleCall, Program, Value
from distill.graph.recording.structure import MAIN
from distill.layout import UNKNOWN, Framing, Layout

_SUFFIX = re.compile(r"(?:@(?P<call>\d+)|(?P<input>:input)|\[(?P<part>[^\[\]]*)\])$")
_MAX_CALLS_SHOWN = 8


@dataclass(frozen=True)
class Variable:
    """A tensor that can be fetched or carry a loss, as it was on the example."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    block: str
    # "module", "op", "input" (a module's first) or "parameter" (buffers too).
    kind: str = "module"
    # What its axes mean, as far as the ops that made it tell.
    layout: Layout = field(default=Layout(""), repr=False)
    # The recorded call and value behind it; in a loop, those of one step.
    call: ModuleCall | None = field(default=None, repr=False, compare=False)
    value: Value | None = field(default=None, repr=False, compare=False)
    # The values of all its steps, if it stacks those of a loop.
    steps: tuple[Value, ...] = field(default=(), repr=False, compare=False)

    def framing(self, axis: int) -> Framing | None:
        """How the positions on an axis lie on the input. None if the ops do not tell."""
        if self.value is None or len(self.shape) != len(self.value.shape) + bool(self.steps):
            return None
        return framing_of(list(self.steps) or [self.value], axis, stacked=bool(self.steps))

    @property
    def origin(self) -> int | None:
        """Which of the model's input tensors its positions come from."""
        return self.value.meaning.origin if self.value else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.name, self.shape, self.dtype, self.block, self.kind, self.layout)

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"


def _stored(name: str, tensor: Tensor) -> Variable:
    layout = Layout(("b" + UNKNOWN * tensor.ndim)[: tensor.ndim])
    return Variable(name, tensor.shape, tensor.dtype, MAIN, "parameter", layout)


def _suffix(path: Iterable[Any]) -> str:
    return "".join(f"[{step}]" for step in path)


def _steps(tap: Tap) -> list[ModuleCall]:
    """The calls that make up a tap's value on the example, in the order run."""
    calls = sorted((call for slot in tap.chosen for call in slot.calls), key=lambda call: call.end)
    calls = [call for call in calls if not call.speculative] or calls[:1]
    if tap.step is not None:
        return calls[tap.step : tap.step + 1] or calls[-1:]
    return calls if tap.looped else calls[:1]


def _shapes(part: Any) -> dict[tuple[Any, ...], torch.Size]:
    return {path: x.shape for path, x in trees.named_leaves(part) if isinstance(x, Value)}


def _stacks(tap: Tap) -> bool:
    """Whether all the steps of a tap have the same shapes, and so can be stacked."""
    shapes = [_shapes(part) for call in _steps(tap) if (part := tap.part(call)) is not None]
    return all(step == shapes[0] for step in shapes)


class Names:
    """The variables of one model by name. It grows as later runs reach more modules and ops."""

    def __init__(self, model: nn.Module, role: str, program: Program) -> None:
        self.role = role
        self.modules: dict[str, nn.Module] = {}
        self.keys: dict[nn.Module, str] = {}
        self.blocks: dict[str, Block] = {}
        self.loops = program.loops
        # The run that most names come from, and the axis on which its inputs have their batch.
        self.program = program
        self.batch_axis = infer_layouts(program)
        # The example's tensors, if they are known; and the runs whose orders are not yet followed.
        self.inputs: Sequence[Tensor] | None = None
        self._unfollowed = [program]
        self._model = model
        self._slots: dict[str, tuple[CallSlot, ...]] = {}
        self._taps: dict[str, Tap] = {}
        self._used: set[int] = set()
        self.learn(program)

    def _follow_orders(self) -> None:
        """Work out the orders of new recordings. A merge alone needs none, so this is put off."""
        while self._unfollowed:
            program = self._unfollowed.pop()
            follow_orders(program, self.inputs if program is self.program else None)

    def _find_modules(self) -> None:
        self.modules = hooks.module_keys(self._model)
        self.keys = hooks.first_keys(self.modules)

    def follow_replacements(self, taps: Iterable[Tap]) -> None:
        """Notice a tapped module that the user has replaced since the merge."""
        for tap in taps:
            key = tap.key if tap.key in self.modules else tap.key.rpartition("/")[0]
            if key and hooks.module_at(self._model, key) is not self.modules.get(key):
                if hooks.module_at(self._model, key) is None:
                    raise UnknownVariable(f"{self.role} no longer has '{key}'. Merge it again.")
                self._find_modules()

    def learn(self, program: Program) -> None:
        """Add the modules, ops and blocks of a recording that are new."""
        self._find_modules()
        if self._slots and any(call.key not in self._slots for call in program.calls):
            infer_layouts(program)
            self._unfollowed.append(program)
        self._used |= {id(value.stored) for value in program.stored}
        self.blocks |= {b.name: b for b in program.blocks if b.name not in self.blocks}
        note_layers(program.calls)
        self.learn_calls(program.calls)

    def learn_calls(self, calls: Iterable[ModuleCall]) -> None:
        """Add the keys that are new. What a known name means never changes."""
        matchers: dict[str, SlotMatcher] = defaultdict(SlotMatcher)
        for call in calls:
            if call.key not in self._slots:
                matchers[call.key].learn(call)
        self._slots |= {key: tuple(matcher.slots) for key, matcher in matchers.items()}
        self._taps = {name: tap for name, tap in self._taps.items() if tap.slots}

    def __len__(self) -> int:
        """How many modules and ops have been seen to run."""
        return len(self._slots)

    def has_run(self, key: str) -> bool:
        return key in self._slots

    def stored(self) -> dict[str, Tensor]:
        """The model's parameters and buffers as they are now."""
        pairs = chain(
            self._model.named_parameters(remove_duplicate=False),
            self._model.named_buffers(remove_duplicate=False),
        )
        return {hooks.plain_path(name): tensor for name, tensor in pairs}

    def stored_at(self, name: str) -> Tensor | None:
        """One entry of `stored`, without a walk over the whole model."""
        path, _, last = name.rpartition(".")
        owner = hooks.module_at(self._model, path) if path else self._model
        owner = getattr(owner, "_orig_mod", owner)
        tables = () if owner is None else (owner._parameters, owner._buffers)
        return next((table[last] for table in tables if last in table), None)

    def _parse(self, name: str) -> tuple[str, int | None, CallSide, tuple[str, ...]] | None:
        """Split a name into its key, `@k`, side and `[parts]`. None if it has no known key."""
        key, call, path = name, None, list[str]()
        side: CallSide = "output"
        while key not in self._slots and key not in self.modules:
            if f"/{key}" in self._slots:
                return f"/{key}", call, side, tuple(path)
            suffix = _SUFFIX.search(key)
            if suffix is None or (suffix["call"] and call is not None):
                return None
            key = key[: suffix.start()]
            if suffix["call"]:
                call = int(suffix["call"])
            elif suffix["input"]:
                side = "input"
            else:
                path.insert(0, suffix["part"].strip("'\""))
        return self.keys[self.modules[key]] if key in self.modules else key, call, side, tuple(path)

    def key_of(self, name: str) -> str | None:
        """The module or op that `name` is about."""
        parsed = self._parse(name)
        return None if parsed is None else parsed[0]

    def stems(self) -> set[str]:
        """Every name, without `@k`, `:input` or parts."""
        return {*self._slots, *self.modules, *self.stored()}

    def has(self, name: str) -> bool:
        """Whether `name` is about something of this model's, even if it then proves wrong."""
        return (
            name in self._taps or self._parse(name) is not None or self.stored_at(name) is not None
        )

    def tap(self, name: str) -> Tap | None:
        """What `name` means; None for a parameter or buffer."""
        if name in self._taps:
            return self._taps[name]
        if not isinstance(name, str):
            raise InputError(f"A variable's name is a string such as 'layer2', not {name!r}.")
        parsed = self._parse(name)
        if parsed is None:
            if self.stored_at(name) is not None:
                return None
            raise self._unknown(name)
        key, call, side, path = parsed
        if key in self._slots:
            tap = self._choose(name, key, call, side, path)
            if all(tap.part(step) is None for step in _steps(tap)):
                raise self._unknown(name, within=key)
        else:
            self._check_callable(name, key)
            tap = Tap(name, key, side, path, (), ())
        self._taps[name] = tap
        return tap

    def tap_of(self, call: ModuleCall) -> Tap:
        """A tap on the input of a module's call."""
        slots = self._slots[call.key]
        chosen = tuple(slot for slot in slots if call.site in slot.sites)
        return Tap(call.key, call.key, "input", (), slots, chosen)

    def _choose(
        self, name: str, key: str, call: int | None, side: CallSide, path: tuple[str, ...]
    ) -> Tap:
        """The tap for a parsed name. Raises if it could mean several calls."""
        slots = self._slots[key]
        looped = [slot for slot in slots if slot.looped]
        module = slots[0].calls[0].module
        if call is not None and len(slots) == len(looped) == 1:
            return Tap(name, key, side, path, slots, slots, step=call)
        if call is not None:
            if call >= len(slots):
                raise self._unknown(name, within=key)
            return Tap(name, key, side, path, slots, (slots[call],))
        sole = module is not None and not looped
        tap = Tap(name, key, side, path, slots, slots, sole=sole)
        # A cell that also runs before or after its loop is still making steps.
        peeled = len(looped) == 1 and module is not None and bool(list(module.parameters()))
        if (len(slots) == 1 or peeled) and _stacks(tap):
            return tap
        calls = [str(x) for x in self._listed(key, side) if x.name.endswith(_suffix(path))]
        shown = [*calls[:_MAX_CALLS_SHOWN], "..."] if len(calls) > _MAX_CALLS_SHOWN else calls
        raise AmbiguousVariable(
            f"'{name}' is called several times in {self.role}. Choose one: {', '.join(shown)}."
        )

    def _check_callable(self, name: str, key: str) -> None:
        """Refuse a module that no input would call. One that the example missed is fine."""
        module = self.modules[key]
        inner = (self.keys.get(child) for child in module.modules())
        weights = {id(weight) for weight in module.parameters()} & self._used
        if weights:
            called = (self.modules[key] for key in self._slots if key in self.modules)
            weights -= {id(weight) for other in called for weight in other.parameters(False)}
        owner = self.modules.get(key.rpartition(".")[0], self._model)
        if isinstance(owner, torch.jit.ScriptModule):
            reason = "it is inside TorchScript"
        elif weights or any(key in self._slots for key in inner) or not _has_forward(module):
            reason = "its parts are used, but it is never called as a module"
        else:
            return
        raise self._unknown(name, because=reason)

    def _unknown(self, name: str, within: str | None = None, because: str = "") -> UnknownVariable:
        known = self.variables()
        if within is None:
            names = nearest(name, (n for n, x in known.items() if x.kind in ("module", "op")))
        else:
            side: CallSide = "input" if ":input" in name else "output"
            names = [variable.name for variable in self._listed(within, side)][:_MAX_CALLS_SHOWN]
        listed = ", ".join(str(known[near]) for near in names) or "none"
        reason = f": {because}" if because else ""
        return UnknownVariable(
            f"{self.role} has no variable '{name}'{reason}.\nNearest: {listed}. {ALL_VARIABLES}"
        )

    def _describe(self, tap: Tap) -> Iterator[Variable]:
        """The tensors that a tap gives."""
        self._follow_orders()
        steps = [call for call in _steps(tap) if tap.part(call) is not None]
        if not steps:
            return
        call = next((call for call in steps if call.looped), steps[0])
        kind = "input" if tap.side == "input" else "op" if call.module is None else "module"
        block = call.block.name if call.block else MAIN
        for path, value in trees.named_leaves(tap.part(call)):
            if isinstance(value, Value):
                shape, values = value.shape, [value]
                if stacked := tap.looped and tap.step is None:
                    shape = torch.Size([*shape[:1], len(steps), *shape[1:]])
                    parts = (trees.pick(tap.part(step), list(map(str, path))) for step in steps)
                    values = [part for part in parts if isinstance(part, Value)]
                name, layout = tap.name + _suffix(path), layout_of(values, stacked)
                trips = tuple(values) if stacked else ()
                yield Variable(name, shape, value.dtype, block, kind, layout, call, value, trips)

    def _listed(self, key: str, side: CallSide) -> Iterator[Variable]:
        return chain.from_iterable(map(self._describe, self._listed_taps(key, side)))

    def _listed_taps(self, key: str, side: CallSide) -> list[Tap]:
        slots, suffix = self._slots[key], ":input" if side == "input" else ""
        if len(slots) > 1:
            taps = [
                Tap(f"{key}@{k}{suffix}", key, side, (), slots, (s,)) for k, s in enumerate(slots)
            ]
            taps = list(filter(_stacks, taps))
        elif _stacks(whole := Tap(key + suffix, key, side, (), slots, slots)):
            taps = [whole]
        else:
            steps = range(len(_steps(whole)))
            taps = [Tap(f"{key}@{k}{suffix}", key, side, (), slots, slots, k) for k in steps]
        return taps

    def variable(self, name: str) -> Variable | None:
        """The one tensor that `name` means; None if no run has reached it yet."""
        tap = self.tap(name)
        if tap is None:
            tensor = self.stored_at(name)
            assert tensor is not None
            return _stored(name, tensor)
        if not tap.slots:
            return None
        tensors = list(self._describe(tap))
        if len(tensors) == 1 and tensors[0].name == name:
            return tensors[0]
        if packed := self._packed(tap, tensors):
            return packed
        listed = ", ".join(map(str, tensors[:_MAX_CALLS_SHOWN])) or "it holds none"
        raise AmbiguousVariable(
            f"'{name}' of {self.role} is not one tensor. Choose a part: {listed}."
        )

    def _packed(self, tap: Tap, parts: list[Variable]) -> Variable | None:
        """A packed sequence as a loss sees it: padded, batch first."""
        shell = getattr(tap.part(_steps(tap)[0]), "shell", None)
        if not isinstance(shell, nn.utils.rnn.PackedSequence) or tap.looped:
            return None
        data, sizes, *orders = parts
        batch = orders[0].shape[0] if orders else -1  # of a sorted batch, only values tell
        shape = torch.Size([batch, sizes.shape[0], *data.shape[1:]])
        layout = Layout("bs" + UNKNOWN * (len(shape) - 2), padded=data.layout.padded)
        layout = layout.with_features(len(shape) - 1)
        return replace(data, name=tap.name, shape=shape, layout=layout)

    def variables(self) -> dict[str, Variable]:
        """Every tensor with a name, in the order made; then parameters and buffers."""
        taps = [tap for key in self._slots for tap in self._listed_taps(key, "output")]
        taps += [t for k in self._slots if k in self.modules for t in self._listed_taps(k, "input")]
        taps.sort(key=lambda tap: tap.time(_steps(tap)[0]))
        variables = [variable for tap in taps for variable in self._describe(tap)]
        for name, tensor in self.stored().items():
            if self._parse(name) is None:
                variables.append(_stored(name, tensor))
        return {variable.name: variable for variable in variables}


def _has_forward(module: nn.Module) -> bool:
    """Whether a module or one of its classes, other than `nn.Module` itself, defines `forward`."""
    return any("forward" in vars(x) for x in (module, *type(module).__mro__) if x is not nn.Module)
