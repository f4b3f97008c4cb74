"""Which functions written in C a model may call, and still be replayed from its recorded ops.

The lists are of what is known to be safe. Any other function may read or change the world.
"""

import re
from types import ClassMethodDescriptorType, FrameType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from distill import trees
from distill.graph import private, sites

_C_METHODS = (MethodDescriptorType, ClassMethodDescriptorType)
# What these modules' functions do depends on their arguments alone, and stays within them.
_PURE_MODULES = frozenset(
    """builtins math cmath _operator itertools _functools functools collections _collections types
    _abc re _sre _struct _heapq _bisect _contextvars _weakref _json _string unicodedata decimal
    _typing _warnings _statistics numpy optree""".split()
)
IMPURE_BUILTINS = frozenset("open input globals eval exec compile breakpoint __import__".split())
# The ways to change a list, dict, set or deque by a call.
CHANGING_METHODS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove clear sort reverse
    rotate add discard update difference_update intersection_update symmetric_difference_update
    setdefault move_to_end __setitem__ __delitem__ __iadd__""".split()
)
CHANGING_FUNCTIONS = frozenset(
    """heappush heappop heapify heapreplace heappushpop insort insort_left insort_right setitem
    delitem iadd __setitem__ __delitem__ __iadd__ _count_elements fill put copyto""".split()
)
_PURE_FUNCTIONS = {
    "sys": "_getframe _getframemodulename exc_info exception intern getrecursionlimit".split(),
    "_thread": "get_ident allocate_lock acquire release __enter__ __exit__".split(),
    "posix": ["fspath"],
    "nt": ["fspath"],
    "time": ["sleep"],
}
# PyTorch's own bookkeeping. The recorder notes the state of gradients and autocast with each op.
_TORCH_BOOKKEEPING = re.compile(
    r"autocast|grad_enabled|torch_function|_log_api_usage|_tracing_state|^apply$|^get_state$"
    r"|^_parse_to$|isCurrentStreamCapturing|isInBadFork"
)
_TORCH_GETTER = re.compile(r"(^|_)(get|is|are|has)[_A-Z]")


def _module_of(builtin: Any) -> str:
    owner = builtin.__self__
    if isinstance(owner, ModuleType):
        return str(builtin.__module__ or owner.__name__)
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    defining = (k for k in kinds if isinstance(vars(k).get(builtin.__name__), _C_METHODS))
    return str(builtin.__module__ or next(defining, object).__module__)


def full_name(builtin: Any) -> str:
    return f"{_module_of(builtin).partition('.')[0]}.{builtin.__name__}"


def _is_torch_op(builtin: Any, module: str) -> bool:
    """Whether a function mode is shown its calls, or it only handles sizes."""
    owner = builtin.__self__
    if isinstance(owner, torch.Tensor | torch.Size):
        return True
    return private.is_native(module, builtin.__name__)


def is_pure(builtin: Any) -> bool:
    """Whether all that a call reads and does is in its arguments, or in the recording."""
    module, name = _module_of(builtin), builtin.__name__
    package = module.partition(".")[0]
    if package == "torch":
        return _is_torch_op(builtin, module) or bool(_TORCH_BOOKKEEPING.search(name))
    if package in _PURE_MODULES:
        return not (isinstance(builtin.__self__, ModuleType) and name in IMPURE_BUILTINS)
    return name in _PURE_FUNCTIONS.get(package, ())


def is_setting(builtin: Any) -> bool:
    """Whether it tells one of PyTorch's global settings, so that a guard can ask it again."""
    if not _module_of(builtin).startswith("torch") or not _TORCH_GETTER.search(builtin.__name__):
        return False
    try:
        return trees.is_plain(builtin())
    except (TypeError, RuntimeError):  # it takes arguments, or needs absent hardware
        return False


def is_for_machinery(frame: FrameType | None) -> bool:
    """Whether a frame runs a part of PyTorch that only carries ops out, or helps one that does."""
    while frame is not None and sites.is_library(frame.f_code):
        if str(frame.f_globals.get("__name__")).startswith(private.MACHINERY):
            return True
        frame = frame.f_back
    return False
