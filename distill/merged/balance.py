"""Make a term's influence independent of its scale."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from distill.losses import Tally

# A measurement costs a backward pass through the loss and its adapter, though not the model.
_EVERY = 10
_LEAST_RATE = 0.3
# A variable counts as at least this large in each element. Else one that starts near zero, as
# logits do, would get a gradient without bound.
_LEAST_SIZE = 0.25


def _influence(tally: Tally, variables: Sequence[Tensor]) -> Tensor:
    """|gradient| x |variable|: how much the loss would change if the variable doubled, at most.

    Neither the loss's scale nor the variable's matters once it is divided by this.
    """
    # The sum's gradient, because in half precision a mean's may round to zero.
    summed = tally.sum
    gradients = torch.autograd.grad(summed, variables, retain_graph=True, allow_unused=True)
    total = summed.new_zeros(())
    for variable, gradient in zip(variables, gradients, strict=True):
        if gradient is not None:
            counts = gradient != 0  # which leaves out what is masked
            counted = torch.where(counts, variable.detach(), 0)
            slope, size = (torch.linalg.vector_norm(x.to(total.dtype)) for x in (gradient, counted))
            total += slope * size.maximum(counts.sum().sqrt() * _LEAST_SIZE)
    return Tally(total, tally.size).mean


class Balance(nn.Module):
    """Gives one over a running mean of a term's influence on the student's variables."""

    # Zero until there has been something to measure.
    influence: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("influence", torch.zeros((), dtype=torch.float32))
        self.calls = 0

    def forward(self, tally: Tally, variables: Sequence[Tensor]) -> Tensor:
        if self.training and tally.unscaled.requires_grad and variables:
            self.calls += 1
            if self.calls <= _EVERY or self.calls % _EVERY == 0:
                old, new = self.influence, _influence(tally, variables).to(self.influence)
                mixed = torch.where(old > 0, old.lerp(new, max(1 / self.calls, _LEAST_RATE)), new)
                old.copy_(torch.where(new.isfinite() & (new > 0), mixed, old))
        return torch.where(self.influence > 0, self.influence, 1).reciprocal_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Only the device: half precision could not hold every scale.
        self.influence = self.influence.to(fn(self.influence).device)
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.calls)

    def set_extra_state(self, state: Any) -> None:
        self.calls = int(state)
