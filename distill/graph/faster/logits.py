"""Logits that are not computed yet: a head's input and weights, and what is done to its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.graph import modes, operators, trees
from distill.graph.faster.deferred import Deferred

# With numbers for their other arguments, these treat each row alike: scaling and soft-capping.
POINTWISE = frozenset("mul div tanh float double to contiguous clone".split())
REGROUPING = frozenset({"view", "reshape", "flatten"})

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Head:
    # `[rows, width]`
    hidden: Tensor
    # `[classes, width]`
    weight: Tensor
    bias: Tensor | None
    # What the product is computed in: autocast's choice, or the weight's own.
    dtype: torch.dtype
    # The weight and the bias as they are now, for logits that are read after an update.
    kept: tuple[Tensor, Tensor | None]

    @cached_property
    def cast(self) -> Tensor:
        return self.weight.detach().to(self.dtype)

    def whole(self) -> Tensor:
        given = (x if x is None else x.to(self.dtype) for x in (self.hidden, *self.kept))
        return modes.run_within(modes.Context(None, ()), functional.linear, *given)  # type: ignore[no-any-return]


class Logits(Deferred):
    head: Head
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, hidden: Tensor, weight: Tensor, bias: Tensor | None, trains: bool) -> "Logits":
        lowered = dict(modes.autocast_state()).get(weight.device.type)
        dtype = weight.dtype if lowered is None or weight.dtype is torch.float64 else lowered
        kept: Any = tuple(x.clone() if trains and x is not None else x for x in (weight, bias))
        head = Head(hidden.flatten(0, -2), weight, bias, dtype, kept)
        sources = trees.tensors_in((hidden, weight, bias))
        gradient = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
        return cls._made(head, (), (*hidden.shape[:-1], len(weight)), dtype, gradient)

    @classmethod
    def _made(
        cls, head: Head, steps: tuple[Step, ...], shape: Sequence[int], dtype: Any, gradient: bool
    ) -> "Logits":
        def make() -> Tensor:
            return finished(head.whole(), steps).view(*shape)

        made = cls.like(shape, dtype, head.hidden, gradient, make)
        made.head, made.steps = head, steps
        return made

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Any) -> Deferred | None:
        if self.requires_grad and not torch.is_grad_enabled():
            return None
        if name == "cross_entropy":
            return OwnLoss.of(self, func, args, kwargs)
        rest, head, steps = args[1:], self.head, self.steps
        if operators.written(func, name, args, kwargs) or trees.tensors_in((rest, kwargs)):
            return None
        name, devices = operators.variable_name(name), (str, torch.device, int)
        if name == "to" and any(isinstance(x, devices) for x in (*rest, *kwargs.values())):
            return None
        if name not in POINTWISE | REGROUPING | {"getitem"}:
            return None
        shell = func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *rest, **kwargs)
        if name in POINTWISE:
            steps += (lambda rows: func(rows, *rest, **kwargs),) * (
                name not in ("clone", "contiguous")
            )
        elif name == "getitem":
            index = rest[0] if isinstance(rest[0], tuple) else (rest[0],)
            if index[:-1] == (Ellipsis,) and isinstance(window := index[-1], slice):
                steps += (lambda rows: rows[:, window],)
            elif all(isinstance(x, slice) for x in index) and shell.shape[-1] == self.shape[-1]:
                hidden = head.hidden.view(*self.shape[:-1], -1)[index[: self.ndim - 1]]
                head = replace(head, hidden=hidden.flatten(0, -2))
            else:
                return None
        elif shell.dtype != self.dtype or shell.ndim < 2 or shell.shape[-1] != self.shape[-1]:
            return None
        return self._made(head, steps, shell.shape, shell.dtype, self.requires_grad)


def finished(rows: Tensor, steps: Sequence[Step]) -> Tensor:
    for step in steps:
        rows = step(rows)
    return rows


class OwnLoss(Deferred):
    """The mean cross-entropy that a model takes of its own logits."""

    logits: Logits
    target: Tensor
    ignore_index: int
    label_smoothing: float

    @classmethod
    def of(cls, logits: Logits, func: Any, args: Sequence[Any], kwargs: Any) -> "OwnLoss | None":
        target, given = args[1], dict(kwargs)
        ignored, smoothing = given.pop("ignore_index", -100), given.pop("label_smoothing", 0.0)
        usual = all(
            value in (None, "mean") for value in given.values() if not torch.is_tensor(value)
        )
        plain = len(args) == 2 and usual and not trees.tensors_in(given)
        if (
            not plain
            or target.shape != logits.shape[:1]
            or logits.ndim != 2
            or logits.dtype.itemsize < 4
        ):
            return None
        made = cls.like(
            (),
            logits.dtype,
            target,
            logits.requires_grad,
            lambda: func(logits.computed(), target, **kwargs),
        )
        made.logits, made.target = logits, target
        made.ignore_index, made.label_smoothing = ignored, smoothing
        return made

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Any) -> Deferred | None:
        return self if name == "clone" else None  # as a tap asks for
