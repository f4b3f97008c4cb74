"""Logits that are not computed yet: a head's input and weights, and what is done to its result."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from distill import trees
from distill.graph import modes, operators, private
from distill.graph.speedups.deferred import Deferred

# With numbers for their other arguments, these treat each row alike: scaling and soft-capping.
POINTWISE = frozenset("mul div tanh float double to contiguous clone".split())
REGROUPING = frozenset({"view", "reshape", "flatten"})

RowFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Head:
    """The operands of a linear layer, as they were when the model called it."""

    # `[rows, width]`
    hidden: Tensor
    # `[classes, width]`
    weight: Tensor
    bias: Tensor | None
    # What the product is computed in: autocast's choice, or the weight's own.
    dtype: torch.dtype

    @cached_property
    def cast(self) -> Tensor:
        return self.weight.detach().to(self.dtype)

    def whole(self) -> Tensor:
        """All the logits, as `[rows, classes]`."""
        operands = self.hidden, self.weight, self.bias
        cast = (x if x is None else x.to(self.dtype) for x in operands)
        return modes.run_within(modes.NO_AUTOCAST, functional.linear, *cast)  # type: ignore[no-any-return]


@dataclass
class _HeadResults:
    """The deferred tensors that came of one head. Reading one computes them all, in order.

    From then on they alias each other, and pass gradients on, just as they would have all along.
    """

    # What the head took.
    hidden: Tensor
    waiting: list[weakref.ref["_HeadResult"]] = field(default_factory=list)
    computed: list[weakref.ref[Tensor]] = field(default_factory=list)

    def compute(self) -> None:
        waiting, self.waiting = self.waiting, []
        for reference in waiting:
            if (member := reference()) is not None:
                self.computed.append(weakref.ref(member.materialize()))


class _HeadResult(Deferred):
    """A deferred tensor that is computed together with the others from its head."""

    results: _HeadResults

    def added_to(self, results: _HeadResults) -> Self:
        self.results = results
        results.waiting.append(weakref.ref(self))
        return self

    def materialize(self) -> Tensor:
        self.results.compute()
        return super().materialize()


class Logits(_HeadResult):
    """Deferred logits: a head's result, after any `steps` that treat each of its rows alike."""

    head: Head
    steps: tuple[RowFunction, ...]

    @classmethod
    def of(cls, hidden: Tensor, weight: Tensor, bias: Tensor | None, may_change: bool) -> "Logits":
        """The logits of a linear layer. `may_change` copies weights that might be written."""
        autocast_dtype = dict(modes.autocast_state()).get(weight.device.type)
        dtype = (
            weight.dtype
            if autocast_dtype is None or weight.dtype is torch.float64
            else autocast_dtype
        )
        if may_change:
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        rows = hidden.clone(memory_format=torch.contiguous_format).flatten(0, -2)
        head, shape = Head(rows, weight, bias, dtype), (*hidden.shape[:-1], len(weight))
        sources = trees.tensors_in((hidden, weight, bias))
        requires_grad = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
        logits = cls.like(shape, dtype, rows, requires_grad, lambda: head.whole().view(shape))
        logits.head, logits.steps = head, ()
        return logits.added_to(_HeadResults(rows))

    @property
    def has_gradient_hook(self) -> bool:
        """Whether it has since been computed, by someone who wants to see its gradient."""
        tensors = (reference() for reference in self.results.computed)
        return any(x is not None and private.has_gradient_hook(x) for x in tensors)

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Any) -> Deferred | None:
        if (self.requires_grad and not torch.is_grad_enabled()) or not operators.is_stock(func):
            return None
        if name == "cross_entropy":
            return DeferredCrossEntropy.of(self, func, args, kwargs)
        rest, head, steps = args[1:], self.head, self.steps
        if operators.written(func, name, args, kwargs) or trees.tensors_in((rest, kwargs)):
            return None
        name, devices = operators.variable_name(name), (str, torch.device, int)
        if name == "to" and any(isinstance(x, devices) for x in (*rest, *kwargs.values())):
            return None
        if name not in POINTWISE | REGROUPING | {"getitem"}:
            return None
        meta = func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *rest, **kwargs)
        if not meta.is_floating_point():
            return None
        if name in POINTWISE:
            if name not in ("clone", "contiguous"):
                steps += (lambda rows: func(rows, *rest, **kwargs),)
        elif name == "getitem":
            index = rest[0] if isinstance(rest[0], tuple) else (rest[0],)
            if index[:-1] == (Ellipsis,) and isinstance(window := index[-1], slice):
                steps += (lambda rows: rows[:, window],)
            elif all(isinstance(x, slice) for x in index) and meta.shape[-1] == self.shape[-1]:
                hidden = head.hidden.view(*self.shape[:-1], -1)[index[: self.ndim - 1]]
                head = replace(head, hidden=hidden.flatten(0, -2))
            else:
                return None
        elif meta.dtype != self.dtype or meta.ndim < 2 or meta.shape[-1] != self.shape[-1]:
            return None

        def make() -> Any:
            return func(self.materialize(), *rest, **kwargs)

        logits = self.like(meta.shape, meta.dtype, head.hidden, self.requires_grad, make)
        logits.head, logits.steps = head, steps
        return logits.added_to(self.results)


def apply_row_steps(rows: Tensor, steps: Sequence[RowFunction]) -> Tensor:
    """Some rows of a head's result, after the `steps` of its `Logits`."""
    for step in steps:
        rows = step(rows)
    return rows


class DeferredCrossEntropy(_HeadResult):
    """The deferred mean cross-entropy that a model takes of its own logits."""

    logits: Logits
    target: Tensor
    ignore_index: int
    label_smoothing: float

    @classmethod
    def of(
        cls, logits: Logits, func: Any, args: Sequence[Any], kwargs: Any
    ) -> "DeferredCrossEntropy | None":
        options = dict(kwargs)
        ignored, smoothing = options.pop("ignore_index", -100), options.pop("label_smoothing", 0.0)
        if len(args) != 2 or trees.tensors_in(options):
            return None
        is_mean = all(value in (None, "mean") for value in options.values())
        fits = logits.ndim == 2 and args[1].shape == logits.shape[:1]
        if not (is_mean and fits) or logits.dtype.itemsize < 4:
            return None
        target = args[1].clone()

        def make() -> Any:
            return func(logits.materialize(), target, **kwargs)

        loss = cls.like((), logits.dtype, target, logits.requires_grad, make)
        loss.logits, loss.target = logits, target
        loss.ignore_index, loss.label_smoothing = ignored, smoothing
        return loss.added_to(logits.results)

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Any) -> Deferred | None:
        if name != "clone":  # as a tap asks for
            return None
        options = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        return self.of(self.logits, functional.cross_entropy, (self.logits, self.target), options)
