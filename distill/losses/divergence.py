"""The KL divergence that the losses on distributions share."""

from torch import Tensor

# Stands for minus infinity. Its probability is exactly 0, and no sum or difference of it is NaN.
RULED_OUT = -1e30
# Stands for the log of a probability of 0 where that would make a loss infinite. It is about the
# least that float32 can exponentiate.
_FLOOR = -87.0


def scaled(logits: Tensor, temperature: float) -> Tensor:
    """`logits / temperature`, with `RULED_OUT` for minus infinity."""
    result = logits / temperature
    # Hidden from autograd, for which it would only be one more pass.
    (result.detach() if result.requires_grad else result).clamp_(RULED_OUT)
    return result


def softened(logits: Tensor, temperature: float, axis: int) -> Tensor:
    """Finite log-probabilities at a temperature."""
    return scaled(logits, temperature).log_softmax(axis)


def floored(logs: Tensor) -> Tensor:
    """Log-probabilities with `_FLOOR` for each class that is ruled out."""
    return logs.masked_fill(logs < RULED_OUT / 2, _FLOOR)


def summed_kl(log_from: Tensor, log_to: Tensor, factor: float = 1) -> Tensor:
    """`factor` times the sum over all elements of p (log p - log q), from finite logs."""
    logs = log_from.flatten()
    weights = logs.exp() if factor == 1 else logs.exp() * factor
    return weights.dot(logs - log_to.flatten())
