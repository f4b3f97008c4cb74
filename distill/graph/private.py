"""PyTorch's private API, which a release of PyTorch may move or remove.

Each piece is looked up when it is used. Where one is missing, only the feature that needs it is
lost: it has a slower stand-in here, or raises `Unsupported`.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from distill.errors import Unsupported

# The packages that define `torch.cond` and its like.
CONTROL_FLOW_PACKAGES = ("torch._higher_order_ops", "functorch.experimental")
# The private modules that define tensors' methods, and decorators around stock functions.
WRAPPER_MODULES = ("torch._tensor", "torch._jit_internal", "torch.utils._contextlib")
# The modules that dispatch, differentiate, checkpoint or compile ops, and decide on no result.
MACHINERY = (
    *CONTROL_FLOW_PACKAGES,
    *("torch._ops", "torch._dynamo", "torch._compile", "torch.compiler", "torch._functorch"),
    *("torch._subclasses", "torch._guards", "torch.fx", "torch.autograd", "torch.amp"),
    *("torch.overrides", "torch.utils.checkpoint", "torch.utils._", "torch._library"),
)
_ONEDNN_LINEAR = "torch:ops.mkldnn._linear_pointwise.default"


@cache
def find(name: str) -> Any:
    """The object called `module:attribute`, or None if this PyTorch has none."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


def require(name: str, feature: str) -> Any:
    """Like `find`, for a piece that `feature` cannot do without."""
    piece = find(name)
    if piece is None:
        raise Unsupported(f"{feature} needs {name}, which PyTorch {torch.__version__} lacks.")
    return piece


def _is_instance(value: Any, name: str) -> bool:
    return isinstance(value, find(name) or ())


# Operators


def is_compilers_registry(value: Any) -> bool:
    """Whether it is `torch.compile`'s list of the modules made so far. Only compiling reads it."""
    return type(value).__module__ == "torch._dynamo.mutation_guard"


def is_operator(func: Any) -> bool:
    """Whether `func` is one of `torch.ops`."""
    return _is_instance(func, "torch._ops:OpOverload") or is_overload_packet(func)


def is_overload_packet(func: Any) -> bool:
    return _is_instance(func, "torch._ops:OpOverloadPacket")


def is_native(module: str, name: str) -> bool:
    """Whether the C function of this name is an op, and no part of PyTorch's machinery."""
    if module == "torch":
        return hasattr(find("torch._C:_VariableFunctions"), name)
    return module in ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")


def is_higher_order(func: Any) -> bool:
    return _is_instance(func, "torch._ops:HigherOrderOperator")


def operator_arguments(func: Any) -> list[torch.Argument]:
    """The arguments that one of `torch.ops` declares; of several overloads, the first's."""
    overload = getattr(func, func.overloads()[0]) if is_overload_packet(func) else func
    return list(overload._schema.arguments)


def is_bookkeeping(func: Any) -> bool:
    """Whether a call only switches gradients or marks a profile."""
    is_profiler = getattr(func, "__module__", None) == "torch._ops.profiler"
    return is_profiler or func is find("torch._C:_set_grad_enabled")


def name_in_generated_code(function: Callable[..., Any]) -> str:
    """The name that `torch.fx` would write for `function`; empty if that cannot be told."""
    qualified_name = find("torch.fx.node:_get_qualified_name")
    return "" if qualified_name is None else str(qualified_name(function))


def safe_softmax(scores: Tensor) -> Tensor:
    """A softmax over the last axis that gives zeros for a row that is wholly masked."""
    softmax: Tensor = require("torch:_safe_softmax", "An attention map")(scores, -1)
    return softmax


def pytree() -> Any:
    """The functions with which control-flow ops flatten their operands."""
    return require("torch.utils._pytree:", "A control-flow op")


@contextmanager
def nested_cond_operands() -> Iterator[None]:
    """Let `torch.cond` take nested operands, which it counts on the compiler to flatten."""
    module = find("torch._higher_order_ops.cond:")
    check = getattr(module, "validate_subgraph_args_types", None)
    if check is None:
        yield
        return
    module.validate_subgraph_args_types = lambda _: None
    try:
        yield
    finally:
        module.validate_subgraph_args_types = check


