"""A frozen module that is in both the student and a teacher runs once, in the teacher."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distill.errors import DistillError
from distill.graph import hooks, modes, trees
from distill.graph.program import Op
from distill.merged.members import Member


def _outermost(module: nn.Module, theirs: Mapping[nn.Module, str]) -> Iterator[nn.Module]:
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        yield from [child] if child in theirs and is_called else _outermost(child, theirs)


def shared_modules(student: Member, teacher: Member) -> dict[nn.Module, tuple[str, str]]:
    """Each with the student's name for it and the teacher's, who calls it once on one tensor."""
    found: dict[nn.Module, tuple[str, str]] = {}
    names = teacher.model.names
    if teacher.model.program.obstacle or student.model.program.obstacle:
        return found
    for module in _outermost(student.model.module, names.keys):
        key = names.keys[module]
        calls = [call for call in names.program.calls if call.module is module]
        ops = [
            x
            for x in names.program.body.steps
            if isinstance(x, Op) and f"{x.scope}.".startswith(f"{key}.")
        ]
        made = {value for op in ops for value in op.results}
        taken = {x for op in ops for x in op.reads if x.stored is None} - made
        if len(calls) != 1 or taken != {calls[0].input} or any(op.random for op in ops):
            continue
        try:
            is_kept = all(calls[0].input.storage not in op.writes for op in ops)
            if is_kept and list(module.parameters()) and names.variable(f"{key}:input"):
                found[module] = student.model.names.keys[module], key
        except (DistillError, AttributeError):
            continue
    return found


def is_frozen(module: nn.Module, key: str, wanted: Sequence[str]) -> bool:
    """Whether the student would run it just as the teacher does, and taps nothing inside it."""
    inside = any(name.startswith((f"{key}.", f"{key}/")) for name in wanted)
    trains = any(x.requires_grad for x in module.parameters()) and torch.is_grad_enabled()
    is_eval = not any(each.training for each in modes.all_modules(module))
    return is_eval and not (inside or trains or hooks.user_hook(module))


def answering(module: nn.Module, taken: Any, given: Any) -> Callable[..., Any]:
    """A `forward` that gives the teacher's result, if its input is the teacher's."""
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        x, *rest = *args, *kwargs.values()
        is_tensor = not rest and isinstance(x, Tensor) and isinstance(taken, Tensor)
        alike = (
            is_tensor and not x.requires_grad and (x.dtype, x.device) == (taken.dtype, taken.device)
        )
        return (
            trees.map_tensors(Tensor.clone, given)
            if alike and torch.equal(x, taken)
            else own(*args, **kwargs)
        )

    return forward
