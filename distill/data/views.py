"""Make one batch: load the samples, augment them, and give each model its own form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset

from distill.batch import IGNORED, INDEX, INPUT, LABELS, Batch, teacher_prefix
from distill.data.preprocess import Preprocess
from distill.data.samples import as_sample, check_finite
from distill.data.seeds import Draws, mixed, seed_everything
from distill.data.splits import Splits, where
from distill.errors import DataError, DistillError, InputError
from distill.graph import preserved_random_state
from distill.tasks import BaseTask, as_task
from distill.tasks.collation import SampleError


def _as_it_is(sample: Any) -> Any:
    return sample


def checked_sample(
    load: Callable[[], Any], place: Callable[[], str], convert: Callable[[Any], Batch] = as_sample
) -> Batch:
    """Load a sample. Whatever goes wrong is a `DataError` that names its place."""
    try:
        return convert(load())
    except (DistillError, StopIteration):
        raise
    except Exception as error:  # a user's data set may raise anything
        raise DataError(f"Cannot load {place()}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Preprocessing:
    """What each model makes of a batch's input."""

    student: Preprocess | None = None
    # By the teacher's name. The one under an empty name is for all teachers.
    teachers: Mapping[str, Preprocess | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        student: Preprocess | None,
        teacher: Preprocess | Mapping[str, Preprocess | None] | None,
        teacher_names: Sequence[str],
    ) -> "Preprocessing":
        """A student without its own takes the first teacher's."""
        if not isinstance(teacher, Mapping):
            return cls(student or teacher, {"": teacher})
        if unknown := teacher.keys() - teacher_names:
            raise InputError(
                f"teacher_preprocess names '{min(unknown)}', but the teachers are {teacher_names}."
            )
        teachers = {name: teacher.get(name) for name in teacher_names}
        return cls(student or teachers[teacher_names[0]], teachers)

    def of_teacher(self, name: str) -> Preprocess | None:
        return self.teachers.get(name, self.teachers.get(""))

    def __call__(self, batch: Batch) -> Batch:
        """The batch with the student's form of the input, and each teacher's where that differs."""
        raw = batch.get(INPUT)
        if self.student is not None:
            batch = {key: value for key, value in batch.items() if key != INPUT}
            batch |= _preprocessed(self.student, raw)
        elif isinstance(raw, list) and isinstance(raw[0], str | tuple):
            raise InputError("Text needs a tokeniser. Give student.preprocess.tokenizer=NAME.")
        for name, preprocess in self.teachers.items():
            if preprocess is self.student or (preprocess is None and not isinstance(raw, Tensor)):
                continue
            form = {INPUT: raw} if preprocess is None else _preprocessed(preprocess, raw)
            batch = batch | {teacher_prefix(name) + key: value for key, value in form.items()}
        return batch


def _preprocessed(preprocess: Preprocess, raw: Any) -> Batch:
    form = preprocess(raw)
    return dict(form) if isinstance(form, Mapping) else {INPUT: form}


