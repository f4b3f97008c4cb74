"""The errors that a user can cause. Each says what went wrong, where, and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

# How an error says where to look. The command line puts its own words in its place.
ALL_VARIABLES = "print(merged.describe('all')) lists them all."


class DistillError(Exception):
    """The base of every error that a user can cause."""


class InputError(DistillError):
    """An argument is missing, unexpected or of the wrong kind."""


class UnknownVariable(DistillError):
    """A name matches no variable."""


class AmbiguousVariable(DistillError):
    """A name matches several variables."""


class NameClash(DistillError):
    """Two things would get one name."""


class ShapeMismatch(DistillError):
    """Tensors that must line up do not."""


class AmbiguousAxes(ShapeMismatch):
    """Two shapes could be lined up in several ways."""


class WouldBroadcast(ShapeMismatch):
    """One side has a single position where the other has several."""


class VocabularyMismatch(ShapeMismatch):
    """Two models do not mean the same token by one id."""


class RecordingError(DistillError):
    """A model failed while it was recorded. Its own exception is the cause."""


class ModelError(DistillError):
    """A model failed while it ran. Its own exception is the cause."""

    @classmethod
    def like(cls, cause: Exception, message: str) -> "ModelError":
        """A `ModelError` that is also of the cause's class, if that class allows it."""
        try:
            kind: Any = type(type(cause).__name__, (cls, type(cause)), {"__module__": __name__})
            error: ModelError = kind.__new__(kind)
        except TypeError:
            return cls(message)
        vars(error).update(vars(cause))
        error.args = (message,)
        return error

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ModelError, self.args


class Unsupported(DistillError):
    """What was asked cannot be done exactly for this model."""


class GuardFailed(DistillError):
    """A recorded program was given something that it does not hold for."""


class ReplayMismatch(DistillError):
    """A teacher's folded weights or stored values came from weights that had since changed."""


class NothingToPrune(DistillError):
    """The pruned model would be the original."""


class PruningMismatch(DistillError):
    """A pruned model does not give what the original gives with the removed channels masked."""


class StaleOptimizer(DistillError):
    """An optimiser trains the student, and nothing trains an adapter or a loss."""


class ConfigError(DistillError):
    """A setting of a run is wrong."""


class MissingPackage(DistillError):
    """An optional package is needed, and is not installed."""


class DataError(DistillError):
    """A data file, or a sample in it, cannot be used."""


class WriteError(DistillError):
    """A file could not be written. Any earlier one of that name is whole."""


class ExportError(DistillError):
    """A student cannot be exported, or its export gives other outputs."""


class Interrupted(DistillError):
    """A signal stopped a run, which has saved itself."""

    signal = 2


class TrainingError(DistillError):
    """A run cannot go on."""


class NonFiniteLoss(TrainingError):
    """A term is NaN or infinite."""


def nearest(name: str, known: Iterable[str], count: int = 3) -> list[str]:
    """The known names that a user who typed `name` most likely meant."""
    return get_close_matches(name, list(known), n=count, cutoff=0.0)