@contextmanager
def rnns_exportable_at_any_length() -> Iterator[None]:
    """Keep `torch.export` from fixing the number of steps of an LSTM or a GRU."""
    lstm, gru = (
        find(f"torch.export._patches:register_{kind}_while_loop_decomposition") or nullcontext
        for kind in ("lstm", "gru")
    )
    with lstm(), gru():
        yield


# Tensors


def version(tensor: Tensor) -> int:
    """A number that grows with each write in place, other than through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """The version counters of tensors that are known to have one."""
    return [tensor._version for tensor in tensors]


def is_any_autocast_on() -> bool:
    is_on = find("torch._C:_is_any_autocast_enabled")
    return True if is_on is None else bool(is_on())


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is a view of."""
    base: Tensor | None = getattr(tensor, "_base", None)
    return base


def assert_on_device(condition: Tensor, message: str) -> bool:
    """Have the device stop the program unless `condition` holds. False if it cannot."""
    check = find("torch:_assert_async")
    if check is None or condition.is_cpu or condition.is_mps:
        return False
    check(condition, message)
    return True


def set_gradient_hook(leaf: Tensor, hook: Callable[[Tensor], Any]) -> None:
    """`register_hook` for a new leaf, without the handle that takes most of its time."""
    if hasattr(Tensor, "_backward_hooks") and find("torch._C:DisableTorchFunction"):
        with without_modes():
            leaf._backward_hooks = OrderedDict({-1: hook})
    else:
        leaf.register_hook(hook)


