"""Make one batch: load the samples, augment them, and give each model its own form.

The first half, `Views.begin`, runs on the host. For images, `Views.finish` may run on the device.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset

from distill.batch import IGNORED, INDEX, INPUT, LABELS, Batch, teacher_prefix
from distill.data.augment import Augment
from distill.data.cropping import Region
from distill.data.pictures import picture_dataset
from distill.data.preprocess import Images, Preprocess
from distill.data.samples import are_bytes, as_sample, check_finite, scaled
from distill.data.seeds import Draws, mixed, seed_everything
from distill.data.splits import Indices, Splits, where
from distill.errors import DataError, DistillError, InputError
from distill.graph import preserved_random_state
from distill.tasks import BaseTask, as_task
from distill.tasks.collation import SampleError

# In a batch that is only begun: its `_Remainder`.
UNFINISHED = "unfinished"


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

    @property
    def runs_on_any_device(self) -> bool:
        """Whether it only resizes and standardises images. A user's function stays on the host."""
        return all(x is None or type(x) is Images for x in (self.student, *self.teachers.values()))

    def __call__(self, batch: Batch) -> Batch:
        """The batch with the student's form of the input, and each teacher's where that differs."""
        raw = batch.get(INPUT)
        if self.student is not None:
            batch = {key: value for key, value in batch.items() if key != INPUT}
            batch |= _preprocessed(self.student, raw)
        elif isinstance(raw, list) and isinstance(raw[0], str | tuple):
            raise InputError("Text needs a tokeniser. Give student.preprocess.tokenizer=NAME.")
        elif are_bytes(raw):
            batch = batch | {INPUT: scaled(raw)}
        for name, preprocess in self.teachers.items():
            if preprocess is self.student or (preprocess is None and not isinstance(raw, Tensor)):
                continue
            form = {INPUT: scaled(raw)} if preprocess is None else _preprocessed(preprocess, raw)
            batch = batch | {teacher_prefix(name) + key: value for key, value in form.items()}
        return batch


def _preprocessed(preprocess: Preprocess, raw: Any) -> Batch:
    if type(preprocess) is Images and are_bytes(raw):
        return {INPUT: preprocess.of_bytes(raw)}
    form = preprocess(scaled(raw))
    return dict(form) if isinstance(form, Mapping) else {INPUT: form}


@dataclass(frozen=True)
class _Remainder:
    """What finishing a batch takes, besides its samples."""

    # The samples' seeds, if they are to be augmented.
    keys: NDArray[np.uint64] | None = None
    # The samples to mix them with. Without any, as in a stream, each takes its neighbour.
    partners: Batch | None = None


