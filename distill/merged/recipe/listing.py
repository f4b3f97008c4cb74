"""Proposed pairs, and recipes as YAML."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from distill.losses import Loss
from distill.schedules import Schedule


@dataclass(frozen=True)
class Entry:
    """One term: the arguments of its `add_loss`, and why it is there."""

    name: str
    loss: Loss
    student: str
    reason: str
    more: dict[str, Any]


class Pair(NamedTuple):
    """Two names that `add_loss` takes, and why they belong together."""

    student: str
    teacher: str
    reason: str


def _literal(value: Any) -> Any:
    """A schedule as its config, and a name as text that OmegaConf will not interpolate."""
    if isinstance(value, Schedule):
        return {"_target_": f"distill.schedules.{type(value).__name__}", **vars(value)}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def as_yaml(entries: Iterable[Entry]) -> str:
    """The `losses` section of a config."""
    lines = ["losses:"]
    for entry in entries:
        loss = {"_target_": f"distill.losses.{type(entry.loss).__name__}", **entry.loss.settings()}
        values = {"loss": loss, "student": entry.student, **entry.more}
        section = {entry.name: {key: _literal(value) for key, value in values.items()}}
        text = yaml.safe_dump(section, sort_keys=False, default_flow_style=None, width=2**20)
        lines += [f"  # {entry.reason}", *(f"  {line}" for line in text.splitlines())]
    return "\n".join(lines) if len(lines) > 1 else "losses: {}"


class Pairs(list[Pair]):
    """Prints as YAML, with the default recipe's loss and weight for each pair."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        taught = [x for x in entries if "teacher" in x.more]
        super().__init__(
            dict.fromkeys(Pair(x.student, x.more["teacher"], x.reason) for x in taught)
        )
        self.entries = entries

    def __repr__(self) -> str:
        """Without the pairs that have been taken out of the list."""
        listed = {pair[:2] for pair in self}
        return as_yaml(
            x
            for x in self.entries
            if "teacher" not in x.more or (x.student, x.more["teacher"]) in listed
        )
