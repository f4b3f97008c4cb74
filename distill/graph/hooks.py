"""Name a model's modules, find the user's hooks, and attach ours for one run in one thread."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from distill.graph import private
from distill.graph.modes import all_modules

OUTPUT = "output"
# The hooks of these packages only observe, or are part of how their models work.
_TRUSTED = ("transformers.", "torch.utils.module_tracker", __name__)
_FORWARD = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD = ("_backward_pre_hooks", "_backward_hooks")

# A replacement for a module's `forward`. It takes that `forward`, and then its arguments.
StandIn = Callable[..., Any]
_replacing = threading.Lock()


def plain_path(path: str) -> str:
    """A module's or parameter's path without `torch.compile`'s wrappers."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def module_keys(model: nn.Module) -> dict[str, nn.Module]:
    """Every name of every submodule. One that is called `output` becomes `self.output`."""
    modules: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        modules.setdefault(plain_path(path), module)
    return {
        f"self.{key}" if key == OUTPUT else key: module for key, module in modules.items() if key
    }


def first_keys(modules: dict[str, nn.Module]) -> dict[nn.Module, str]:
    """Each module's name. One that is registered under several is known by its first."""
    return {module: key for key, module in reversed(modules.items())}


def module_at(model: nn.Module, key: str) -> nn.Module | None:
    """The submodule that has the name `key` now."""
    module: nn.Module | None = model
    for part in (OUTPUT,) if key == f"self.{OUTPUT}" else key.split("."):
        if module is not None and "_orig_mod" in module._modules:
            module = module._modules["_orig_mod"]
        if module is None or part not in module._modules:
            return None
        module = module._modules[part]
    return module


def is_compiled(model: nn.Module) -> bool:
    return any(
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in all_modules(model)
        if not isinstance(module, torch.jit.ScriptModule)
    )


def first_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's first argument, whether it was passed by position or by keyword."""
    if args or not kwargs:
        return args[0] if args else None
    code = getattr(original_forward(module), "__code__", None)
    declared = code.co_varnames[1 : code.co_argcount] if code else ()
    return kwargs[next((name for name in declared if name in kwargs), next(iter(kwargs)))]


class _Hook:
    """A module hook that does nothing in other threads, nor in a copy of the module."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function, self._thread = function, threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    def __call__(self, module: nn.Module, *args: Any) -> None:
        if self._function is not None and threading.get_ident() == self._thread:
            self._function(*args)


def on_call(
    stack: ExitStack, module: nn.Module, hook: Callable[[tuple[Any, ...], dict[str, Any]], None]
) -> None:
    """Give `hook` the module's arguments and keywords at each call, until `stack` closes."""
    # Unbound, because a scripted module disables the method, though hooks work on it.
    handle = nn.Module.register_forward_pre_hook(module, _Hook(hook), with_kwargs=True)
    stack.callback(handle.remove)


def before_call(stack: ExitStack, module: nn.Module, hook: Callable[[Any], None]) -> None:
    """Like `on_call`, with only the first input."""
    on_call(stack, module, lambda args, kwargs: hook(first_input(module, args, kwargs)))


def after_call(
    stack: ExitStack, module: nn.Module, hook: Callable[[Any], None], always: bool = False
) -> None:
    """Give `hook` the module's output at each call, until `stack` closes."""
    on_output = _Hook(lambda _, output: hook(output))
    handle = nn.Module.register_forward_hook(module, on_output, always_call=always)
    stack.callback(handle.remove)


class _Forward:
    """A module's `forward` while some threads have stand-ins for it."""

    def __init__(self, module: nn.Module) -> None:
        self.original, self.was_attribute = module.forward, "forward" in vars(module)
        self.__wrapped__ = self.original
        self.by_thread: dict[int, list[Callable[..., Any]]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.original, memo)

    def current(self) -> Callable[..., Any]:
        return self.by_thread.get(threading.get_ident(), [self.original])[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.current()(*args, **kwargs)


def original_forward(module: nn.Module) -> Callable[..., Any]:
    forward = module.forward
    return forward.original if isinstance(forward, _Forward) else forward


def _replace(module: nn.Module, stand_in: StandIn) -> None:
    with _replacing:
        if not isinstance(module.forward, _Forward):
            vars(module)["forward"] = _Forward(module)
        forward = vars(module)["forward"]
        replaced = partial(stand_in, forward.current())
        forward.by_thread.setdefault(threading.get_ident(), []).append(replaced)


def _put_back(module: nn.Module, forward: _Forward) -> None:
    with _replacing:
        stand_ins = forward.by_thread[threading.get_ident()]
        stand_ins.pop()
        if not stand_ins:
            del forward.by_thread[threading.get_ident()]
        if not forward.by_thread and vars(module).get("forward") is forward:
            del vars(module)["forward"]
            if forward.was_attribute:
                vars(module)["forward"] = forward.original


@contextmanager
def replaced_forwards(stand_ins: Mapping[nn.Module, StandIn]) -> Iterator[None]:
    """Replace modules' `forward` in this thread only. Their hooks still run around it."""
    with ExitStack() as stack:
        for module, stand_in in stand_ins.items():
            _replace(module, stand_in)
            stack.callback(_put_back, module, vars(module)["forward"])
        yield


def has_nested_encoder(model: nn.Module) -> bool:
    """Whether a function mode around `model` could change what it gives for padding."""
    encoders = (x for x in all_modules(model) if isinstance(x, nn.TransformerEncoder))
    return any(encoder.use_nested_tensor and not encoder.training for encoder in encoders)


def forward_hooks(model: nn.Module) -> list[Callable[..., Any]]:
    tables = (getattr(module, kind) for module in all_modules(model) for kind in _FORWARD)
    return [hook for table in tables for hook in table.values()]


def user_hook(model: nn.Module, backward: bool = False) -> str | None:
    """Where the user has a forward hook, or a backward hook, in `model`."""

    def is_users(table: dict[int, Any]) -> bool:
        packages = (getattr(hook, "__module__", None) or "" for hook in table.values())
        return any(not package.startswith(_TRUSTED) for package in packages)

    kinds = _BACKWARD if backward else _FORWARD
    if any(is_users(private.global_hooks(kind)) for kind in kinds):
        return "every module"
    for module in all_modules(model):
        if any(getattr(module, kind) and is_users(getattr(module, kind)) for kind in kinds):
            name = next(name for name, other in model.named_modules() if other is module)
            return f"'{name}'" if name else "the model itself"
    return None


def has_global_hooks() -> bool:
    return any(private.global_hooks(kind) for kind in _FORWARD)
