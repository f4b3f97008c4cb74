"""What pruning hands back, and how it prints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distill.pruning import huggingface
from distill.pruning.analysis import RETURNED
from distill.pruning.groups import Group
from distill.pruning.plan import Plan
from distill.pruning.reloading import ReloadCheck

_MOST_NAMED = 3


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """`right` names the columns of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if place in right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


@dataclass(frozen=True, repr=False)
class Groups:
    """A model's groups of channels. Iterate over it, or print it."""

    groups: Sequence[Group]
    # Each reason for which channels stay, with the layers that make them.
    frozen: Mapping[str, Sequence[str]]
    # After pruning: how many parts each group lost.
    lost: Mapping[str, int] | None = None

    def __iter__(self) -> Iterator[Group]:
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)

    def _reasons(self) -> dict[str, str]:
        return {why: f"Frozen in {_some(x)}: {why}." for why, x in self.frozen.items()}

    def surprises(self) -> list[str]:
        """What is frozen for another reason than being an output."""
        return [line for why, line in self._reasons().items() if why != RETURNED]

    def __repr__(self) -> str:
        rows = [("group", "kind", "channels", "parts", "also made by")]
        shown = [x for x in self.groups if self.lost is None or self.lost.get(x.name)]
        for x in shown:
            size = str(x.channels)
            if self.lost is not None:
                size += f" -> {x.channels // x.parts * (x.parts - self.lost.get(x.name, 0))}"
            rows.append((x.name, "+".join(x.kinds), size, str(x.parts), _some(x.layers[1:])))
        lines, whole = table(rows, (2, 3)) if shown else [], len(self.groups) - len(shown)
        lines += [f"Groups that stay whole: {whole}."] * bool(whole)
        return "\n".join([*lines, *self._reasons().values()])


@dataclass(frozen=True, repr=False)
class Pruned:
    # A new model of the original's class.
    model: Any
    plan: Plan
    groups: Groups
    # The share of the original's `flops` and `parameters` that is left.
    shares: Mapping[str, float]
    _reload_check: ReloadCheck

    @cached_property
    def reloads(self) -> bool:
        """Whether it is a Hugging Face model that `from_pretrained` gives back as it was saved."""
        return self._reload_check.passes(self.model)

    @property
    def saving_advice(self) -> list[str]:
        """A line for a Hugging Face student that does not reload, and otherwise none."""
        if huggingface.config_of(self.model) is None or self.reloads:
            return []
        return [
            "Its config cannot express this student, so from_pretrained would not give it back. "
            "Save its state dict, and rebuild it with the plan."
        ]

    @property
    def summary(self) -> str:
        return (
            f"The pruned {type(self.model).__name__} has {self.shares['flops']:.1%} of the FLOPs "
            f"and {self.shares['parameters']:.1%} of the parameters."
        )

    def __repr__(self) -> str:
        lines = [
            self.summary,
            *(f"{name} keeps the layers {kept}" for name, kept in self.plan.layers.items()),
            str(self.groups),
            *self.saving_advice,
        ]
        return "\n".join(filter(None, lines))
