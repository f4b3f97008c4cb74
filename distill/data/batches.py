"""Which samples each step gets, and this rank's parts of them."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from distill import trees
from distill.batch import LABELS, Batch
from distill.data.pictures import picture_dataset
from distill.data.seeds import seed_everything
from distill.data.splits import Indices, Selection, Splits, spread, where
from distill.data.views import UNFINISHED, Preprocessing, Views, checked_sample
from distill.data.workers import Loader
from distill.errors import DataError
from distill.graph import preserved_random_state
from distill.tasks.collation import are_ragged, needs_mask

# Samples are sorted by length within this many batches, which keeps the order random enough.
_WINDOW = 50
_LOOKED_AT = 64


class Part(NamedTuple):
    """What one rank runs at once."""

    batch: Batch
    # How many samples count. A rank with nothing left repeats some, to keep step with the others.
    size: int


@dataclass(frozen=True)
class Division:
    """How a step's samples are divided up."""

    batch_size: int
    accumulate: int = 1
    rank: int = 0
    ranks: int = 1

    def rows(self, size: int) -> Iterator[tuple[slice, int]]:
        """The rows of each of this rank's parts in a step of `size`, and how many count."""
        parts = self.ranks * self.accumulate
        for part in range(self.rank, parts, self.ranks):
            start, end = (-(-size * edge // parts) for edge in (part, part + 1))
            yield slice(start, end) if end > start else slice(0, 2), end - start


def is_stream(samples: Any) -> bool:
    """Whether a data set can only be read in order."""
    indexed = hasattr(samples, "__getitem__") and hasattr(samples, "__len__")
    return isinstance(samples, IterableDataset) or not indexed


def first_sample(samples: Any) -> Batch:
    """A data set's first sample, as a dict."""
    with preserved_random_state():
        return checked_sample(
            lambda: next(iter(samples), {}) if is_stream(samples) else samples[0],
            lambda: where(samples, 0),
        )


def _cut(order: Indices, size: int) -> list[Indices]:
    """Batches of `size`. A short last one is evened out with the one before, for BatchNorm."""
    ends = list(range(size, len(order), size))
    if ends and len(order) - ends[-1] < size / 2:
        ends[-1] = (ends[-1] - size + len(order) + 1) // 2
    return np.split(order, ends)


def _is_in_memory(samples: Any) -> bool:
    """Whether a data set is tensors, whose rows take longer to send than to gather."""
    if isinstance(samples, Selection | Subset):
        return _is_in_memory(samples.samples if isinstance(samples, Selection) else samples.dataset)
    return type(samples) in (TensorDataset, torch.Tensor, np.ndarray)


def _crops_when_reading(data: Splits, first: Batch) -> bool:
    """Whether the reader can make the random crops: of pictures, without labels for pixels."""
    return (
        data.augment is not None
        and data.augment.has_regions
        and data.collate_fn is None
        and not is_stream(data.train)
        and picture_dataset(data.train) is not None
        and getattr(first.get(LABELS), "ndim", 0) < 2
    )


@dataclass(frozen=True)
class _Steps:
    """Makes this rank's parts of a step, in a worker if there are any."""

    views: Views
    division: Division
    defers: bool = False

    def parts(
        self, samples: Any, epoch: int | None, indices: Indices, loaded: list[Batch] | None = None
    ) -> list[Part]:
        parts = []
        for rows, size in self.division.rows(len(indices)):
            batch = self.views.begin(samples, epoch, indices[rows], loaded and loaded[rows])
            is_left = self.defers and self.views.can_finish_on_device(batch)
            parts.append(Part(batch if is_left else self.views.finish(batch), size))
        return parts

    def of_split(self, split: str, epoch: int | None, indices: Indices) -> list[Part]:
        return self.parts(getattr(self.views.data, split), epoch, indices)


class Batches:
    """A run's batches: the same steps for any number of ranks and workers, and from any step on.

    Args:
        workers: The processes that make batches of indexed data. None starts as many as pay.
        pinned: Put the batches in page-locked memory.
        views: If set, each sample has only so many views, which the epochs take in turn.
        device: Where the steps run. On the CPU, they need cores that workers would take.
        defers: `training` and `evaluation` give images as they were read, for `on_device`.
    """

    def __init__(
        self,
        data: Splits,
        division: Division,
        seed: int = 0,
        preprocessing: Preprocessing | None = None,
        workers: int | None = 0,
        pinned: bool = False,
        views: int | None = None,
        device: torch.device | str = "cpu",
        defers: bool = False,
    ) -> None:
        self.data, self._division = data, division
        # The seconds that the consumer of `training` has spent waiting for its steps.
        self.waited = 0.0
        self.preprocessing = preprocessing or Preprocessing()
        self._views = Views(data, self.preprocessing, seed, bool(data.padded), views)
        if is_stream(data.train):
            first = next(self._pulled(data.train, None, _LOOKED_AT), (None, []))[1]
        else:
            first = self._views.load(data.train, None, spread(len(data.train), _LOOKED_AT))
        if not first:
            raise DataError("The train data has no samples.")
        # Whether batches may differ in length, as those of a user's `collate_fn` always may.
        self.padded = masked = bool(data.padded)
        if data.padded is None:
            self.padded = data.collate_fn is not None or are_ragged(first)
            masked = data.collate_fn is None and needs_mask(first)
        crops = _crops_when_reading(data, first[0])
        self._views = replace(self._views, padded=masked, crops_when_reading=crops)
        self._steps = _Steps(self._views, division, defers)
        if workers is None and all(map(_is_in_memory, data.by_name().values())):
            workers = 0
        on_cpu = torch.device(device).type == "cpu"
        self._loader = Loader(
            self._steps.of_split, workers, ranks=division.ranks, on_cpu=on_cpu, pinned=pinned
        )

    @property
    def workers(self) -> int:
        """How many workers are running."""
        return self._loader.running

    def close(self) -> None:
        """Stops the workers. They start again if more batches are asked for."""
        self._loader.close()

    def on_device(self, batch: Batch, move: Callable[[Batch], Batch]) -> Batch:
        """A batch of `training` or `evaluation`, finished on the device where `move` puts it."""
        if UNFINISHED not in batch:
            return move(batch)
        return move(self._views.finish(move(batch)))  # the second sets the memory format

    @property
    def steps_per_epoch(self) -> int | None:
        train = self.data.train
        return (
            math.ceil(len(train) / self._division.batch_size) if hasattr(train, "__len__") else None
        )

    def repeat(self) -> bool:
        """Whether a later epoch gives a sample as the first one did. A stream is taken not to."""
        train, views = self.data.train, self._views
        if is_stream(train):
            return False
        indices = spread(len(train), _LOOKED_AT // 4)
        first, later = (
            trees.tensors_in(views.finish(views.begin(train, epoch, indices)))
            for epoch in (0, views.count or 1)
        )
        return all(map(torch.equal, first, later))

    def _epoch(self, epoch: int) -> list[Indices]:
        train, size = self.data.train, self._division.batch_size
        generator = np.random.default_rng([self._views.seed, epoch])
        order = generator.permutation(len(train))
        if not hasattr(train, "lengths"):
            return _cut(order, size)
        windows = np.arange(len(order)) // (size * _WINDOW)
        steps = _cut(order[np.lexsort((np.asarray(train.lengths)[order], windows))], size)
        return [steps[index] for index in generator.permutation(len(steps))]

    def _pulled(
        self, samples: Any, epoch: int | None, size: int
    ) -> Iterator[tuple[Indices, list[Batch]]]:
        """A stream's samples, a step at a time, with their places in it."""
        if epoch is not None and hasattr(samples, "set_epoch"):
            samples.set_epoch(epoch)
        stream = None
        for start in count(0, size):
            loaded: list[Batch] = []
            with preserved_random_state():
                seed_everything(int(self._views.keys(epoch, start)[0]))
                stream = iter(samples) if stream is None else stream
                try:
                    for index in range(start, start + size):
                        loaded.append(
                            self._views.sample(stream.__next__, partial("sample {}".format, index))
                        )
                except StopIteration:
                    pass
            if not loaded:
                return
            yield np.arange(start, start + len(loaded)), loaded

    def _streamed(self) -> Iterator[tuple[int, Indices, list[Batch]]]:
        for epoch in count():
            pulled = False
            for step in self._pulled(self.data.train, epoch, self._division.batch_size):
                pulled = True
                yield epoch, *step
            if not pulled:
                raise DataError(
                    "The train data can be read only once. Give an iterable that starts anew."
                )

    def _made_here(self, samples: Any, plan: Iterable[Any]) -> Generator[list[Part], None, None]:
        return (self._loader.pin(self._steps.parts(samples, *step)) for step in plan)

    def training(self, start: int, end: int) -> Generator[list[Part], None, None]:
        """Steps `start` up to `end`, counted over all epochs."""
        if is_stream(self.data.train):
            steps = self._made_here(self.data.train, islice(self._streamed(), start, end))
        else:
            first, skipped = divmod(start, self.steps_per_epoch or 1)
            plan = (("train", epoch, x) for epoch in count(first) for x in self._epoch(epoch))
            steps = self._loader.map(islice(plan, skipped, skipped + end - start))
        with closing(steps):
            asked_at = perf_counter()
            for parts in steps:
                self.waited += perf_counter() - asked_at
                yield parts
                asked_at = perf_counter()

    def evaluation(self, samples: Any) -> Iterator[Part]:
        """Every sample once over all ranks, without augmentation."""
        size = self._division.batch_size
        if is_stream(samples):
            pulled = self._pulled(samples, None, size)
            steps = self._made_here(samples, ((None, *step) for step in pulled))
        else:
            lengths = getattr(samples, "lengths", None)
            order = (
                np.arange(len(samples)) if lengths is None else np.argsort(lengths, kind="stable")
            )
            plan = [(None, indices) for indices in _cut(order, size)]
            split = next((name for name, x in self.data.by_name().items() if x is samples), None)
            if split is None:  # the workers have only the run's own data
                steps = self._made_here(samples, plan)
            else:
                steps = self._loader.map((split, *step) for step in plan)
        return (part for parts in steps for part in parts)

    def examples(self, number: int = 1) -> list[Batch]:
        """The first training batches, finished on the host and the same on every rank."""
        size = max(
            self._division.batch_size // (self._division.ranks * self._division.accumulate), 2
        )
        steps, train = _Steps(self._views, Division(size)), self.data.train
        if is_stream(train):
            plan: Iterable[Any] = self._pulled(train, 0, size)
        else:
            plan = zip(
                _cut(np.random.default_rng(0).permutation(len(train))[: size * number], size)
            )
        return [steps.parts(train, 0, *step)[0].batch for step in islice(plan, number)]
