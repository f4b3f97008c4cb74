"""A loss attached to variables, and the weighted sum of all such terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from distill.adapters import Projection, width_axis
from distill.errors import DistillError, InputError, ShapeMismatch
from distill.graph.names import Variable
from distill.losses import Loss, masks
from distill.merged.inputs import Declared


@dataclass
class Result:
    """What a merged program returns."""

    # The weighted sum of the terms.
    loss: Tensor
    # Each term's value before weighting.
    terms: dict[str, Tensor]
    # What the student returned.
    output: Any
    # The terms that are not in `terms`, because a variable of theirs did not run.
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ends:
    """Where a term's tensors come from: merged names, or for the last two also keywords."""

    student: str
    teacher: str | None
    target: str | None
    mask: str | None


def _padded(value: Any) -> tuple[Any, Tensor | None]:
    """A packed sequence as `[batch, steps, ...]` with its own mask; anything else as it is."""
    if not isinstance(value, PackedSequence):
        return value, None
    padded, lengths = pad_packed_sequence(value, batch_first=True)
    return padded, (torch.arange(padded.shape[1]) < lengths[:, None]).to(padded.device)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


class Term(nn.Module):
    """One loss with its weight and adapter."""

    def __init__(self, name: str, loss: Callable[..., Tensor], ends: Ends, weight: float) -> None:
        super().__init__()
        self.name, self.ends, self.weight = name, ends, weight
        self.loss = loss
        self.adapter: nn.Module | None = None
        self._takes_mask = "mask" in Declared.of(loss).names
        self._axis: int | None = None
        self._equal_shapes = ends.teacher is not None

    def fit(self, student: Variable | None, teacher: Variable | None, adapter: Any) -> None:
        """Choose the adapter, and check that the shapes will then agree."""
        known = (x.axis for x in (student, teacher) if x is not None and x.axis is not None)
        self._axis = next(known, None)
        if adapter != "auto":
            self.adapter = adapter
            self._equal_shapes &= isinstance(self.loss, Loss)
            if adapter is not None or not self._equal_shapes:
                return
        if student is None or teacher is None:
            return
        have, want = list(student.shape), list(teacher.shape)
        if -1 in (have[:1] + want[:1]):
            have[0] = want[0]
        axis = width_axis(have, want, self._axis)
        if axis is not None and adapter == "auto" and getattr(self.loss, "takes_adapter", True):
            self.adapter, self._axis = Projection(len(have), axis, have[axis], want[axis]), axis
            have[axis] = want[axis]
        if have != want:
            # A user's function may well reduce over the axis that differs. If it does not, it
            # fails by itself, unless the shapes broadcast.
            if isinstance(self.loss, Loss) or _broadcast(have, want):
                raise self._mismatch(student.shape, teacher.shape)
            self._equal_shapes = False

    def _mismatch(self, student: Sequence[int], teacher: Sequence[int]) -> ShapeMismatch:
        if getattr(self.loss, "takes_adapter", True):
            remedy = (
                "Only a difference in width gets an adapter by itself, and only if the example "
                "reaches both variables. Pick others, or pass adapter=<a module>; with a loss "
                "of your own that handles both shapes, pass adapter=None."
            )
        else:
            remedy = f"{type(self.loss).__name__} needs the same positions and classes in both."
        return ShapeMismatch(
            f"The student's '{self.ends.student}' is {list(student)}, but '{self.ends.teacher}' "
            f"is {list(teacher)}. {remedy}"
        )

    def forward(self, student: Any, teacher: Any, target: Any, mask: Any) -> Tensor:
        try:
            value = self._compute(student, teacher, target, mask)
        except DistillError as error:
            raise type(error)(f"In the loss '{self.name}': {error}") from None
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            shapes = [list(x.shape) for x in (student, teacher, target) if isinstance(x, Tensor)]
            raise InputError(f"The loss '{self.name}' fails on shapes {shapes}: {error}") from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise InputError(
                f"The loss '{self.name}' must return one number in a tensor, not {got}."
            )
        return value.reshape(()) if value.ndim else value

    def _compute(self, student: Any, teacher: Any, target: Any, mask: Any) -> Any:
        (student, own_mask), (teacher, teachers_mask) = _padded(student), _padded(teacher)
        reference = target if teacher is None else teacher
        if not isinstance(student, Tensor):
            raise InputError(f"'{self.ends.student}' is a {type(student).__name__}, not a tensor.")
        if isinstance(self.loss, Loss) and not isinstance(reference, Tensor):
            name = self.ends.teacher or self.ends.target
            raise InputError(f"'{name}' is a {type(reference).__name__}, not a tensor.")
        for lengths in (own_mask, teachers_mask):
            if lengths is not None:
                mask = lengths if mask is None else mask[:, : lengths.shape[1]] * lengths
        if self.adapter is not None:
            if mask is not None:  # a NaN under the mask would reach the adapter's gradient
                student = masks.zeroed(student, masks.spread(mask, student, self._axis))
            original, student = student, self.adapter(student)
        else:
            original = student
        if self._equal_shapes and student.shape != reference.shape:
            raise self._mismatch(original.shape, reference.shape)

        extra = {} if teacher is None or self.ends.target is None else {"target": target}
        if mask is None:
            return self.loss(student, reference, **extra)
        if self._takes_mask:
            if getattr(self.loss, "takes_adapter", False):
                mask = masks.spread(mask, student, self._axis)
            return self.loss(student, reference, mask=mask, **extra)
        student, reference = (self._kept(side, mask) for side in (student, reference))
        extra = {name: self._kept(value, mask) for name, value in extra.items()}
        return self.loss(student, reference, **extra) if len(student) else student.sum()

    def _kept(self, tensor: Tensor, mask: Tensor) -> Tensor:
        """The positions that count, as `[positions, ...]`."""
        axes = masks.covered_axes(mask, tensor.shape, self._axis)
        keep = masks.spread(mask, tensor, self._axis)
        axes = [axis for axis in axes if keep.shape[axis] == tensor.shape[axis]]
        keep = keep.reshape([tensor.shape[axis] for axis in axes])
        return tensor.movedim(axes, list(range(len(axes))))[keep]


