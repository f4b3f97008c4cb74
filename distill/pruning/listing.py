"""The results of pruning, and their printouts."""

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
    """The rows as aligned lines. `right` names the columns of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if place in right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _some(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    listed, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    return f"{listed} and {more} more" if more > 0 else listed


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
        """A line for each reason that channels are frozen, other than being an output."""
        return [line for why, line in self._reasons().items() if why != RETURNED]

    def __repr__(self) -> str:
        rows = [("group", "kind", "channels", "parts", "also made by")]
        shown = [group for group in self.groups if self.lost is None or self.lost.get(group.name)]
        for group in shown:
            size = str(group.channels)
            if self.lost is not None:
                left = group.parts - self.lost[group.name]
                size += f" -> {group.channels // group.parts * left}"
            rows.append(
                (group.name, "+".join(group.kinds), size, str(group.parts), _some(group.layers[1:]))
            )
        lines, whole = table(rows, (2, 3)) if shown else [], len(self.groups) - len(shown)
        if whole:
            lines.append(f"Groups that stay whole: {whole}.")
        return "\n".join([*lines, *self._reasons().values()])


@dataclass(frozen=True, repr=False)
class Pruned:
    """What `prune` returns: the student, its plan, and what each group lost."""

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
