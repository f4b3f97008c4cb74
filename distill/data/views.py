"""Make one batch: load the samples, augment them, and give each model its own form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset

from distill.batch import IGNORED, INDEX, INPUT, LABELS, TEACHER, Batch
from distill.data.preprocess import Preprocess
from distill.data.samples import as_sample, check_finite
from distill.data.seeds import Draws, mixed, seed_everything
from distill.data.splits import Splits, where
from distill.errors import DataError, DistillError, InputError
from distill.graph import preserved_random_state
from distill.tasks import as_task
from distill.tasks.collation import SampleError


def checked_sample(load: Callable[[], Any], place: Callable[[], str]) -> Batch:
    try:
        return as_sample(load())
    except (DistillError, StopIteration):
        raise
    except Exception as error:  # a user's data set may raise anything
        raise DataError(f"Cannot load {place()}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Views:
    data: Splits
    student: Preprocess | None
    teacher: Preprocess | None
    seed: int
    padded: bool
    # If set, each sample has only so many views, which the epochs take in turn.
    count: int | None = None

    def keys(self, epoch: int | None, indices: Any) -> Any:
        """Evaluation has no epoch."""
        turn = 0 if epoch is None else epoch % (self.count or epoch + 1) + 1
        return mixed(self.seed, turn, indices)

    def load(self, samples: Any, epoch: int | None, indices: Any) -> list[Batch]:
        """A data set's own randomness is seeded by sample and epoch too."""
        found = []
        with preserved_random_state():
            for index, key in zip(
                indices.tolist(), self.keys(epoch, indices).tolist(), strict=True
            ):
                seed_everything(key)
                load, place = partial(samples.__getitem__, index), partial(where, samples, index)
                found.append(checked_sample(load, place))
        return found

    def _collated(self, samples: Any, epoch: int | None, indices: Any, loaded: Any = None) -> Batch:
        def place(row: int) -> str:
            return where(samples, int(indices[row]))

        if type(samples) is TensorDataset and len(samples.tensors) <= 2:
            rows = torch.from_numpy(indices)
            batch = dict(zip((INPUT, LABELS), (x[rows] for x in samples.tensors), strict=False))
        else:
            try:
                loaded = loaded or self.load(samples, epoch, indices)
                batch = as_task(self.data.task).collate(loaded, self.padded)
            except SampleError as error:
                raise DataError(f"In {place(error.row)}, {error}") from None
        check_finite(batch, place)
        labels, void = batch.get(LABELS), self.data.void
        if void is not None and isinstance(labels, Tensor) and not labels.is_floating_point():
            batch[LABELS] = labels.long().masked_fill(labels.long() == void, IGNORED)
        given = batch.get(INPUT)
        if isinstance(given, Tensor) and given.dtype is torch.uint8 and given.ndim == 4:
            batch[INPUT] = given / 255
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
            ours, theirs = self._soft(batch[LABELS]), self._soft(others[LABELS])
            batch[LABELS] = theirs.lerp(
                ours, shares.view(-1, *[1] * (ours.ndim - 1)).to(ours.dtype)
            )
        return batch

    def make(
        self, samples: Any, epoch: int | None, indices: Any, loaded: Sequence[Batch] | None = None
    ) -> Batch:
        """The batch of these samples in that epoch. A stream gives them as `loaded`."""
        batch = self._collated(samples, epoch, indices, loaded)
        if epoch is not None and self.data.augment is not None:
            batch = self._augmented(samples, epoch, indices, batch, loaded is not None)
        raw = batch.get(INPUT)
        for prefix, preprocess in (("", self.student), (TEACHER, self.teacher)):
            if preprocess is not None and not (prefix and preprocess is self.student):
                made = preprocess(raw)
                if not prefix:
                    batch.pop(INPUT, None)
                made = made if isinstance(made, Mapping) else {INPUT: made}
                batch |= {prefix + key: value for key, value in made.items()}
        if self.student is not None and self.teacher is None and isinstance(raw, Tensor):
            batch[TEACHER + INPUT] = raw
        if isinstance(raw, list) and self.student is None and isinstance(raw[0], str | tuple):
            raise InputError("Text needs a tokeniser. Give student.preprocess={tokenizer: NAME}.")
        batch = as_task(self.data.task).add_labels(batch)
        return batch | {INDEX: torch.from_numpy(np.asarray(indices))}
