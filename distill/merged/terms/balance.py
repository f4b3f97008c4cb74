"""Make a term's influence independent of its scale."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from distill.losses import Tally
from distill.losses.base import widened

# A measurement costs a backward pass through the loss and its adapter, though not the model.
_EVERY = 10
_LEAST_RATE = 0.3
# A variable counts as at least this large in each element. Else one that starts near zero, as
# logits do, would get a gradient without bound.
_LEAST_SIZE = 0.25


def squares(gradient: Tensor, variable: Tensor) -> Tensor:
    """The squared lengths of a gradient and of its variable, and how many elements count.

    These add up over parts of both.
    """
    counts = gradient != 0  # which leaves out what is masked
    sides = gradient, torch.where(counts, variable.detach(), 0)
    lengths = [torch.linalg.vector_norm(widened(side)) ** 2 for side in sides]
    return torch.stack([*lengths, counts.sum().to(lengths[0])])


def _measurement(tally: Tally, variables: Sequence[Sequence[Tensor]], fused: Any) -> Tensor:
    """Numbers that add up over the parts of a batch, and then give the influence.

    They are each variable's `squares`, the influence of any scalars, and the term's count.
    """
    # The sum's gradient, because in half precision a mean's may round to zero.
    summed = tally.sum
    by_variable = [summed.new_zeros(3) for _ in variables] if fused is None else [fused]
    scalars = summed.new_zeros(())
    if fused is None:
        owned = [(index, x) for index, tensors in enumerate(variables) for x in tensors]
        tensors = [tensor for _, tensor in owned]
        gradients = torch.autograd.grad(summed, tensors, retain_graph=True, allow_unused=True)
        for (index, tensor), gradient in zip(owned, gradients, strict=True):
            if gradient is not None and tensor.ndim:
                by_variable[index] = by_variable[index] + squares(gradient, tensor)
            elif gradient is not None:  # a model's own loss: a mean over the part, not a slice
                scalars = scalars + _change(squares(gradient, tensor))
    count = torch.zeros_like(scalars) + tally.size
    return torch.cat([*by_variable, torch.stack([scalars, count])])


def _change(squared: Tensor) -> Tensor:
    """|gradient| x |variable|: how much the sum would change if the variable doubled, at most."""
    slope, size, count = squared.sqrt().unbind(-1)
    return slope * size.maximum(count * _LEAST_SIZE)


def _influence(measurement: Tensor) -> Tensor:
    """The term's influence. Divided by it, neither its scale nor its variable's matters."""
    total = _change(measurement[:-2].view(-1, 3)).sum() + measurement[-2]
    return Tally(total, measurement[-1]).mean


class Balance(nn.Module):
    """A term's balancing factor: one over a running mean of its influence on the student.

    Each call is a batch, unless it is held: the calls are then the parts of one, share a factor,
    and count once.
    """

    # Zero until there has been something to measure.
    influence: Tensor

    def __init__(self, variable_count: int) -> None:
        super().__init__()
        self.register_buffer("influence", torch.zeros((), dtype=torch.float32))
        self.calls = 0
        self._length = 3 * variable_count + 2
        # While it is held: the parts' measurements, whether to add to them, and if any part ran.
        self._parts: list[Tensor] | None = None
        self.collects = self.has_run = False

    @property
    def is_scheduled(self) -> bool:
        """Whether the next batch is measured."""
        return self.training and (self.calls < _EVERY or (self.calls + 1) % _EVERY == 0)

    @property
    def is_due(self) -> bool:
        """Whether the next call measures."""
        return self.is_scheduled and (self._parts is None or self.collects)

    @property
    def factor(self) -> Tensor:
        return torch.where(self.influence > 0, self.influence, 1).reciprocal_()

    def forward(
        self, tally: Tally, variables: Sequence[Sequence[Tensor]], fused: Any = None
    ) -> Tensor:
        """The factor, after any measurement that is due.

        `variables` has each one's tensors; `fused`, the `squares` of one that is not whole.
        """
        if not (self.training and tally.unscaled.requires_grad and any(variables)):
            return self.factor
        if self._parts is None:
            if self.is_due:
                self.update(_measurement(tally, variables, fused))
            self.calls += 1
        else:
            if self.is_due:
                self._parts.append(_measurement(tally, variables, fused).to(self.influence))
            self.has_run = True
        return self.factor

    def update(self, measurement: Tensor) -> None:
        """Move the running mean towards the influence on one whole batch."""
        old, new = self.influence, _influence(measurement).to(self.influence)
        rate = max(1 / (self.calls + 1), _LEAST_RATE)
        mixed = torch.where(old > 0, old.lerp(new, rate), new)
        old.copy_(torch.where(new.isfinite() & (new > 0), mixed, old))

    def hold(self) -> None:
        """Treat the calls from now on as parts of one batch."""
        self._parts, self.collects, self.has_run = [], False, False

    def collected(self) -> Tensor:
        """The measurement of all the parts since `hold`; zeros if the term ran in none."""
        return sum(self._parts or (), self.influence.new_zeros(self._length))

    def release(self, counts: bool) -> None:
        """End `hold`. With `counts`, the parts count as one batch."""
        self._parts = None
        if counts:
            self.calls += 1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Only the device: half precision could not hold every scale.
        self.influence = self.influence.to(fn(self.influence).device)
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.calls)

    def set_extra_state(self, state: Any) -> None:
        self.calls = int(state)
