"""Checks on the sizes that a config gives a model."""

from collections.abc import Sequence
from typing import Any

from distill.errors import InputError


def require_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise InputError(f"{name} is a positive whole number, not {size!r}.")


def require_widths(**lists: Any) -> None:
    for name, widths in lists.items():
        if not isinstance(widths, Sequence) or any(type(w) is not int or w < 1 for w in widths):
            raise InputError(f"{name} is a list of positive widths, such as [16], not {widths}.")
