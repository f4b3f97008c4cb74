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
    """Of the gradient and of the variable, and their number. These add up over parts of both."""
    counts = gradient != 0  # which leaves out what is masked
    sides = gradient, torch.where(counts, variable.detach(), 0)
    lengths = [torch.linalg.vector_norm(widened(side)) ** 2 for side in sides]
    return torch.stack([*lengths, counts.sum().to(lengths[0])])


def _influence(tally: Tally, variables: Sequence[Tensor], measured: Tensor | None) -> Tensor:
    """|gradient| x |variable|: how much the loss would change if the variable doubled, at most.

    Neither the loss's scale nor the variable's matters once it is divided by this.
    """
    # The sum's gradient, because in half precision a mean's may round to zero.
    summed = tally.sum
    each = [measured]
    if measured is None:
        gradients = torch.autograd.grad(summed, variables, retain_graph=True, allow_unused=True)
        each = [
            squares(*pair) for pair in zip(gradients, variables, strict=True) if pair[0] is not None
        ]
    total = summed.new_zeros(())
    for slope, size, count in (own.sqrt() for own in each if isinstance(own, Tensor)):
        total += slope * size.maximum(count * _LEAST_SIZE)
    return Tally(total, tally.size).mean


class Balance(nn.Module):
    """Gives one over a running mean of a term's influence on the student's variables."""

    # Zero until there has been something to measure.
    influence: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("influence", torch.zeros((), dtype=torch.float32))
        self.calls = 0

    @property
    def is_due(self) -> bool:
        """Whether the next call measures."""
        return self.training and (self.calls < _EVERY or (self.calls + 1) % _EVERY == 0)

    @property
    def factor(self) -> Tensor:
        return torch.where(self.influence > 0, self.influence, 1).reciprocal_()

    def forward(self, tally: Tally, variables: Sequence[Tensor], measured: Any = None) -> Tensor:
        """`measured` has the `squares`, if the variable does not exist whole."""
        if self.training and tally.unscaled.requires_grad and variables:
            is_due, self.calls = self.is_due, self.calls + 1
            if is_due:
                old, new = self.influence, _influence(tally, variables, measured).to(self.influence)
                mixed = torch.where(old > 0, old.lerp(new, max(1 / self.calls, _LEAST_RATE)), new)
                old.copy_(torch.where(new.isfinite() & (new > 0), mixed, old))
        return self.factor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Only the device: half precision could not hold every scale.
        self.influence = self.influence.to(fn(self.influence).device)
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.calls)

    def set_extra_state(self, state: Any) -> None:
        self.calls = int(state)
