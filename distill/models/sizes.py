"""Checks on the sizes that a config gives a model."""

from collections.abc import Sequence

from distill.errors import InputError


def require_sizes(**sizes: object) -> None:
    """Refuse any that is not a positive whole number."""
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise InputError(f"{name} is a positive whole number, not {size!r}.")


def require_widths(**lists: object) -> None:
    """Refuse any that is not a list of positive whole numbers."""
    for name, widths in lists.items():
        if not isinstance(widths, Sequence) or any(type(w) is not int or w < 1 for w in widths):
            raise InputError(f"{name} is a list of positive widths, such as [16], not {widths}.")
