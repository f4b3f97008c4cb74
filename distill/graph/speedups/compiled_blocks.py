"""`compile=True`: compile each block of a live model that has no tap inside it.

Like blocks share their compiled code, taps between them stay plain hooks, and loops stay Python. A
`torch.compile` around a merged program comes to the same, since compiled code would hide the taps.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from distill.graph import hooks, private
from distill.graph.naming.names import Names
from distill.graph.naming.taps import Tap

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# The compiler counts the shapes of all blocks of one class as recompilations of one function.
_MAX_VARIANTS = 64
# The user's compiler, while `outside_compiler` holds it off.
_outer_compiler: ContextVar[Any] = ContextVar("outer_compiler", default=None)


def _with_compiler(compiler: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    token = _outer_compiler.set(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        _outer_compiler.reset(token)


def outside_compiler(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as plain Python. A `torch.compile` around the caller only gets its blocks."""
    if not private.compiler_is_loaded():
        return function(*args, **kwargs)
    return private.call_uncompiled(_with_compiler, function, args, kwargs)


def is_compiler_outside() -> bool:
    """Whether `outside_compiler` is holding a `torch.compile` off."""
    return _outer_compiler.get() is not None


def _blocks(names: Names, taps: Sequence[Tap], spared: Sequence[str]) -> Iterator[nn.Module]:
    """The outermost repeated blocks that hold no tap, no loop and no `spared` module."""
    looped = [call.key for call in names.program.calls if call.looped or call.fused]
    inner = [*(tap.key for tap in taps), *looped, *(f"{key}/" for key in spared)]
    # An op's tap needs a function mode around all of its module.
    watched = [key.rpartition("/")[0] for key in inner if "/" in key]
    taken: list[str] = []
    for key, module in names.modules.items():
        holder = names.modules.get(key.rpartition(".")[0])
        repeats = isinstance(holder, _CONTAINERS) and not isinstance(module, _CONTAINERS)
        if (
            repeats
            and module._modules
            and key not in looped
            and not any(x.startswith((f"{key}.", f"{key}/")) for x in inner)
            and not any(not x or key.startswith(f"{x}.") for x in (*watched, *taken))
        ):
            taken.append(key)
            yield module


@dataclass
class Compiler:
    """Compiles the blocks of all the models of one merged program."""

    # Whether a failure only ends the compiling, with a warning, and not the run.
    is_optional: bool
    has_failed: bool = False

    def stand_in(self, forward: Callable[..., Any]) -> hooks.StandIn:
        """A block's `forward`, compiled at its first call."""
        # As one graph, a block has done nothing yet when it fails, so it can be run again.
        compiled = cache(partial(torch.compile, forward, fullgraph=self.is_optional))
        if self.is_optional:
            return partial(self._attempt, compiled)
        return lambda _, /, *args, **kwargs: compiled()(*args, **kwargs)

    def _attempt(
        self, compiled: Callable[[], Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.has_failed:
            return plain(*args, **kwargs)
        function = None
        try:
            function = compiled()
            with private.backward_compiled_at_once():
                return function(*args, **kwargs)
        except Exception as error:
            if function is not None and not private.is_compiler_error(error):
                raise
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
        output = plain(*args, **kwargs)  # if the fault is the model's own, this raises it
        self.has_failed = True
        warnings.warn(f"Compiling failed, so the run goes on without it. {reason}", stacklevel=2)
        return output


class CompiledBlocks:
    """The compiled blocks of one model."""

    def __init__(self) -> None:
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}
        self._chosen: dict[tuple[str, ...], list[nn.Module]] = {}

    def stand_ins(
        self, names: Names, taps: Sequence[Tap], spared: Sequence[str], compiler: Compiler | None
    ) -> dict[nn.Module, hooks.StandIn]:
        """A compiled `forward` for each block, if there is a `compiler` or one waits outside.

        `spared` has the keys of modules that run under a function mode.
        """
        outer = _outer_compiler.get()
        if outer is None and (compiler is None or compiler.has_failed):
            return {}
        key = (*(tap.name for tap in taps), *spared)
        if key not in self._chosen:
            self._chosen[key] = list(_blocks(names, taps, spared))
        if outer is not None or compiler is None:
            return dict.fromkeys(self._chosen[key], partial(private.call_compiled, outer))
        for block in self._chosen[key]:
            if block not in self._compiled:
                self._compiled[block] = compiler.stand_in(hooks.original_forward(block))
        return {block: self._compiled[block] for block in self._chosen[key]}


@contextmanager
def compiled(stand_ins: dict[nn.Module, hooks.StandIn]) -> Iterator[None]:
    """A context in which the blocks run their compiled `forward`."""
    with hooks.replaced_forwards(stand_ins), private.recompile_limit(_MAX_VARIANTS):
        yield
