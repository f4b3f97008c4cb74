"""The names of a run's classes, and putting them in the order of a teacher or an earlier run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from distill.batch import IGNORED, LABELS
from distill.data.batches import is_stream
from distill.data.fingerprints import digest, fingerprint
from distill.data.labels import InferredClasses, listed, plain
from distill.data.samples import as_sample
from distill.data.splits import DerivedDataset, Splits, targets_of, where
from distill.errors import DataError
from distill.tasks import as_task


def class_names(data: Splits) -> list[str] | None:
    """The names of the classes in the order of their numbers; None if there is only a count."""
    return list(map(str, data.classes)) if isinstance(data.classes, Sequence) else None


def has_named_classes(data: Splits) -> bool:
    """Whether the classes have names, other than whole numbers that stand for themselves."""
    return any(name != str(index) for index, name in enumerate(class_names(data) or ()))


class _Relabelling:
    """Gives the label of class `i` the number `numbers[i]`, out of `count`."""

    def __init__(self, numbers: Sequence[int], count: int, data: Splits) -> None:
        self.numbers, self.count, self._void = np.array(numbers, np.int64), count, data.void
        self._are_scores = as_task(data.task).label_kind == "numbers"

    def indices(self, labels: Any) -> Any:
        """The new numbers of an array of classes."""
        labels = labels.astype(np.int64)
        counted = (labels != IGNORED) & (labels != self._void)
        unknown = counted & ((labels < 0) | (labels >= len(self.numbers)))
        if unknown.any():
            raise DataError(
                f"A sample has the label {labels[unknown][0]}, but the data names "
                f"{len(self.numbers)} classes. Give classes a name for every label."
            )
        return np.where(counted, self.numbers[np.where(counted, labels, 0)], IGNORED)

    def _array(self, labels: Any) -> Any:
        if labels.dtype.kind != "f" and not self._are_scores:
            return self.indices(labels)
        if len(self.numbers) not in labels.shape:
            return self.indices(labels).astype(labels.dtype)
        # A score for every class, as soft labels and those of several classes at once have.
        axis = -1 if labels.shape[-1] == len(self.numbers) else 0
        scores = np.moveaxis(labels, axis, -1)
        moved = np.zeros((*scores.shape[:-1], self.count), labels.dtype)
        moved[..., self.numbers] = scores
        return np.moveaxis(moved, -1, axis)

    def _labels(self, labels: Any) -> Any:
        if labels is None:
            return None
        if isinstance(labels, Mapping | str):
            raise DataError(
                f"Labels that are a {type(labels).__name__} cannot be put in another order of "
                "classes. Number the classes as the model does."
            )
        if isinstance(labels, torch.Tensor):
            return torch.from_numpy(self._array(labels.numpy(force=True)))
        moved = self._array(np.asarray(labels))
        return moved.tolist() if isinstance(labels, int | float | list) else moved

    def __call__(self, sample: Any) -> Any:
        """The sample with its new labels, in the form that it came in."""
        if isinstance(sample, Mapping):
            return {**sample, LABELS: self._labels(sample[LABELS])} if LABELS in sample else sample
        is_pair = isinstance(sample, tuple | list) and len(sample) == 2
        if not is_pair or isinstance(sample[1], str) or isinstance(sample[0], int | float):
            return sample
        return sample[0], self._labels(sample[1])


class _Relabelled(DerivedDataset):
    """A data set with its classes numbered in another order."""

    def __init__(self, source: Any, relabel: _Relabelling) -> None:
        self.source, self._relabel = source, relabel

    def with_source(self, source: Any) -> "_Relabelled":
        return type(self)(source, self._relabel)

    def fingerprint(self) -> str:
        return digest(fingerprint(self.source), self._relabel.numbers)


class _RelabelledStream(_Relabelled):
    def __iter__(self) -> Iterator[Any]:
        return map(self._relabel, self.source)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)


class _RelabelledSizedStream(_RelabelledStream):
    def __len__(self) -> int:
        return len(self.source)


class _RelabelledIndexed(_Relabelled):
    def __init__(self, source: Any, relabel: _Relabelling) -> None:
        super().__init__(source, relabel)
        if hasattr(source, "lengths"):
            self.lengths = source.lengths
        if (targets := targets_of(source)) is not None:
            self.targets = relabel.indices(targets)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self._relabel(self.source[index])

    def where(self, index: int) -> str:
        return where(self.source, index)


def _relabelled(samples: Any, relabel: _Relabelling) -> _Relabelled:
    if not is_stream(samples):
        return _RelabelledIndexed(samples, relabel)
    kind = _RelabelledSizedStream if hasattr(samples, "__len__") else _RelabelledStream
    return kind(samples, relabel)


def _collate_relabelled(collate: Callable[[Any], Any], relabel: _Relabelling, samples: Any) -> Any:
    return relabel(as_sample(collate(samples)))


def _letters(name: str) -> str:
    """A name without its case, and without the spaces and dashes between its words."""
    return re.sub(r"(?<=[^\W\d_])[\s_/-]+(?=[^\W_])|(?<=\d)[\s_/-]+(?=[^\W\d_])", "", plain(name))


# The spellings of a name, from the strictest. ImageNet lists synonyms: "tench, Tinca tinca".
_SPELLINGS: tuple[Callable[[str], list[str]], ...] = (
    lambda name: [name],
    lambda name: [_letters(name)],
    lambda name: [_letters(name.partition(",")[0])],
    lambda name: [_letters(synonym) for synonym in name.split(",")],
)


def _match(names: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """The place in `wanted` of each name that means exactly one of them."""
    places: dict[str, int] = {}
    for strictness, spellings in enumerate(_SPELLINGS):
        taken, candidates = set(places.values()), defaultdict(set)
        for place, name in enumerate(wanted):
            if place not in taken:
                for spelling in spellings(name):
                    candidates[spelling].add(place)
        claims = defaultdict(list)
        for name in names:
            fitting = candidates[_letters(name) if strictness else name]
            if name not in places and len(fitting) == 1:
                claims[min(fitting)].append(name)
        places |= {rivals[0]: place for place, rivals in claims.items() if len(rivals) == 1}
    return places


def in_class_order(data: Splits, names: Sequence[str]) -> Splits:
    """The data with exactly these classes, every split relabelled by name.

    `names` may have more classes than the data. Data that names none is left as it is.
    """
    current, names = class_names(data), list(map(str, names))
    if current is None or current == names:
        return data
    places = _match(current, names)
    if missing := [name for name in current if name not in places]:
        raise DataError(f"The data has the class '{missing[0]}', not one of: {listed(names)}.")
    numbers = [places[name] for name in current]
    if numbers == list(range(len(numbers))) and (
        len(numbers) == len(names) or as_task(data.task).label_kind == "classes"
    ):
        return replace(data, classes=names)
    relabel = _Relabelling(numbers, len(names), data)
    if data.collate_fn is not None:  # only it knows where a sample has its labels
        collate = partial(_collate_relabelled, data.collate_fn, relabel)
        return replace(data, collate_fn=collate, classes=names, void=None)
    splits: dict[str, Any] = {key: _relabelled(x, relabel) for key, x in data.by_name().items()}
    return replace(data, **splits, classes=names, void=None)


def follow_teacher(data: Splits, teacher_names: Sequence[str]) -> Splits:
    """The data with its classes numbered as the teacher's are, which are `teacher_names` in order.

    Whole numbers stand for themselves, and an order that was given as `classes` is kept. Where no
    name matches, the order is kept too, and a note says how the classes were paired.
    """
    names = class_names(data) or []
    if not has_named_classes(data):
        return data
    places = _match(names, teacher_names)
    if isinstance(data.classes, InferredClasses) and places:
        if missing := [name for name in names if name not in places]:
            raise DataError(
                f"The teacher has the data's classes {listed(list(places))}, but not "
                f"{listed(missing)}. Its classes are: {listed(teacher_names)}. Give the data's "
                "names in the teacher's order as classes=[...], or rename them."
            )
        return in_class_order(data, teacher_names)
    agree = all(places.get(name) == place for place, name in enumerate(names))
    if agree or len(names) != len(teacher_names):
        return data
    pairs = [f"{ours} = {theirs}" for ours, theirs in zip(names, teacher_names, strict=True)]
    note = (
        f"The data's classes are paired with the teacher's in order: {listed(pairs)}. "
        "`classes` sets the order."
    )
    return data if note in data.notes else replace(data, notes=(*data.notes, note))