def has_gradient_hook(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(getattr(tensor, "_backward_hooks", None))


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is a wrapper that `torch.vmap` or `torch.func.grad` made."""
    is_wrapped = find("torch._C._functorch:is_functorch_wrapped_tensor")
    if is_wrapped is None:
        return torch.func.debug_unwrap(tensor, recurse=False) is not tensor
    return bool(is_wrapped(tensor))


def is_fake(tensor: Tensor) -> bool:
    return type(tensor) is find("torch._subclasses.fake_tensor:FakeTensor")


def fake_tensors() -> AbstractContextManager[Any]:
    """A context in which ops give tensors that have shapes but no memory."""
    mode = require("torch._subclasses.fake_tensor:FakeTensorMode", "Tracing without values")
    return mode(allow_non_fake_inputs=True)  # type: ignore[no-any-return]


def real_tensors() -> AbstractContextManager[Any]:
    """A context in which `fake_tensors` has no effect."""
    return (find("torch._subclasses.fake_tensor:unset_fake_temporarily") or nullcontext)()


def has_wrapper_tensors() -> bool:
    """Whether `wrapper_tensor` and `as_plain_tensors` work."""
    return bool(
        find("torch:Tensor._make_wrapper_subclass")
        and find("torch._C:DisableTorchFunctionSubclass")
    )


def wrapper_tensor(cls: type[Tensor], shape: Iterable[int], **options: Any) -> Any:
    """An instance of a tensor subclass that has no memory."""
    return find("torch:Tensor._make_wrapper_subclass")(cls, shape, **options)


def as_plain_tensors() -> AbstractContextManager[Any]:
    """A context in which no subclass's `__torch_function__` is asked."""
    return find("torch._C:DisableTorchFunctionSubclass")()  # type: ignore[no-any-return]


def is_innermost_mode(mode: Any) -> bool:
    """Whether `mode` is the first function mode to see an op; for None, whether none is on."""
    innermost = find("torch.overrides:_get_current_function_mode")
    return bool(innermost and find("torch._C:DisableTorchFunction") and innermost() is mode)


def without_modes() -> AbstractContextManager[Any]:
    """A context in which no `__torch_function__` is asked. It needs `is_innermost_mode`."""
    return find("torch._C:DisableTorchFunction")()  # type: ignore[no-any-return]


# Tracing a step down to its kernels


class _NoDispatchMode:
    """The stand-in for a missing `TorchDispatchMode`. It raises when it is made."""

    def __init__(self) -> None:
        require(_DISPATCH_MODE, "A training graph")


_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
DispatchMode: Any = find(_DISPATCH_MODE) or _NoDispatchMode


def current_autograd_node() -> Any:
    """The node whose backward pass is running, or None."""
    return require("torch._C:_current_autograd_node", "A training graph")()


def autograd_node_number(node: Any) -> int:
    return int(node._sequence_nr())


def last_autograd_node_number() -> int:
    return int(require("torch.autograd:_get_sequence_nr", "A training graph")()) - 1


# Modules, the compiler and the hardware


def global_hooks(table: str) -> dict[int, Any]:
    """The hooks on every module, by the name of a module's own table of such hooks."""
    hooks: dict[int, Any] | None = find(f"torch.nn.modules.module:_global{table}")
    return {} if hooks is None else hooks


def compiler_is_loaded() -> bool:
    """Whether `torch.compile` has been imported, which takes a second or two."""
    return "torch._dynamo" in sys.modules


# It sets what is done with each function that runs, and returns what was set before. It is looked
# up once, since a call of `find` would itself be compiled.
_set_compiler = find("torch._C:_dynamo.eval_frame.set_eval_frame")
# `_call_without_compiler`, marked for the compiler once that is loaded.
_uncompiled: list[Callable[..., Any]] = []


def _call_without_compiler(function: Callable[..., Any], args: Any) -> Any:
    compiler = _set_compiler(None)
    try:
        return function(compiler or None, *args)
    finally:
        _set_compiler(compiler)


def call_uncompiled(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call `function(compiler, *args)` outside any `torch.compile`, whose compiler that is."""
    if _set_compiler is None:
        return torch.compiler.disable(function)(None, *args)
    if not _uncompiled:
        _uncompiled.append(torch.compiler.disable(_call_without_compiler, recursive=False))
    return _uncompiled[0](function, args)


def call_compiled(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` under the compiler that `call_uncompiled` held off."""
    before = _set_compiler(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        _set_compiler(before)


def recompile_limit(least: int) -> AbstractContextManager[Any]:
    """A context in which the compiler may make at least this many variants of one function."""
    config = find("torch._dynamo:config")
    if not hasattr(config, "recompile_limit"):
        return nullcontext()
    return config.patch(recompile_limit=max(config.recompile_limit, least))  # type: ignore[no-any-return]


def backward_compiled_at_once() -> AbstractContextManager[Any]:
    """A context in which a backward pass is compiled with its forward pass, and fails with it."""
    config = find("torch._functorch.config:")
    if not hasattr(config, "force_non_lazy_backward_lowering"):
        return nullcontext()
    return config.patch(force_non_lazy_backward_lowering=True)  # type: ignore[no-any-return]


def is_compiler_error(error: Exception) -> bool:
    """Whether `torch.compile` raised `error` while compiling, and not the code while it ran."""
    kinds = "TorchDynamoException", "FailOnRecompileLimitHit"
    return any(_is_instance(error, f"torch._dynamo.exc:{kind}") for kind in kinds)


def cpu_has_bfloat16() -> bool:
    is_supported = find("torch.cpu:_is_avx512_bf16_supported")
    return is_supported is not None and bool(is_supported())


@cache
def prefers_onednn() -> bool:
    """Whether this is an AMD CPU with AVX-512, on which MKL runs at half of oneDNN's speed."""
    cpu: Any = (find("torch.cpu:get_capabilities") or dict)()
    is_slow = torch.backends.mkl.is_available() and "AMD" in cpu.get("cpu_name", "")
    return bool(is_slow and cpu.get("avx512_f") and find(_ONEDNN_LINEAR))


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer as `torch.compile` runs it on a CPU. It has no gradient."""
    output: Tensor = find(_ONEDNN_LINEAR)(rows, weight, bias, "none", [], "")
    return output


def integer_product(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices of int8, in int32."""
    product: Tensor = require("torch:_int_mm", "An int8 teacher")(left, right)
    return product
