"""Tell, without running it, what a model's code names, and whether it has a control-flow op.

The example may not take the path that has one, and a missed op would give wrong gradients.
Looking for them in every step would slow every model down.
"""

from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from distill.graph import sites
from distill.graph.hooks import forward_hooks
from distill.graph.modes import all_modules
from distill.graph.ops.control import RUNNERS
from distill.graph.private import CONTROL_FLOW_PACKAGES
from distill.graph.recording.c_objects import cell_contents
from distill.graph.recording.namespaces import in_library


def _names(code: CodeType) -> set[str]:
    nested = (_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*nested)


def _members(holder: Any, names: set[str]) -> Iterator[Any]:
    kinds = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
    for kind in kinds:
        members = getattr(kind, "__dict__", {})
        yield from (members[name] for name in names & members.keys())


def _is_control_op(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__", "")
    return function.__name__ in RUNNERS and module.startswith(CONTROL_FLOW_PACKAGES)


class CodeSummary(NamedTuple):
    """A summary of what a model's code can reach on any path."""

    has_control_flow: bool
    # The attributes and globals that it names. With a control-flow op, only some of them.
    names: set[str]
    # It can call code that asks no `__torch_function__`, such as a custom autograd function.
    has_foreign_code: bool = True


def _is_foreign(value: Any) -> bool:
    owner = value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else value
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return True
    if isinstance(value, BuiltinFunctionType):
        return not in_library(value.__module__ or "builtins")
    return isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule)


def reaches_control_flow(model: nn.Module) -> bool:
    return summarize_code(model).has_control_flow


def summarize_code(model: nn.Module) -> CodeSummary:
    """Follow names from each `forward` through globals, closures, attributes and classes."""
    names = {"forward", "__call__"}
    modules = all_modules(model)
    holders: list[Any] = [*modules]
    waiting: list[Any] = forward_hooks(model)
    seen: dict[int, Any] = {id(module): module for module in modules}
    searched: tuple[int, int] | None = None
    while searched != (len(names), len(holders)):
        searched = len(names), len(holders)
        waiting += [member for holder in holders for member in _members(holder, names)]
        while waiting:
            value = waiting.pop()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, FunctionType):
                if _is_control_op(value):
                    return CodeSummary(has_control_flow=True, names=names)
                waiting.append(getattr(value, "__wrapped__", None))
                if not sites.is_library(value.__code__):
                    used = _names(value.__code__)
                    if any(name.startswith(CONTROL_FLOW_PACKAGES) for name in used):  # an import
                        return CodeSummary(has_control_flow=True, names=names)
                    names |= used
                    waiting += [value.__globals__[key] for key in used & value.__globals__.keys()]
                    waiting += value.__defaults__ or ()
                    waiting += map(cell_contents, value.__closure__ or ())
            elif isinstance(value, (MethodType, classmethod, staticmethod, property, partial)):
                waiting += [
                    getattr(value, key, None) for key in ("__func__", "fget", "func", "args")
                ]
            elif isinstance(value, (list, tuple, dict)):
                items = dict.values(value) if isinstance(value, dict) else value
                waiting += filter(callable, items)
            elif isinstance(value, (type, ModuleType)) or hasattr(type(value), "__weakref__"):
                holders.append(value)
    is_foreign = "apply" in names or any(map(_is_foreign, seen.values()))
    return CodeSummary(has_control_flow=False, names=names, has_foreign_code=is_foreign)
