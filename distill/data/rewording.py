"""More text for the teacher to label, made from the training text.

After Tang et al., "Distilling Task-Specific Knowledge from BERT into Simple Neural Networks"
(2019). A changed sentence may mean something else, so it loses its label.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from distill.batch import IGNORED, INPUT, LABELS, Batch
from distill.data.batches import is_stream
from distill.data.samples import as_sample
from distill.data.splits import DerivedDataset, Splits
from distill.data.spool import Record, Spool
from distill.errors import InputError
from distill.schedules import is_number
from distill.tasks import as_task

_LONGEST_SPAN = 12


def _texts(sample: Batch) -> list[str]:
    inputs = sample.get(INPUT)
    texts = list(inputs) if isinstance(inputs, tuple) else [inputs]
    label = sample.get(LABELS, torch.tensor(0))
    is_class = isinstance(label, torch.Tensor) and not (label.ndim or label.is_floating_point())
    is_text = all(isinstance(text, str) for text in texts)
    if not (is_text and is_class) or sample.keys() - {INPUT, LABELS}:
        raise InputError("Rewording needs samples of text, each with one class or no label.")
    return list(map(str, texts))


def _sample(value: tuple[list[str], int | None]) -> Batch:
    texts, label = value
    return {INPUT: texts[0] if len(texts) == 1 else tuple(texts), LABELS: label}


@dataclass(frozen=True)
class Reword:
    """Text augmentation. Given `Splits`, it adds unlabelled variants of each training sample."""

    copies: int = 8
    # The share of the copies that are a short run of the words.
    span: float = 0.75
    # The share of the words that go, and of those that give way to one from another sample.
    drop: float = 0.1
    swap: float = 0.1

    def __post_init__(self) -> None:
        if type(self.copies) is not int or self.copies < 0:
            raise InputError(f"copies is a whole number from 0, not {self.copies!r}.")
        for name in ("span", "drop", "swap"):
            if not (is_number(value := getattr(self, name)) and 0 <= value <= 1):
                raise InputError(f"{name} is a share from 0 to 1, not {value!r}.")

    def _changed(self, text: str, other: str, generator: random.Random) -> str:
        words, donors = text.split(), other.split()
        if words and generator.random() < self.span:
            length = generator.randint(1, min(len(words), _LONGEST_SPAN))
            start = generator.randint(0, len(words) - length)
            words = words[start : start + length]
        words = [
            generator.choice(donors or [x]) if generator.random() < self.swap else x for x in words
        ]
        return " ".join([x for x in words if generator.random() >= self.drop] or words)

    def _records(self, samples: Any) -> Iterator[Record]:
        generator = random.Random(0)  # the same for every seed, so that runs can share a store
        for index in range(len(samples)):
            sample = as_sample(samples[index])
            texts, label = _texts(sample), int(sample[LABELS]) if LABELS in sample else None
            yield index + 1, [texts, label], sum(map(len, texts))
            no_label = None if label is None else IGNORED
            for _ in range(self.copies):
                other = _texts(as_sample(samples[generator.randrange(len(samples))]))[0]
                variant = [self._changed(text, other, generator) for text in texts]
                yield index + 1, [variant, no_label], sum(map(len, variant))

    def __call__(self, data: Splits) -> Splits:
        if is_stream(data.train) or as_task(data.task).label_kind != "classes":
            raise InputError("Rewording needs an indexed data set, for classifying text.")
        return replace(data, train=_Reworded(data.train, self))


class _Reworded(Spool, DerivedDataset):
    """The samples of a data set, each followed by its variants."""

    def __init__(self, source: Any, reword: Reword) -> None:
        super().__init__(Path("the reworded data"), reword._records(source), _sample)
        self.source, self._reword = source, reword

    def with_source(self, source: Any) -> "_Reworded":
        return _Reworded(source, self._reword)
