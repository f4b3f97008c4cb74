"""Knowledge distillation for PyTorch: merge a teacher and a student into one program."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distill.errors import DistillError

if TYPE_CHECKING:
    from distill import losses
    from distill.merged import Merged, Result, merge

__version__ = "0.1.0"
__all__ = ["DistillError", "Merged", "Result", "losses", "merge"]


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and `distill --help` or a config mistake needs none of it.
    if name == "losses":
        return import_module("distill.losses")
    if name in __all__:
        return getattr(import_module("distill.merged"), name)
    raise AttributeError(f"module 'distill' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
