"""Say where in a model an exception arose: its block, module, op, input shapes and line."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from types import FrameType, TracebackType
from typing import Any

from torch import Tensor, nn

from distill import trees
from distill.errors import DistillError, ModelError
from distill.graph import hooks, sites
from distill.graph.describe import describe_arguments, describe_value

_FORWARDS = ("forward", "_conv_forward")


def _expression(step: TracebackType) -> str:
    """The code that was running in a frame."""
    code = step.tb_frame.f_code
    first, last, start, end = next(islice(code.co_positions(), step.tb_lasti // 2, None))
    lines = linecache.getlines(code.co_filename, step.tb_frame.f_globals)[(first or 1) - 1 : last]
    if not lines:
        return ""
    lines[-1] = lines[-1].encode()[:end].decode(errors="ignore")
    lines[0] = lines[0].encode()[start:].decode(errors="ignore")
    return " ".join("".join(lines).split())


def _operands(expression: str, frame: FrameType) -> str:
    """The tensors that an expression names, in words."""
    values: dict[str, Any] = {}
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(expression)):
            if isinstance(node, ast.Name):
                values[node.id] = frame.f_locals.get(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                owner = frame.f_locals.get(node.value.id)
                weights = owner._parameters | owner._buffers if isinstance(owner, nn.Module) else {}
                values[ast.unparse(node)] = weights.get(node.attr)
    return ", ".join(
        f"{name} {describe_value(value)}"
        for name, value in values.items()
        if isinstance(value, Tensor | tuple | list) and trees.tensors_in(value, 0)
    )


def _location(error: BaseException, model: nn.Module) -> list[str]:
    """A line each for the block, the module, the op and the source line that raised."""
    steps: list[TracebackType] = []
    step = error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    not_ours = [x for x in steps if not sites.is_ours(x.tb_frame.f_code)]
    in_model = [x for x in not_ours if not sites.is_library(x.tb_frame.f_code)]
    loops = [loop for x in in_model for loop in sites.step_loops_in(x.tb_frame, x.tb_lasti)]
    lines = [f"block: {f'the loop at {loops[-1]}' if loops else 'main'}"]
    keys = hooks.first_keys(hooks.module_keys(model)) | {model: "the model itself"}
    calls = [x.tb_frame.f_locals for x in steps if sites.is_module_call(x.tb_frame)]
    if call := next((call for call in reversed(calls) if call["self"] in keys), None):
        module, arguments = call["self"], describe_arguments(call["args"], call["kwargs"])
        lines.append(f"module: {keys[module]} ({type(module).__name__}), given {arguments}")
    # The op is the last thing that a `forward`, or the model's own code, called.
    callers = [x for x in steps if x in in_model or x.tb_frame.f_code.co_name in _FORWARDS]
    if callers and callers[-1] in not_ours and (expression := _expression(callers[-1])):
        operands = _operands(expression, callers[-1].tb_frame)
        lines.append(f"op: {expression}, on {operands}" if operands else f"op: {expression}")
    if in_model:
        lines.append(f"line: {in_model[-1].tb_frame.f_code.co_filename}:{in_model[-1].tb_lineno}")
    return lines


def explain_error(error: BaseException, model: nn.Module) -> str:
    """An error's type and message, and where in `model` it arose."""
    return "\n  ".join([f"{type(error).__name__}: {error}", *_location(error, model)])


@contextmanager
def explained(role: str, model: nn.Module) -> Iterator[None]:
    """Raise a model's error again as a `ModelError` that says where it arose.

    The new error is of the old one's class too, so that users' handlers still catch it.
    """
    try:
        yield
    except (DistillError, StopIteration):
        raise
    except Exception as error:
        raise ModelError.like(error, f"{role} fails: {explain_error(error, model)}") from error
