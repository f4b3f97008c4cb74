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
from distill.graph.describe import arguments_described, described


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
    """The tensors that it names."""
    found: dict[str, Any] = {}
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(expression)):
            if isinstance(node, ast.Name):
                found[node.id] = frame.f_locals.get(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                owner = frame.f_locals.get(node.value.id)
                own = owner._parameters | owner._buffers if isinstance(owner, nn.Module) else {}
                found[ast.unparse(node)] = own.get(node.attr)
    holding = (
        (name, x)
        for name, x in found.items()
        if isinstance(x, Tensor | tuple | list) and trees.tensors_in(x, 0)
    )
    return ", ".join(f"{name} {described(value)}" for name, value in holding)


def whereabouts(error: BaseException, model: nn.Module) -> list[str]:
    steps: list[TracebackType] = []
    step = error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    calls = [x.tb_frame for x in steps if sites.is_module_call(x.tb_frame)]
    own = [
        x
        for x in steps
        if not sites.is_library(x.tb_frame.f_code) and not sites.is_ours(x.tb_frame.f_code)
    ]
    loops = [x for each in own for x in sites.step_loops_in(each.tb_frame, each.tb_lasti)]
    lines = [f"block: {f'the loop at {loops[-1]}' if loops else 'main'}"]
    keys = hooks.first_keys(hooks.module_keys(model)) | {model: "the model itself"}
    for frame in [x for x in calls if x.f_locals["self"] in keys][-1:]:
        module, given = frame.f_locals["self"], (frame.f_locals["args"], frame.f_locals["kwargs"])
        lines.append(
            f"module: {keys[module]} ({type(module).__name__}), given {arguments_described(*given)}"
        )
    # The op is the last thing that a `forward`, or the model's own code, called.
    ops = [
        x for x in steps if x in own or x.tb_frame.f_code.co_name in ("forward", "_conv_forward")
    ]
    for last in (x for x in ops[-1:] if not sites.is_ours(x.tb_frame.f_code)):
        expression = _expression(last)
        operands = _operands(expression, last.tb_frame)
        lines += [f"op: {expression}" + f", on {operands}" * bool(operands)] * bool(expression)
    lines += [f"line: {x.tb_frame.f_code.co_filename}:{x.tb_lineno}" for x in own[-1:]]
    return lines


def explanation(error: BaseException, model: nn.Module) -> str:
    return "\n  ".join([f"{type(error).__name__}: {error}", *whereabouts(error, model)])


@contextmanager
def explained(role: str, model: nn.Module) -> Iterator[None]:
    """The new error is of the old one's class too, so that users' handlers still catch it."""
    try:
        yield
    except (DistillError, StopIteration):
        raise
    except Exception as error:
        raise ModelError.like(error, f"{role} fails: {explanation(error, model)}") from error
