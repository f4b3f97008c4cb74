"""Prove from its code that the rest of a model's run writes no state, on any path.

Only then may a teacher's run end at its last needed value. The proof goes by names, so it fails
for much code that is in fact harmless.
"""

import dis
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from distill import trees
from distill.graph import modes, operators, private, sites
from distill.graph.bytecode import ControlFlow
from distill.graph.recording import c_calls
from distill.graph.recording.references import (
    References,
    nested_code,
    references_in,
    without_counters,
)
from distill.graph.recording.snapshot import same
from distill.graph.recording.state import ReachableState

# Code in these modules is known by the names of its functions, and is not read.
_KNOWN_MODULES = (
    *("torch.nn.modules.", "torch.nn.functional", "torch.nn.parameter", "torch.nn.utils.rnn"),
    *private.WRAPPER_MODULES,
    *("torch.functional", "torch.autograd.grad_mode", "torch.amp.", "logging"),
)
# The methods of stock modules that only compute or look.
_HARMLESS_METHODS = frozenset(
    "forward children named_children modules get_submodule items keys values".split()
)
# Python calls these for an object that is being made or copied, and no other.
_CONSTRUCTORS = frozenset(
    "__init__ __new__ __post_init__ __setstate__ __init_subclass__ __replace__ __annotate__".split()
)
_WRITING_BUILTINS = c_calls.IMPURE_BUILTINS | {"setattr", "delattr", "next", "vars", "__dict__"}
_WRITING_TENSORS = frozenset("out inplace max_norm batch_norm instance_norm numpy backward".split())
_ENDS_OF_STATEMENTS = ("POP_TOP", "STORE_ATTR", "STORE_GLOBAL", "POP_JUMP")


def _statements(code: CodeType) -> Iterator[list[tuple[int, dis.Instruction]]]:
    """Runs of instructions, with their places, that each end in a store, a test or a discard."""
    run: list[tuple[int, dis.Instruction]] = []
    for place, item in enumerate(dis.get_instructions(code)):
        run.append((place, item))
        if item.opname.startswith((*_ENDS_OF_STATEMENTS, "STORE", "RESUME")):
            yield run
            run = []
    yield run


def _unfinished(flow: ControlFlow, place: int) -> list[dis.Instruction]:
    """A running function's code, less the statements that are over and left nothing behind."""
    first = min((loop.start for loop in flow.loops_at(place)), default=place)
    rest: list[dis.Instruction] = []
    for run in filter(None, _statements(flow.code)):
        end, last = run[-1]
        depth = sum(dis.stack_effect(item.opcode, item.arg, jump=False) for _, item in run)
        if not (end < first and depth == 0 and last.opname.startswith(_ENDS_OF_STATEMENTS)):
            rest += [item for _, item in run]
    return rest


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) or trees.is_plain(value)


def _same_code(first: Any, second: Any) -> bool:
    return (_is_data(first) and _is_data(second)) or same(first, second)


