"""Read the overrides that were typed in the shell, and apply them to a config."""

import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from omegaconf import DictConfig, OmegaConf, open_dict

from distill.cli.leaves import KeyPath

# One `+` before a dotted key, which cannot be a config group.
_ONE_PLUS = re.compile(r"\+(?!hydra\.)\w+\.[^=/@]+=")


def parse(texts: Iterable[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(texts))


def lenient(argument: str) -> str:
    """An argument of the command, respelt where Hydra would refuse what is clearly meant.

    That is one `+` before a key that has a value; `scheduler=null`; and `data.decimal=','`, whose
    quotes the shell takes away.
    """
    if argument == "scheduler=null":
        return "~scheduler"
    if re.fullmatch(r"[\w.+]+=[,;|]", argument):
        argument = f"{argument[:-1]}'{argument[-1]}'"
    return "+" + argument if _ONE_PLUS.match(argument) else argument


def section_of(override: Override) -> str:
    return override.key_or_group.partition(".")[0]


def is_inside_section(override: Override) -> bool:
    """Whether it sets keys of a section, and not a group's choice or a top-level value."""
    return "." in override.key_or_group or isinstance(override.value(), dict)


def apply(config: DictConfig, override: Override, value: Any) -> None:
    """Set the override's key to `value`, or delete it. An unknown key is for `typos` to refuse."""
    if override.is_delete():
        parent_key, _, name = override.key_or_group.rpartition(".")
        parent = OmegaConf.select(config, parent_key)
        if isinstance(parent, DictConfig):
            with open_dict(parent):
                parent.pop(name, None)
        elif parent is not None:
            del parent[int(name)]
    else:
        OmegaConf.update(config, override.key_or_group, value, force_add=True)


def path_of(override: Override) -> KeyPath:
    return tuple(override.key_or_group.split("."))


def as_typed(value: Any) -> str:
    """A plain value in the grammar of an override."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_typed(child)}" for key, child in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_typed, value)) + "]"
    if isinstance(value, str):
        return QuotedString(value, Quote.double).with_quotes()
    return "null" if value is None else str(value).lower()
