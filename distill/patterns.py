"""Patterns of names, for variables, modules, parameters, channel groups and loss terms.

`*` stands for any run of characters. Every other character stands for itself, since names hold
brackets, as `lstm[0]` does.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from distill.errors import ConfigError, nearest

_SEPARATOR = re.compile(r"([./:@\[\]])")


def is_pattern(name: str) -> bool:
    return "*" in name


def matches(pattern: str, name: str) -> bool:
    """Whether the whole of `name` fits the pattern."""
    if not is_pattern(pattern):
        return name == pattern
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


def matches_by_part(pattern: str, name: str) -> bool:
    """Whether `name` fits with each `*` inside one of its parts, as a variable's name must."""
    wanted, parts = _SEPARATOR.split(pattern), _SEPARATOR.split(name)
    return len(wanted) == len(parts) and all(map(matches, wanted, parts))


def matches_or_inside(pattern: str, name: str) -> bool:
    """Whether `name` fits the pattern, or lies within a module that does."""
    return matches(pattern, name) or matches(pattern + ".*", name)


def select(patterns: Sequence[str], names: Sequence[str], setting: str) -> set[str]:
    """The names that any of the patterns covers. One that covers none is an error in `setting`."""
    selected = set()
    for pattern in patterns:
        covered = {name for name in names if matches_or_inside(pattern, name)}
        if not covered:
            near = ", ".join(nearest(pattern, names))
            raise ConfigError(f"'{pattern}' in {setting} matches nothing. Nearest: {near}.")
        selected |= covered
    return selected