class _CodeReader:
    """Reads all the code that a model can still reach, until it meets a way to write."""

    def __init__(self, model: nn.Module, running: sites.Site) -> None:
        self.state, self._modules = ReachableState(model), modes.all_modules(model)
        forwards = {getattr(module.forward, "__code__", None) for module in self._modules[1:]}
        # The functions that are under way, and are entered nowhere else as far as is known.
        self._running = {
            flow.code: _unfinished(flow, place)
            for depth, (flow, place) in enumerate(running)
            if flow.code not in forwards and not sites.loops_around(running[:depth])
        }
        self._loads: Counter[str] = Counter()
        self._used: list[References] = []
        self._read: set[FunctionType] = set()

    def _is_skipped(self, function: FunctionType) -> bool:
        owner, _, name = function.__qualname__.rpartition(".")
        return name in _CONSTRUCTORS and owner.rpartition(".")[2] not in self.state.read

    def _is_known_harmless(self, function: FunctionType, name: str) -> bool:
        is_method = "." in function.__qualname__
        if not str(function.__module__).startswith("torch.nn.modules.") or not is_method:
            return not self._draws(function.__name__)
        # `to` and its like are mostly a tensor's, whose writing methods end in an underscore.
        return name in _HARMLESS_METHODS or name.startswith("__") or hasattr(Tensor, name)

    def _draws(self, name: str) -> bool:
        if "dropout" in name or "attention" in name:  # in eval mode, if it is told the mode
            named = any("dropout_p" in used.keywords for used in self._used)
            return "training" not in self.state.read and ("dropout" in name or named)
        return operators.may_draw(name)

    def _enter(self, function: FunctionType) -> bool:
        """Read a function's code. Returns False if it assigns to state."""
        for code in nested_code(function.__code__):
            instructions = self._running.get(code) or list(dis.get_instructions(code))
            instructions = without_counters(instructions)
            used = references_in(code, instructions)
            if used.assigned or not _WRITING_BUILTINS.isdisjoint(used.read):
                return False
            self._loads.update(
                item.argval
                for item in instructions
                if "LOAD" in item.opname and type(item.argval) is str
            )
            self._used.append(used)
            self.state.enter(code, function.__globals__, used)
        return True

    def _next_function(self) -> FunctionType | None:
        for function, origin in self.state.functions:
            if function.__code__ in self._running:
                calls = self._loads[origin.attribute] + (origin.attribute == "forward")
                if calls > 1 or self.state.routes[id(function)] > 1:
                    del self._running[function.__code__]
                    return function
            is_known = str(function.__globals__.get("__name__")).startswith(_KNOWN_MODULES)
            if not (is_known or function in self._read or self._is_skipped(function)):
                return function
        return None

    def _changes_state_in_place(self) -> bool:
        """Whether some code names a tensor or a container of the model's, and some code writes."""
        state = self.state
        names = {name for used in self._used for name in used.names | used.keywords}
        reflects = any(used.reflects for used in self._used)
        writes_items = any(used.writes_items for used in self._used)
        names_tensor = (
            reflects
            or any(origin.attribute in names for _, origin in state.tensors.values())
            or any(
                word in name for name in names for word in ("parameter", "buffers", "state_dict")
            )
        )
        writes_tensor = (
            any(name.endswith("_") and not name.endswith("__") for name in names)
            or not _WRITING_TENSORS.isdisjoint(names)
            or any(vars(module).get("inplace") for module in self._modules)
        )
        names_container = reflects or any(origin.attribute in names for origin in state.containers)
        writes_container = not names.isdisjoint(
            c_calls.CHANGING_METHODS | c_calls.CHANGING_FUNCTIONS
        )
        return (names_tensor and (writes_items or writes_tensor)) or (
            names_container and (writes_items or writes_container)
        )

    def _uses_the_unknown(self) -> bool:
        """Whether it can reach a random generator, or anything whose workings cannot be read."""
        state = self.state
        unread = [(x, origin.attribute) for x, origin in state.functions if x not in self._read]
        harmless = (self._is_skipped(x) or self._is_known_harmless(x, name) for x, name in unread)
        methods = (name for name in state.read if hasattr(Tensor, name))
        return (
            bool(state.opaque or state.generators)
            or not all(harmless)
            or not all(c_calls.is_pure(x) and not self._draws(x.__name__) for x in state.builtins)
            or any(map(operators.may_draw, methods))
            or any(vars(module).get("max_norm") for module in self._modules)
            or any("_random_samples" in module._buffers for module in self._modules)
        )

    def is_harmless(self) -> bool:
        while (function := self._next_function()) is not None:
            self._read.add(function)
            if not self._enter(function):
                return False
        return not (self._uses_the_unknown() or self._changes_state_in_place())


def prove_harmless(model: nn.Module, running: sites.Site) -> Callable[[], bool] | None:
    """A test that the proof still holds, or None if the rest of a run might write or draw.

    `running` is the site from which the rest would be skipped.
    """
    reader = _CodeReader(model, running)
    return reader.state.snapshot.guard(_same_code) if reader.is_harmless() else None
