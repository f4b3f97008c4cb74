"""Knowledge distillation for PyTorch: merge a teacher and a student into one program."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distill.errors import DistillError

if TYPE_CHECKING:
    from distill import callbacks, data, loggers, losses, models, pruning, schedules, tasks
    from distill.layout import Layout
    from distill.merged import Merged, Result, merge, training_graph
    from distill.pruning import prune, sensitivity
    from distill.train.settings import Pruning, Stage
    from distill.train.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "DistillError",
    "Layout",
    "Merged",
    "Pruning",
    "Result",
    "Stage",
    "Trainer",
    "callbacks",
    "data",
    "loggers",
    "losses",
    "merge",
    "models",
    "prune",
    "pruning",
    "schedules",
    "sensitivity",
    "tasks",
    "training_graph",
]
_MODULES = ("callbacks", "data", "loggers", "losses", "models", "pruning", "schedules", "tasks")
_HOMES = {
    "Layout": "layout",
    "Pruning": "train.settings",
    "Stage": "train.settings",
    "Trainer": "train.trainer",
    "prune": "pruning",
    "sensitivity": "pruning",
}


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and `distill --help` or a config mistake needs none of it.
    if name in _MODULES:
        return import_module(f"distill.{name}")
    if name in __all__:
        home = _HOMES.get(name, "merged")
        return getattr(import_module(f"distill.{home}"), name)
    raise AttributeError(f"module 'distill' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