@dataclass(frozen=True)
class Views:
    """Makes batches: each sample as augmented for an epoch, in the form of each model."""

    data: Splits
    preprocessing: Preprocessing
    seed: int
    padded: bool
    # If set, each sample has only so many views, which the epochs take in turn.
    count: int | None = None
    # Whether random crops are cut from pictures as they are read, which resamples them only once.
    crops_when_reading: bool = False

    @cached_property
    def _task(self) -> BaseTask:
        return as_task(self.data.task)

    def sample(self, load: Callable[[], Any], place: Callable[[], str]) -> Any:
        """A loaded sample: as a dict, unless a `collate_fn` takes it as it is."""
        return checked_sample(load, place, as_sample if self.data.collate_fn is None else _as_it_is)

    def keys(self, epoch: int | None, indices: Indices | int) -> NDArray[np.uint64]:
        """The seed of each sample in an epoch. Evaluation has no epoch."""
        turn = 0 if epoch is None else epoch % (self.count or epoch + 1) + 1
        return mixed(self.seed, turn, indices)

    def load(
        self, samples: Any, epoch: int | None, indices: Indices, regions: Sequence[Region] = ()
    ) -> list[Batch]:
        """These samples, or these regions of their pictures.

        A data set's own randomness is seeded by sample and epoch too.
        """
        loaded, keys = [], self.keys(epoch, indices).tolist()
        pictures = picture_dataset(samples) if regions else None
        with preserved_random_state():
            for row, index in enumerate(indices.tolist()):
                seed_everything(keys[row])
                load, place = partial(samples.__getitem__, index), partial(where, samples, index)
                with pictures.showing(regions[row]) if pictures is not None else nullcontext():
                    loaded.append(self.sample(load, place))
        return loaded

    def _collated(
        self, samples: Any, epoch: int | None, indices: Indices, loaded: list[Batch] | None = None
    ) -> Batch:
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
        return batch

    def _read(self, samples: Any, epoch: int, indices: Indices, draw: Draws) -> Batch:
        """A batch to augment, with any random crop that is made in reading."""
        assert self.data.augment is not None
        if not self.crops_when_reading:
            return self._collated(samples, epoch, indices)
        loaded = self.load(samples, epoch, indices, self.data.augment.regions(draw))
        return self._collated(samples, epoch, indices, loaded)

    def _with_soft_labels(self, batch: Batch) -> Batch:
        labels = batch.get(LABELS)
        if labels is None or labels.is_floating_point():
            return batch
        if labels.ndim > 1 or self.data.class_count is None:
            raise InputError(
                "mixup and cutmix need one class a sample, and the data's classes=[...]."
            )
        if (labels < 0).any():
            raise DataError("mixup and cutmix need a label for every sample, and some have none.")
        return batch | {LABELS: functional.one_hot(labels.long(), self.data.class_count).float()}

    def begin(
        self, samples: Any, epoch: int | None, indices: Indices, loaded: list[Batch] | None = None
    ) -> Batch:
        """These samples as they are read, for `finish`. A stream gives them as `loaded`."""
        augment = self.data.augment
        if epoch is None or augment is None:
            batch, remainder = self._collated(samples, epoch, indices, loaded), _Remainder()
        else:
            keys, partners = self.keys(epoch, indices), None
            draws = augment.stages(Draws(keys), picks_partners=loaded is None)
            if loaded is None:
                batch = self._read(samples, epoch, indices, draws.move)
            else:
                batch = self._collated(samples, epoch, indices, loaded)
            if not isinstance(batch.get(INPUT), Tensor):
                raise InputError("Augmenting needs samples that are images, or (image, labels).")
            if augment.mixes:
                batch = self._with_soft_labels(batch)
            if augment.mixes and loaded is None:
                # From the whole data set, so that a view does not depend on its batch.
                picked = (draws.partner(1)[:, 0] * len(samples)).long().numpy()
                partners = self._read(samples, epoch, picked, draws.partner_move)
                partners = self._with_soft_labels(_input_and_labels(partners))
            remainder = _Remainder(keys, partners)
        return batch | {INDEX: torch.from_numpy(np.asarray(indices)), UNFINISHED: remainder}

    def can_finish_on_device(self, batch: Batch) -> bool:
        """Whether a begun batch holds images, and none of the user's code has yet to see it."""
        images = batch.get(INPUT)
        return (
            isinstance(images, Tensor)
            and images.ndim == 4
            and self.preprocessing.runs_on_any_device
            and type(self._task).add_labels is BaseTask.add_labels
        )

    def _moved(self, augment: Augment, batch: Batch, draw: Draws) -> Batch:
        if self.crops_when_reading:
            return batch
        images, labels = augment.moved(scaled(batch[INPUT]), batch.get(LABELS), draw)
        return batch | {INPUT: images} | ({} if labels is None else {LABELS: labels})

    def _augmented(self, batch: Batch, keys: NDArray[np.uint64], partners: Batch | None) -> Batch:
        augment = self.data.augment
        assert augment is not None
        draws = augment.stages(Draws(keys), picks_partners=partners is not None)
        batch = self._moved(augment, batch, draws.move)
        if not augment.mixes:
            return batch
        if partners is None:
            partners = {key: x.roll(1, 0) for key, x in _input_and_labels(batch).items()}
        else:
            partners = self._moved(augment, partners, draws.partner_move)
        images, shares = augment.mixed(scaled(batch[INPUT]), scaled(partners[INPUT]), draws.mix)
        if LABELS not in batch:
            return batch | {INPUT: images}
        labels = batch[LABELS]
        shares = shares.view(-1, *[1] * (labels.ndim - 1)).to(labels.dtype)
        return batch | {INPUT: images, LABELS: partners[LABELS].lerp(labels, shares)}

    def finish(self, begun: Batch) -> Batch:
        """A begun batch, augmented and in each model's form, on the device where it is."""
        batch = dict(begun)
        indices, remainder = batch.pop(INDEX), batch.pop(UNFINISHED)
        if remainder.keys is not None:
            batch = self._augmented(batch, remainder.keys, remainder.partners)
        return self._task.add_labels(self.preprocessing(batch)) | {INDEX: indices}


def _input_and_labels(batch: Batch) -> Batch:
    return {key: batch[key] for key in (INPUT, LABELS) if key in batch}
