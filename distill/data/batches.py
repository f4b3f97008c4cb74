"""Which samples each step gets, and this rank's parts of them."""

import math
import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from distill import trees
from distill.batch import Batch
from distill.data.seeds import seed_everything
from distill.data.splits import Splits, where
from distill.data.views import Preprocessing, Views, checked_sample
from distill.errors import DataError, DistillError
from distill.graph import preserved_random_state
from distill.tasks.collation import are_ragged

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
        parts = self.ranks * self.accumulate
        for part in range(self.rank, parts, self.ranks):
            start, end = (-(-size * edge // parts) for edge in (part, part + 1))
            yield slice(start, end) if end > start else slice(0, 2), end - start


def is_stream(samples: Any) -> bool:
    indexed = hasattr(samples, "__getitem__") and hasattr(samples, "__len__")
    return isinstance(samples, IterableDataset) or not indexed


def first_sample(samples: Any) -> Batch:
    with preserved_random_state():
        return checked_sample(
            lambda: next(iter(samples), {}) if is_stream(samples) else samples[0],
            lambda: where(samples, 0),
        )


def _spread(length: int, count: int) -> Any:
    """Up to `count` indices, evenly spaced over a data set."""
    return np.linspace(0, length - 1, min(length, count), dtype=int)


def _cut(order: Any, size: int) -> list[Any]:
    """Batches of `size`. A short last one is evened out with the one before, for BatchNorm."""
    ends = list(range(size, len(order), size))
    if ends and len(order) - ends[-1] < size / 2:
        ends[-1] = (ends[-1] - size + len(order) + 1) // 2
    return np.split(order, ends)


class _Steps:
    """Makes a step's parts from its epoch and indices, in a worker if there are any."""

    def __init__(self, views: Views, samples: Any, division: Division) -> None:
        self._views, self._samples, self._division = views, samples, division

    def parts(self, epoch: int | None, indices: Any, loaded: Any = None) -> list[Part]:
        make = partial(self._views.make, self._samples, epoch)
        rows = self._division.rows(len(indices))
        return [Part(make(indices[part], loaded and loaded[part]), size) for part, size in rows]

    def __getitem__(self, step: tuple[int | None, Any]) -> Any:
        try:
            return self.parts(*step)
        except DistillError as error:
            return error  # a loader would bury its message in a worker's traceback


def _as_it_is(step: Any) -> Any:
    return step


def _leave_signals_to_the_trainer(_: int) -> None:
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, signal.SIG_IGN)


class Batches:
    """A run's batches: the same steps for any number of ranks and workers, and from any step on."""

    def __init__(
        self,
        data: Splits,
        division: Division,
        seed: int = 0,
        preprocessing: Preprocessing | None = None,
        workers: int = 0,
        pinned: bool = False,
        views: int | None = None,
    ) -> None:
        self.data, self._division, self._workers, self._pinned = data, division, workers, pinned
        self.preprocessing = preprocessing or Preprocessing()
        self._views = Views(data, self.preprocessing, seed, bool(data.padded), views)
        if is_stream(data.train):
            first = next(self._pulled(data.train, None, _LOOKED_AT), (None, []))[1]
        else:
            first = self._views.load(data.train, None, _spread(len(data.train), _LOOKED_AT))
        if not first:
            raise DataError("The train data has no samples.")
        # Whether batches may differ in length, as those of a user's `collate_fn` always may.
        self.padded = bool(data.padded)
        if data.padded is None:
            self.padded = data.collate_fn is not None or are_ragged(first)
        self._views = replace(self._views, padded=self.padded)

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
        indices = _spread(len(train), _LOOKED_AT // 4)
        first, later = (
            trees.tensors_in(views.make(train, x, indices)) for x in (0, views.count or 1)
        )
        return all(map(torch.equal, first, later))

    def _epoch(self, epoch: int) -> list[Any]:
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
    ) -> Iterator[tuple[Any, list[Batch]]]:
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

    def _streamed(self) -> Iterator[tuple[int, Any, list[Batch]]]:
        for epoch in count():
            pulled = False
            for step in self._pulled(self.data.train, epoch, self._division.batch_size):
                pulled = True
                yield epoch, *step
            if not pulled:
                raise DataError(
                    "The train data can be read only once. Give an iterable that starts anew."
                )

    def _loaded(
        self, steps: _Steps, plan: Iterable[tuple[int | None, Any]]
    ) -> Generator[list[Part], None, None]:
        made: Any = map(steps.__getitem__, plan)
        if self._workers or self._pinned:
            loader: Any = partial(
                DataLoader, batch_size=None, collate_fn=_as_it_is, generator=torch.Generator()
            )
            made = iter(
                loader(
                    steps,
                    sampler=plan,
                    num_workers=self._workers,
                    pin_memory=self._pinned,
                    worker_init_fn=_leave_signals_to_the_trainer,
                )
            )
        try:
            for parts in made:
                if isinstance(parts, DistillError):
                    raise parts
                yield parts
        finally:
            del made  # which stops the workers now, and not when a traceback lets go of this frame

    def training(self, start: int, end: int) -> Generator[list[Part], None, None]:
        """Steps `start` up to `end`, counted over all epochs."""
        steps = _Steps(self._views, self.data.train, self._division)
        if is_stream(self.data.train):
            return (steps.parts(*step) for step in islice(self._streamed(), start, end))
        first, skipped = divmod(start, self.steps_per_epoch or 1)
        plan = ((epoch, indices) for epoch in count(first) for indices in self._epoch(epoch))
        return self._loaded(steps, islice(plan, skipped, skipped + end - start))

    def evaluation(self, samples: Any) -> Iterator[Part]:
        """Every sample once over all ranks, without augmentation."""
        steps, size = _Steps(self._views, samples, self._division), self._division.batch_size
        if is_stream(samples):
            made: Iterator[list[Part]] = (
                steps.parts(None, *step) for step in self._pulled(samples, None, size)
            )
        else:
            lengths = getattr(samples, "lengths", None)
            order = (
                np.arange(len(samples)) if lengths is None else np.argsort(lengths, kind="stable")
            )
            made = self._loaded(steps, ((None, indices) for indices in _cut(order, size)))
        return (part for parts in made for part in parts)

    def examples(self, number: int = 1) -> list[Batch]:
        """The first training batches, the same on every rank."""
        size = max(
            self._division.batch_size // (self._division.ranks * self._division.accumulate), 2
        )
        steps, train = _Steps(self._views, self.data.train, Division(size)), self.data.train
        if is_stream(train):
            plan: Iterable[Any] = self._pulled(train, 0, size)
        else:
            plan = zip(
                _cut(np.random.default_rng(0).permutation(len(train))[: size * number], size)
            )
        return [steps.parts(0, *step)[0].batch for step in islice(plan, number)]
