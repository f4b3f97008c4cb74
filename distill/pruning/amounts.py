"""Turn ratios and budgets into the number of parts that each group loses."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distill.errors import InputError, nearest
from distill.patterns import matches_or_inside
from distill.pruning.analysis import Analysis
from distill.pruning.groups import KINDS, Group, Grouping
from distill.schedules import is_number

# Widths are rounded to this, which suits vector units and tensor cores, where they have at least
# as many such steps. Narrower layers get a smaller power of two.
_USUAL_MULTIPLE = 8
# A ratio asks for savings. So with few parts, as with four heads, a third of one counts as one.
_ROUNDS_UP_FROM = 1 / 3
# How many levels from 0 to 1 the bisection that meets a budget tells apart.
_LEVELS = 2**40


def check_ratio(value: Any, what: str) -> float:
    """The value as a share to remove. `what` names it in the error if it is none."""
    if not is_number(value) or not 0 <= value < 1:
        raise InputError(f"{what} is the share to remove, from 0 to below 1, not {value!r}.")
    return float(value)


def parts_for(group: Group, ratio: float, multiple: int | None) -> int:
    """How many of its parts the group loses."""
    if not ratio:
        return 0
    if multiple is None:
        narrowest = min(group.cells.values()) * group.parts
        multiple = min(_USUAL_MULTIPLE, 2 ** int(math.log2(max(narrowest // _USUAL_MULTIPLE, 1))))
    step = math.lcm(*(multiple // math.gcd(multiple, width) for width in group.cells.values()))
    steps = math.floor(group.parts * (1 - ratio) / step + _ROUNDS_UP_FROM + 1e-9)
    return max(group.parts - max(steps, 1) * step, 0)


def _is_meant(group: Group, key: str) -> bool:
    return key in group.kinds or any(matches_or_inside(key, x) for x in (group.name, *group.layers))


def by_key(groups: Sequence[Group], ratios: Mapping[str, float]) -> dict[str, float]:
    """The ratio of each group that a key means. A group's exact name, then the last key, wins."""
    names = {group.name for group in groups}
    indirect = {
        group.name: ratio
        for key, ratio in ratios.items()
        if key not in names
        for group in groups
        if _is_meant(group, key)
    }
    return indirect | {key: ratio for key, ratio in ratios.items() if key in names}


def check_keys(groups: Sequence[Group], ratios: Mapping[Any, Any]) -> None:
    """Refuse a ratio that is no share, and a key that means no group."""
    for key, ratio in ratios.items():
        check_ratio(ratio, f"The ratio of {key!r}")
        if isinstance(key, str) and key in KINDS and not ratio:
            continue
        if not isinstance(key, str) or not by_key(groups, {key: ratio}):
            known = dict.fromkeys(x for group in groups for x in (group.name, *group.kinds))
            near = ", ".join(nearest(str(key), known)) or "none"
            raise InputError(
                f"No group of channels matches {key!r}. Nearest: {near}. "
                "print(distill.pruning.channel_groups(model, example_inputs)) lists them all."
            )


@dataclass(frozen=True)
class Budget:
    """The most FLOPs and parameters to keep: each a share of the model's, or above 1 a count."""

    flops: float | None = None
    parameters: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.limits.items():
            if not is_number(value) or value <= 0 or value == 1:
                raise InputError(
                    f"{name} is the share to keep, above 0 and below 1, or a count, not {value!r}."
                )

    @property
    def limits(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


class CostModel:
    """Counts a model's FLOPs and parameters after any amounts have gone, without building it."""

    def __init__(self, analysis: Analysis, grouping: Grouping) -> None:
        facts, self._grouping, width = analysis.facts, grouping, grouping.cells.width
        products = (term for op in analysis.runs[0].ops for term in facts.costs.get(op, ()))
        shapes = (
            facts.stored.get(id(weight)) or [facts.channels.fixed(weight.numel())]
            for weight in analysis.model.parameters()
        )
        multiply_adds = Counter(tuple(map(width, term)) for term in products)
        self._terms = {
            "flops": multiply_adds + multiply_adds,
            "parameters": Counter(tuple(map(width, axes)) for axes in shapes),
        }

    def __call__(self, parts: Mapping[str, int]) -> dict[str, int]:
        removed = self._grouping.removed(parts)
        return {
            name: sum(n * math.prod(x.after(removed) for x in term) for term, n in terms.items())
            for name, terms in self._terms.items()
        }


def within(
    budget: Budget,
    whole: Mapping[str, float],
    costs: CostModel,
    amounts: Callable[[float], dict[str, int]],
) -> dict[str, int]:
    """The least of `amounts` that meets the budget. They grow with their argument, from 0 to 1."""
    limits = {name: x * whole[name] if x < 1 else x for name, x in budget.limits.items()}

    def excess(level: float) -> list[str]:
        left = costs(amounts(level))
        return [
            f"{left[name]:,} {name} ({left[name] / max(whole[name], 1):.1%})"
            for name, limit in limits.items()
            if left[name] > limit
        ]

    if over := excess(1.0):
        raise InputError(f"The budget cannot be met: the most that can go leaves {over[0]}.")
    least = bisect_left(range(_LEVELS), True, key=lambda step: not excess(step / _LEVELS))
    return amounts(least / _LEVELS)
