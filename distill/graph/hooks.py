"""Module names, and hooks: ours, which never outlast a run, and the user's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from distill.graph.modes import all_modules

OUTPUT = "output"
# The hooks of these packages only observe, or are part of how their models work.
_TRUSTED = ("transformers.", "torch.utils.module_tracker")
_FORWARD = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD = ("_backward_pre_hooks", "_backward_hooks")


def plain_path(path: str) -> str:
    """A module's or parameter's path without `torch.compile`'s wrappers."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def module_keys(model: nn.Module) -> dict[str, nn.Module]:
    """Every name of every submodule. One that is called `output` becomes `self.output`."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        found.setdefault(plain_path(path), module)
    return {f"self.{key}" if key == OUTPUT else key: module for key, module in found.items() if key}


def first_keys(modules: dict[str, nn.Module]) -> dict[nn.Module, str]:
    """A module registered under several names is known by its first."""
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
    if args or not kwargs:
        return args[0] if args else None
    code = getattr(module.forward, "__code__", None)
    declared = code.co_varnames[1 : code.co_argcount] if code else ()
    return kwargs[next((name for name in declared if name in kwargs), next(iter(kwargs)))]


def on_call(stack: ExitStack, module: nn.Module, hook: Callable[[Any, Any], None]) -> None:
    """Give `hook` the module's arguments and keywords at each call, until `stack` closes."""
    # Unbound, because a scripted module disables the method, though hooks work on it.
    handle = nn.Module.register_forward_pre_hook(
        module, lambda _, args, kwargs: hook(args, kwargs), with_kwargs=True
    )
    stack.callback(handle.remove)


def before_call(stack: ExitStack, module: nn.Module, hook: Callable[[Any], None]) -> None:
    """Like `on_call`, with only the first input."""
    on_call(stack, module, lambda args, kwargs: hook(first_input(module, args, kwargs)))


def after_call(
    stack: ExitStack, module: nn.Module, hook: Callable[[Any], None], always: bool = False
) -> None:
    """Give `hook` the module's output at each call, until `stack` closes."""
    handle = nn.Module.register_forward_hook(
        module, lambda _, __, output: hook(output), always_call=always
    )
    stack.callback(handle.remove)


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module's hooks still run, around the stand-in."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            del vars(module)["forward"]
            vars(module).update({} if own is None else {"forward": own})


def forward_hooks(model: nn.Module) -> list[Callable[..., Any]]:
    tables = (getattr(module, kind) for module in all_modules(model) for kind in _FORWARD)
    return [hook for table in tables for hook in table.values()]


def user_hook(model: nn.Module, backward: bool = False) -> str | None:
    """Where the user has a forward hook, or a backward hook, in `model`."""

    def is_users(table: dict[int, Any]) -> bool:
        homes = (getattr(hook, "__module__", None) or "" for hook in table.values())
        return any(not home.startswith(_TRUSTED) for home in homes)

    kinds = _BACKWARD if backward else _FORWARD
    if any(is_users(getattr(torch_module, f"_global{kind}")) for kind in kinds):
        return "every module"
    for module in all_modules(model):
        if any(getattr(module, kind) and is_users(getattr(module, kind)) for kind in kinds):
            name = next(name for name, other in model.named_modules() if other is module)
            return f"'{name}'" if name else "the model itself"
    return None


def has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global{kind}") for kind in _FORWARD)
