"""What a merged program returns."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distill.errors import InputError, NonFiniteLoss
from distill.graph import materialize


class DeferredOutput(NamedTuple):
    """An output with logits in it that are not computed yet."""

    output: Any


class _Output:
    """A field that computes a `DeferredOutput` output when it is first read."""

    def __get__(self, result: Any, owner: Any = None) -> Any:
        if result is None:
            raise AttributeError("it has no default")
        if isinstance(output := vars(result)["output"], DeferredOutput):
            output = vars(result)["output"] = materialize(output.output)
        return output

    def __set__(self, result: Any, output: Any) -> None:
        vars(result)["output"] = output


@dataclass
class Result:
    """What one call of a merged program gives: its loss, each term, and the student's output."""

    # The weighted sum of the terms.
    loss: Tensor
    # Each term's value before weighting.
    terms: dict[str, Tensor]
    # What the student returned.
    output: Any = _Output()
    # The terms that are not in `terms`, because a variable of theirs did not run.
    skipped: tuple[str, ...] = ()
    # Each term is its sum over its count: the positions, or samples, that counted.
    sums: dict[str, Tensor] = field(default_factory=dict)
    counts: dict[str, Tensor] = field(default_factory=dict)
    # Each term's factor in `loss` at this step, schedule and balancing included.
    weights: dict[str, float | Tensor] = field(default_factory=dict)
    # The terms that were balanced on this call alone, or that compare its samples with each other.
    unshareable: frozenset[str] = field(default=frozenset(), repr=False)

    def share(self, totals: Mapping[str, float | Tensor]) -> Tensor:
        """This call's part of the loss of a larger batch, whose terms have the counts `totals`.

        The parts add up to exactly that loss, over chunks, accumulated batches or ranks.
        """
        if missing := self.sums.keys() - totals.keys():
            raise InputError(f"share() needs the total count of the term '{min(missing)}' too.")
        if alone := self.unshareable & self.sums.keys():
            warnings.warn(
                f"The terms {sorted(alone)} depend on the whole batch, and have seen only this "
                "part of it. Run the parts within merged.terms.one_batch().",
                stacklevel=2,
            )
        parts = []
        for name, total in self.sums.items():
            count = totals[name]
            if not isinstance(count, Tensor):  # `as_tensor` would wait for the device
                count = torch.full((), float(count), dtype=total.dtype, device=total.device)
            count = count.to(total.device)
            parts.append(total / torch.where(count > 0, count, 1) * self.weights[name])
        return sum(parts[1:], parts[0]) if parts else self.loss

    def non_finite(self) -> dict[str, float]:
        """The terms that are NaN or infinite. On a GPU, this waits for the device."""
        values = {name: float(term.detach()) for name, term in self.terms.items()}
        return {name: value for name, value in values.items() if not math.isfinite(value)}

    def require_finite(self) -> None:
        """Raise `NonFiniteLoss`, with the term's name, if one is NaN or infinite."""
        if non_finite := self.non_finite():
            name, value = next(iter(non_finite.items()))
            raise NonFiniteLoss(f"The loss '{name}' is {value}.")
