"""A run's data sets, and how its validation data is held out of the training data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from distill.data.augment import Augment
from distill.data.labels import AS_TEXT, InferredClasses
from distill.data.loaders import collate_fn_of, dataset_of
from distill.errors import DataError, InputError
from distill.tasks import BaseTask, as_task

SPLIT_NAMES = ("train", "test", "validation")
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Splits:
    """A run's data sets, indexed or iterable. A `DataLoader` stands for its data set.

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
    # Makes a batch of a list of samples, in place of the task. By default, that of a `DataLoader`.
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        as_task(self.task)
        if self.void is not None and type(self.void) is not int:
            raise InputError(f"void is a label's number, not {self.void!r}.")
        if self.train is None:
            raise InputError("train must be a data set, not None.")
        loaders = {name: x for name, x in self.by_name().items() if isinstance(x, DataLoader)}
        for name, loader in loaders.items():
            object.__setattr__(self, name, dataset_of(loader, name))
        if self.collate_fn is None:
            object.__setattr__(self, "collate_fn", collate_fn_of(loaders))
        for name, samples in self.by_name().items():
            usable = hasattr(samples, "__getitem__") or hasattr(samples, "__iter__")
            if not usable or isinstance(samples, str):
                raise InputError(f"{name} must be a data set, not a {type(samples).__name__}.")
            if hasattr(samples, "__len__") and not len(samples):
                raise DataError(f"The {name} data has no samples.")

    def by_name(self) -> dict[str, Any]:
        """The data sets that there are, by the names of their splits."""
        return {name: x for name in SPLIT_NAMES if (x := getattr(self, name)) is not None}

    @property
    def class_count(self) -> int | None:
        return len(self.classes) if isinstance(self.classes, Sequence) else self.classes


def where(samples: Any, index: int) -> str:
    """A sample's file and row, if its data set knows them."""
    known = hasattr(type(samples), "where") and not hasattr(samples, "shape")
    return str(samples.where(index)) if known else f"sample {index}"


def spread(length: int, count: int) -> Indices:
    """Up to `count` indices, evenly spaced from a data set's first sample to its last."""
    count = min(length, count)
    return np.arange(count) * (length - 1) // max(count - 1, 1)


def targets_of(samples: Any) -> Indices | None:
    """The class of every sample, if the data set lists them in `targets` as torchvision's do."""
    try:
        targets = np.asarray(samples.targets)
        fits = targets.shape == (len(samples),) and targets.dtype.kind in "iu"
    except (AttributeError, TypeError, ValueError):  # it has none, or they are boxes or the like
        return None
    return targets.astype(np.int64, copy=False) if fits else None


class Selection:
    """Some samples of a data set."""

    def __init__(self, samples: Any, indices: Indices) -> None:
        self.samples, self.indices = samples, indices
        if hasattr(samples, "lengths"):
            self.lengths = np.asarray(samples.lengths)[indices]
        if (targets := targets_of(samples)) is not None:
            self.targets = targets[indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.samples[int(self.indices[index])]

    def where(self, index: int) -> str:
        return where(self.samples, int(self.indices[index]))


class DerivedDataset(ABC):
    """A data set that is made from another, its `source`."""

    source: Any

    @abstractmethod
    def with_source(self, source: Any) -> "DerivedDataset":
        """The data set that is made in the same way from other samples."""


class _StratifiedPart(Selection):
    """The training or the validation samples of a stratified split, which holds out `share`."""

    def __init__(self, samples: Any, indices: Indices, share: float) -> None:
        super().__init__(samples, indices)
        self.share = share


def _stratified(targets: Indices, count: int) -> NDArray[np.bool_]:
    """Marks the first samples of every class, in proportion and `count` in all.

    No class loses its last sample, and how the classes are numbered makes no difference.
    """
    _, firsts, classes, sizes = np.unique(
        targets, return_index=True, return_inverse=True, return_counts=True
    )
    quotas, remainders = np.divmod(sizes * count, len(targets))
    by_remainder = np.lexsort((firsts, -remainders))
    while len(able := by_remainder[(quotas < sizes - 1)[by_remainder]][: count - quotas.sum()]):
        quotas[able] += 1
    ranks = np.empty(len(targets), np.int64)
    starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    ranks[np.argsort(classes, kind="stable")] = np.arange(len(targets)) - starts
    return np.asarray(ranks < quotas[classes])


def _hold_out(samples: Any, share: float, targets: Indices | None) -> dict[str, Any]:
    """Splits a data set into `train` and `validation`, class by class if there are `targets`."""
    # The same for every seed, so that no run validates on what another trained on.
    order = np.random.default_rng(0).permutation(len(samples))
    count = min(max(round(len(samples) * share), 1), len(samples) - 1)
    held = np.arange(len(order)) < count if targets is None else _stratified(targets[order], count)
    parts = {"train": np.sort(order[~held]), "validation": np.sort(order[held])}
    if targets is None:
        return {name: Selection(samples, indices) for name, indices in parts.items()}
    return {name: _StratifiedPart(samples, x, share) for name, x in parts.items() if len(x)}


def read_splits(
    read: Callable[[Any], Any], train: Any, validation: Any, test: Any
) -> dict[str, Any]:
    """Reads each source into a data set, and gives those as arguments for `Splits`.

    `validation` is a source like the others, or the share of `train` to hold out.
    """
    is_share = isinstance(validation, int | float)
    if is_share and not 0 <= validation < 1:
        raise InputError(f"validation is a source, or a share from 0 up to 1, not {validation}.")
    datasets = {"train": read(train), "test": None if test is None else read(test)}
    if not is_share:
        return datasets | {"validation": None if validation is None else read(validation)}
    whole = datasets["train"]
    if not validation or not hasattr(whole, "__len__") or len(whole) < 2:
        return datasets
    return datasets | _hold_out(whole, validation, targets_of(whole))


def _unstratified(samples: Any, name: str) -> Any:
    if isinstance(samples, _StratifiedPart):
        return _hold_out(samples.samples, samples.share, targets=None)[name]
    if isinstance(samples, DerivedDataset):
        source = _unstratified(samples.source, name)
        return samples if source is samples.source else samples.with_source(source)
    return samples


def as_first_released(data: Splits) -> Splits:
    """The data with its validation samples drawn without regard to their classes.

    A run that has no record of its data was split so, and has trained on all the other samples.
    Labels that such a run numbered in another way are refused.
    """
    if isinstance(data.classes, InferredClasses) and data.classes.differs_as_text:
        raise DataError(
            "This run is from release 0.1.0, which took every label for a class and sorted them "
            f"as text, so its student has other classes. Give the table classes='{AS_TEXT}' to "
            "keep them, or start a new run."
        )
    train = _unstratified(data.train, "train")
    validation = _unstratified(data.validation, "validation")
    if train is data.train and validation is data.validation:
        return data
    if train is data.train:
        raise DataError(
            "This run held out other validation samples than a reader does now, and its training "
            "data cannot be split again. Give validation=None to resume it, or start a new run."
        )
    return replace(data, train=train, validation=validation)
