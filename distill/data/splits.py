"""What a run's `data` section builds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from distill.data.augment import Augment
from distill.errors import DataError, InputError
from distill.tasks import BaseTask, as_task


@dataclass(frozen=True)
class Splits:
    """Data sets, indexed or iterable.

    A sample is an input, an `(input, labels)` pair, or a dict of the student's arguments with
    any `labels`. An input is a tensor, an array, a picture or a string.
    """

    train: Any
    test: Any = None
    validation: Any = None
    augment: Augment | None = None
    # The names of the classes, or their number. Mixing samples needs it.
    classes: Sequence[str] | int | None = None
    # What the models are trained to do: a task's name, or a task object.
    task: str | BaseTask = "auto"
    # Whether samples differ in length, and so get a mask. By default the first few tell.
    padded: bool | None = None
    # For samples that are token ids: the tokeniser that made them.
    tokenizer: Any = None
    # The label that marks what has none, such as 255 on the pixels of VOC and Cityscapes.
    void: int | None = None
    # What a reader wants said before training, such as which files it skipped.
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        as_task(self.task)
        if self.void is not None and type(self.void) is not int:
            raise InputError(f"void is a label's number, not {self.void!r}.")
        for name in ("train", "test", "validation"):
            samples = getattr(self, name)
            if samples is None and name != "train":
                continue
            usable = hasattr(samples, "__getitem__") or hasattr(samples, "__iter__")
            if not usable or isinstance(samples, str | DataLoader):
                raise InputError(f"{name} must be a data set, not a {type(samples).__name__}.")
            if hasattr(samples, "__len__") and not len(samples):
                raise DataError(f"The {name} data has no samples.")

    @property
    def class_count(self) -> int | None:
        return len(self.classes) if isinstance(self.classes, Sequence) else self.classes


class Selection:
    """Some samples of a data set."""

    def __init__(self, samples: Any, indices: Any) -> None:
        self.samples, self.indices = samples, indices
        if hasattr(samples, "lengths"):
            self.lengths = np.asarray(samples.lengths)[indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.samples[int(self.indices[index])]

    def where(self, index: int) -> str:
        return where(self.samples, int(self.indices[index]))


def where(samples: Any, index: int) -> str:
    """A sample's file and row, if its data set knows them."""
    known = hasattr(type(samples), "where") and not hasattr(samples, "shape")
    return str(samples.where(index)) if known else f"sample {index}"


def read_splits(
    read: Callable[[Any], Any], train: Any, validation: Any, test: Any
) -> dict[str, Any]:
    """`validation` is a source like the others, or the share of `train` to hold out."""
    found = {"train": read(train), "test": None if test is None else read(test)}
    if not isinstance(validation, int | float):
        return found | {"validation": None if validation is None else read(validation)}
    if not 0 <= validation < 1:
        raise InputError(f"validation is a source, or a share from 0 up to 1, not {validation}.")
    whole = found["train"]
    if not validation or not hasattr(whole, "__len__") or len(whole) < 2:
        return found
    # The same for every seed, so that no run validates on what another trained on.
    order = np.random.default_rng(0).permutation(len(whole))
    held = min(max(round(len(whole) * validation), 1), len(whole) - 1)
    rest, out = np.sort(order[held:]), np.sort(order[:held])
    return found | {"train": Selection(whole, rest), "validation": Selection(whole, out)}
