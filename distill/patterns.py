"""Patterns of names, for variables, modules, parameters, channel groups and loss terms."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from distill.errors import ConfigError, nearest


def matches_or_inside(pattern: str, name: str) -> bool:
    """Whether `name` fits the pattern, or lies within a module that does."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")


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
