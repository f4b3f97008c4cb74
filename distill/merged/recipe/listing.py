"""Proposed pairs, and recipes as YAML."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import yaml

from distill import losses, schedules
from distill.errors import InputError
from distill.losses import Loss
from distill.schedules import Schedule


@dataclass(frozen=True)
class Entry:
    """One term: the arguments of its `add_loss`, and why it is there."""

    name: str
    loss: Any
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


def _loss_section(loss: Any) -> dict[str, Any]:
    """The config that builds a loss. A user's task may have one of its own, or a function."""
    kind = type(loss)
    if getattr(losses, kind.__name__, None) is kind:
        return {"_target_": f"distill.losses.{kind.__name__}", **loss.settings()}
    if isinstance(loss, FunctionType):
        return {"_target_": f"{loss.__module__}.{loss.__qualname__}", "_partial_": True}
    settings = loss.settings() if isinstance(loss, Loss) else {}
    plain = {key: x for key, x in settings.items() if isinstance(x, str | int | float)}
    return {"_target_": f"{kind.__module__}.{kind.__qualname__}", **plain}


def as_yaml(entries: Iterable[Entry]) -> str:
    """The `losses` section of a config."""
    lines = ["losses:"]
    for entry in entries:
        values = {"loss": _loss_section(entry.loss), "student": entry.student, **entry.more}
        section = {entry.name: {key: _literal(value) for key, value in values.items()}}
        text = yaml.safe_dump(section, sort_keys=False, default_flow_style=None, width=2**20)
        lines += [f"  # {entry.reason}", *(f"  {line}" for line in text.splitlines())]
    return "\n".join(lines) if len(lines) > 1 else "losses: {}"


def _built(value: Any) -> Any:
    """The reverse of `_literal`. It builds only this package's losses and schedules."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", value)
    if not isinstance(value, dict):
        return value
    settings = {key: _built(part) for key, part in value.items()}
    home, _, name = str(settings.pop("_target_", "")).rpartition(".")
    kind = getattr({"distill.losses": losses, "distill.schedules": schedules}.get(home), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Loss | Schedule)):
        raise ValueError(f"{value} is no loss or schedule")
    return kind(**settings)


def read_terms(text: str) -> dict[str, dict[str, Any]]:
    """What `as_yaml` wrote, with nothing built: each term's section by its name."""
    try:
        return {
            name: dict(term, student=term["student"])
            for name, term in yaml.safe_load(text)["losses"].items()
        }
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"The saved recipe cannot be read: {error}") from error


def from_yaml(text: str) -> dict[str, dict[str, Any]]:
    """What `as_yaml` wrote: each term's name, with the arguments of its `add_loss`."""
    terms = read_terms(text).items()
    try:
        return {name: {key: _built(x) for key, x in term.items()} for name, term in terms}
    except (TypeError, ValueError) as error:
        raise InputError(f"The saved recipe cannot be read: {error}") from error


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
