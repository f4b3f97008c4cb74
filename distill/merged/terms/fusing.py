"""Which heads are computed together with their losses, and each such loss as a job on rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distill.errors import DistillError
from distill.graph import hooks, modes
from distill.graph.faster.logits import Logits, OwnLoss
from distill.graph.model import Model
from distill.graph.passes.find_heads import Found, find_head
from distill.graph.program import Program, Value
from distill.graph.teacher import Teacher
from distill.losses import CrossEntropy, ModelLoss, Tally, Task, chunked, masks
from distill.merged.terms.links import Link


class Heads:
    """Finds the head behind a variable, once for each recording."""

    def __init__(self) -> None:
        self._known: dict[tuple[Model, str], tuple[Program, tuple[Found, str] | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Heads, ()

    def _find(self, model: Model, name: str) -> tuple[Found, str] | None:
        program, tap = model.program, model.names.tap(name)
        calls = [] if tap is None or tap.looped else tap.select(program.calls)
        value = tap.part(calls[0]) if tap is not None and len(calls) == 1 else None
        found = find_head(program, value, model.frozen) if isinstance(value, Value) else None
        if found is None or not model.frozen:
            return None if found is None else (found, name)
        # A teacher's head is left out of its run, which gives what the head takes instead.
        for call in (x for x in reversed(program.calls) if not x.looped):
            for side, suffix in ((call.input, ":input"), (call.output, "")):
                try:
                    if side is found.hidden and model.names.variable(call.key + suffix):
                        return found, call.key + suffix
                except DistillError:  # it is called several times
                    continue
        return None

    def behind(self, model: Model, name: str) -> tuple[Found, str] | None:
        """The head, and the variable to run the model for."""
        if self._known.get((model, name), (None,))[0] is not model.program:
            self._known[model, name] = model.program, self._find(model, name)
        found = self._known[model, name][1]
        if found is None or not model.is_eager:
            return None
        if not isinstance(model, Teacher):
            return None if hooks.user_hook(model.module, backward=True) else found
        with modes.frozen(model.module):
            is_sure = (
                not model.fickle and model.program.holds() and not hooks.user_hook(model.module)
            )
        return found if is_sure else None


class Request(NamedTuple):
    link: Link
    target: Any
    mask: Any
    # What its mean will be multiplied by.
    factor: float | Tensor
    measure: Callable[[Tensor, Tensor], Tensor] | None


def _on_classes(logits: Logits, loss: CrossEntropy, target: Tensor, keep: Any) -> tuple[Any, ...]:
    wanted = loss.by_position(target, keep).flatten()
    alone = CrossEntropy(loss.label_smoothing, loss.ignore_index, -1)
    return (
        logits,
        None,
        wanted != loss.ignore_index,
        lambda x, _, rows: alone.tally(x, wanted[rows]).sum,
    )


def _work(request: Request, variables: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """The first fields of its job. None leaves it to the usual way, which names any mistake."""
    link, target, mask, *_ = request
    loss, ours = link.loss, variables[link.ends.student[0]]
    if isinstance(loss, ModelLoss):
        own = loss.own_number(ours) if request.measure is None else None
        if not (isinstance(own, OwnLoss) and own.is_pending and own.logits.is_pending):
            return None
        return _on_classes(
            own.logits, CrossEntropy(own.label_smoothing, own.ignore_index), own.target, None
        )
    if not (isinstance(ours, Logits) and ours.is_pending and link.takes_rows):
        return None
    keep = None if mask is None else masks.per_position(mask, ours, ours.ndim - 1).squeeze(-1)
    if not link.ends.teacher:
        if (
            not isinstance(target, Tensor)
            or target.is_floating_point()
            or target.shape != ours.shape[:-1]
        ):
            return None
        loss = loss.chosen(ours, target, None, ours.ndim - 1) if isinstance(loss, Task) else loss
        fits = isinstance(loss, CrossEntropy) and (not loss.shift or ours.ndim == 3)
        return _on_classes(ours, loss, target, keep) if fits else None  # type: ignore[arg-type]
    theirs, classes = variables[link.ends.teacher[0]], link.classes
    if (
        not isinstance(theirs, Tensor)
        or theirs.shape[:-1] != ours.shape[:-1]
        or isinstance(loss, CrossEntropy | Task)
    ):
        return None
    if classes is None and theirs.shape != ours.shape:
        return None
    counted = (
        ours.head.hidden.new_ones(len(ours.head.hidden), dtype=torch.bool)
        if keep is None
        else keep.flatten()
    )

    def summed(x: Tensor, y: Tensor, rows: Tensor) -> Tensor:
        # Another job may need rows that do not count here. Masking them all would take a pass.
        own = None if keep is None or (x.is_cpu and counted[rows].all()) else counted[rows]
        return loss.tally(x[:, :classes], y[:, :classes], own, axis=1).sum  # type: ignore[attr-defined,no-any-return]

    return ours, theirs, counted, summed


def fuse(
    requests: Sequence[Request], variables: Mapping[str, Any]
) -> dict[Link, tuple[Tally, Any]]:
    """The tally and the measure of each link that can be computed with its head."""
    by_head: dict[Any, list[tuple[Request, chunked.Job, Tensor]]] = defaultdict(list)
    for request in requests:
        try:
            work = _work(request, variables)
        except DistillError:
            continue
        if work is not None:
            size = work[2].sum()
            job = chunked.Job(*work, request.factor / size.clamp(min=1).double(), request.measure)  # type: ignore[call-arg]
            by_head[job.student.head].append((request, job, size))
    return {
        request.link: (Tally(total, size), measured)
        for own in by_head.values()
        for (request, _, size), (total, measured) in zip(
            own, chunked.fused([x[1] for x in own]), strict=True
        )
    }
