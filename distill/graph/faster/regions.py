"""`compile=True`: compile each block of a live model that has no tap inside it.

Like blocks share their compiled code, taps between them stay plain hooks, and loops stay Python.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from distill.graph import hooks, private
from distill.graph.naming.names import Names
from distill.graph.naming.taps import Tap

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# The compiler counts the shapes of all blocks of one class as recompilations of one function.
_MOST_VARIANTS = 64


def _blocks(names: Names, taps: Sequence[Tap], spared: Sequence[str]) -> Iterator[nn.Module]:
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


def _instead(compiled: Callable[..., Any]) -> hooks.StandIn:
    return lambda _, /, *args, **kwargs: compiled(*args, **kwargs)


class Regions:
    """The compiled blocks of one model."""

    def __init__(self) -> None:
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}
        self._chosen: dict[tuple[str, ...], list[nn.Module]] = {}

    @contextmanager
    def compiled(self, names: Names, taps: Sequence[Tap], spared: Sequence[str]) -> Iterator[None]:
        """`spared` has the keys of modules that run under a function mode."""
        key = (*(tap.name for tap in taps), *spared)
        if key not in self._chosen:
            self._chosen[key] = list(_blocks(names, taps, spared))
        for block in self._chosen[key]:
            if block not in self._compiled:
                self._compiled[block] = _instead(torch.compile(hooks.original_forward(block)))
        forwards = {block: self._compiled[block] for block in self._chosen[key]}
        with hooks.replaced_forwards(forwards), private.recompile_limit(_MOST_VARIANTS):
            yield