@dataclass(frozen=True)
class Views:
    """Makes batches: each sample as augmented for an epoch, in the form of each model."""

    data: Splits
    preprocessing: Preprocessing
    seed: int
    padded: bool
    # If set, each sample has only so many views, which the epochs take in turn.
    count: int | None = None

    @cached_property
    def _task(self) -> BaseTask:
        return as_task(self.data.task)

    def sample(self, load: Callable[[], Any], place: Callable[[], str]) -> Any:
        """A loaded sample: as a dict, unless a `collate_fn` takes it as it is."""
        return checked_sample(load, place, as_sample if self.data.collate_fn is None else _as_it_is)

    def keys(self, epoch: int | None, indices: Any) -> Any:
        """The seed of each sample in an epoch. Evaluation has no epoch."""
        turn = 0 if epoch is None else epoch % (self.count or epoch + 1) + 1
        return mixed(self.seed, turn, indices)

    def load(self, samples: Any, epoch: int | None, indices: Any) -> list[Batch]:
        """These samples. A data set's own randomness is seeded by sample and epoch too."""
        loaded = []
        with preserved_random_state():
            for index, key in zip(
                indices.tolist(), self.keys(epoch, indices).tolist(), strict=True
            ):
                seed_everything(key)
                load, place = partial(samples.__getitem__, index), partial(where, samples, index)
                loaded.append(self.sample(load, place))
        return loaded

    def _collated(self, samples: Any, epoch: int | None, indices: Any, loaded: Any = None) -> Batch:
        def place(row: int) -> str:
            return where(samples, int(indices[row]))

        has_tensors = type(samples) is TensorDataset and len(samples.tensors) <= 2
        if self.data.collate_fn is not None:
            collate = partial(self.data.collate_fn, loaded or self.load(samples, epoch, indices))
            with preserved_random_state():  # it may draw, as one that masks words does
                seed_everything(int(self.keys(epoch, indices).sum()))
                batch = checked_sample(collate, lambda: f"the batch of {place(0)} with collate_fn")
        elif has_tensors and type(self._task).collate is BaseTask.collate:
            rows = torch.from_numpy(indices)
            batch = dict(zip((INPUT, LABELS), (x[rows] for x in samples.tensors), strict=False))
        else:
            try:
                loaded = loaded or self.load(samples, epoch, indices)
                batch = self._task.collate(loaded, self.padded)
            except SampleError as error:
                raise DataError(f"In {place(error.row)}, {error}") from None
        check_finite(batch, place)
        labels, void = batch.get(LABELS), self.data.void
        if void is not None and isinstance(labels, Tensor) and not labels.is_floating_point():
            batch[LABELS] = labels.long().masked_fill(labels.long() == void, IGNORED)
        images = batch.get(INPUT)
        if isinstance(images, Tensor) and images.dtype is torch.uint8 and images.ndim == 4:
            batch[INPUT] = images / 255
        return batch

    def _moved(self, batch: Batch, draw: Draws) -> Batch:
        assert self.data.augment is not None
        if not isinstance(batch.get(INPUT), Tensor):
            raise InputError("Augmenting needs samples that are images, or (image, labels).")
        images, labels = self.data.augment.moved(batch[INPUT], batch.get(LABELS), draw)
        return batch | {INPUT: images} | ({} if labels is None else {LABELS: labels})

    def _soft(self, labels: Tensor) -> Tensor:
        if labels.is_floating_point():
            return labels
        if labels.ndim > 1 or self.data.class_count is None:
            raise InputError("mixup and cutmix need one class a sample, and Splits(classes=...).")
        return functional.one_hot(labels.long(), self.data.class_count).float()

    def _augmented(
        self, samples: Any, epoch: int, indices: Any, batch: Batch, streamed: bool
    ) -> Batch:
        augment, draw = self.data.augment, Draws(self.keys(epoch, indices))
        assert augment is not None
        batch = self._moved(batch, draw)
        if not augment.mixes:
            return batch
        if streamed:
            others = {key: batch[key].roll(1, 0) for key in (INPUT, LABELS) if key in batch}
        else:  # a partner from the whole data set, so that a view does not depend on its batch
            partners = (draw(1)[:, 0] * len(samples)).long().numpy()
            others = self._moved(self._collated(samples, epoch, partners), draw)
        batch[INPUT], shares = augment.mixed(batch[INPUT], others[INPUT], draw)
        if LABELS in batch:
            first, second = self._soft(batch[LABELS]), self._soft(others[LABELS])
            batch[LABELS] = second.lerp(
                first, shares.view(-1, *[1] * (first.ndim - 1)).to(first.dtype)
            )
        return batch

    def make(
        self, samples: Any, epoch: int | None, indices: Any, loaded: Sequence[Batch] | None = None
    ) -> Batch:
        """The batch of these samples in that epoch. A stream gives them as `loaded`."""
        batch = self._collated(samples, epoch, indices, loaded)
        if epoch is not None and self.data.augment is not None:
            batch = self._augmented(samples, epoch, indices, batch, loaded is not None)
        batch = self._task.add_labels(self.preprocessing(batch))
        return batch | {INDEX: torch.from_numpy(np.asarray(indices))}