class Terms(nn.Module):
    """The terms of a merged program, in the order added."""

    def add(self, term: Term) -> None:
        # Keyed by name, so that a state dict does not depend on the order of `add_loss` calls.
        self.add_module("term_" + term.name.replace("%", "%25").replace(".", "%2E"), term)

    def all(self) -> list[Term]:
        return [term for term in self._modules.values() if isinstance(term, Term)]

    def forward(
        self, variables: Mapping[str, Any], inputs: Mapping[str, Any], output: Any
    ) -> Result:
        """`variables` holds None for one that did not run; `inputs`, for one that is absent."""
        values: dict[str, Tensor] = {}
        total: Tensor | None = None
        skipped = []
        for term in self.all():
            ends = term.ends
            extras = [name for name in (ends.target, ends.mask) if name and name not in inputs]
            if any(
                variables[name] is None for name in (ends.student, ends.teacher, *extras) if name
            ):
                skipped.append(term.name)
                continue
            target, mask = (
                name and inputs.get(name, variables.get(name)) for name in (ends.target, ends.mask)
            )
            if ends.target is not None and target is None:
                raise InputError(f"The loss '{term.name}' needs '{ends.target}', but it is None.")
            teacher = variables[ends.teacher] if ends.teacher else None
            value = values[term.name] = term(variables[ends.student], teacher, target, mask)
            value = value if term.weight == 1 else value * term.weight
            total = value if total is None else total + value
        if total is None:
            total = torch.zeros((), requires_grad=bool(skipped) and torch.is_grad_enabled())
        return Result(total, values, output, tuple(skipped))
