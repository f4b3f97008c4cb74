"""Numbers that change with the optimiser's step: a term's weight, or a loss's temperature.

A length in steps is a whole number. One from 0 to 1, written with a point, is that share of the
run, and needs `merged.total_steps`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

from distill.errors import InputError


class Schedule:
    """The base of schedules. It maps the step, and the run's number of steps, to a number."""

    def __call__(self, step: int, total: int | None = None) -> float:
        raise NotImplementedError


# A constant, a schedule, or a function of the step.
Setting = float | Schedule | Callable[[int], float]


def is_number(value: object) -> bool:
    """Whether `value` is a finite real number, and no `bool`."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def value_at(setting: Setting, step: int, total: int | None) -> float:
    """The number that a constant, a schedule or a function gives at `step`."""
    if isinstance(setting, Schedule):
        return setting(step, total)
    value = setting(step) if callable(setting) else setting
    if not is_number(value):
        raise InputError(f"At step {step}, {setting!r} gives {value!r}, not a finite number.")
    return value


def _check_length(name: str, length: float) -> None:
    if not is_number(length) or length < 0 or (length > 1 and length != int(length)):
        raise InputError(f"{name} is a number of steps, or a share from 0 to 1, not {length!r}.")


def _steps(schedule: Schedule, length: float, total: int | None) -> float:
    """A length in steps, from a number of steps or a share of the run."""
    if isinstance(length, int) or not 0 < length <= 1:
        return length
    if total is None:
        raise InputError(
            f"{schedule} counts in shares of the run, whose length is unknown. Set "
            "merged.total_steps, or give it whole numbers of steps."
        )
    return length * total


@dataclass(frozen=True)
class _Ramp(Schedule):
    """A schedule that holds `start` for `delay` steps, then moves to `end` over `steps` more."""

    start: float
    end: float
    steps: float = 1.0
    delay: float = 0

    def __post_init__(self) -> None:
        if not is_number(self.start) or not is_number(self.end):
            raise InputError(f"{self} needs finite numbers as its start and end.")
        _check_length("steps", self.steps)
        _check_length("delay", self.delay)

    def _between(self, progress: float) -> float:
        raise NotImplementedError

    def __call__(self, step: int, total: int | None = None) -> float:
        done, length = step - _steps(self, self.delay, total), _steps(self, self.steps, total)
        if done >= length:
            return self.end
        return self._between(done / length) if done > 0 else self.start


class Linear(_Ramp):
    """A straight line from `start` to `end`. With `steps=0`, a jump at `delay`."""

    def _between(self, progress: float) -> float:
        return self.start + (self.end - self.start) * progress


class Cosine(_Ramp):
    """Half a cosine from `start` to `end`."""

    def _between(self, progress: float) -> float:
        return self.end + (self.start - self.end) * (1 + math.cos(math.pi * progress)) / 2


class Exponential(_Ramp):
    """A curve from `start` to `end` that changes by a constant factor a step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.start, self.end) <= 0:
            raise InputError(f"{self} needs a positive start and end.")

    def _between(self, progress: float) -> float:
        return self.start * math.pow(self.end / self.start, progress)


@dataclass(frozen=True)
class Warmup(Schedule):
    """`value`, itself a number or a schedule, times a factor that rises from 0 to 1."""

    steps: float
    value: Setting = 1.0

    def __post_init__(self) -> None:
        _check_length("steps", self.steps)
        if not callable(self.value) and not is_number(self.value):
            raise InputError(f"{self} needs a finite number or a schedule as its value.")

    def __call__(self, step: int, total: int | None = None) -> float:
        length = _steps(self, self.steps, total)
        return value_at(self.value, step, total) * (step / length if step < length else 1)
