"""The KL divergence that the losses on distributions share."""

import torch
from torch import Tensor

# Stands for the log of a probability of zero where that would make a loss infinite. It is about
# the least that float32 can exponentiate.
_FLOOR = -87.0


def softened(logits: Tensor, temperature: float, axis: int) -> Tensor:
    """Log-probabilities at a temperature."""
    return (logits if temperature == 1 else logits / temperature).log_softmax(axis)


def floored(logs: Tensor) -> Tensor:
    return logs.masked_fill(logs.isneginf(), _FLOOR)


def summed_kl(log_from: Tensor, log_to: Tensor) -> Tensor:
    """The sum over all elements of p (log p - log q). Where p is 0 that is 0, whatever q is."""
    weights = log_from.exp()
    gaps = (log_from - log_to).masked_fill_(weights == 0, 0)
    return torch.dot(weights.flatten(), gaps.flatten())
