"""Holding out validation data, and taking data sets from loaders."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from distill.data import Reword, Splits
from distill.data.classes import in_class_order
from distill.data.splits import as_first_released, read_splits
from distill.errors import InputError
from tests.data.test_readers import samples
from tests.properties import many_cases


class Labelled(list):
    def __init__(self, targets):
        super().__init__((str(row), label) for row, label in enumerate(targets))
        self.targets = targets


def held_out(targets, share, **options):
    return Splits(**read_splits(Labelled, targets, share, None), **options)


def rows(dataset):
    return [int(text) for text, _ in samples(dataset or [])]


@many_cases
@given(st.lists(st.integers(0, 5), min_size=2, max_size=80), st.floats(0.01, 0.99))
def test_validation_has_each_class_in_proportion_and_training_has_them_all(targets, share):
    splits = held_out(targets, share)
    held, sizes = rows(splits.validation), Counter(targets)
    assert sorted(rows(splits.train) + held) == list(range(len(targets)))
    assert set(splits.train.targets) == set(targets)
    assert len(held) == min(max(round(share * len(targets)), 1), len(targets) - len(sizes))
    if min(sizes.values()) * (1 - len(held) / len(targets)) > 2:
        for label, count in Counter(targets[row] for row in held).items():
            assert abs(count - sizes[label] * len(held) / len(targets)) < 1
    assert rows(held_out([5 - label for label in targets], share).validation) == held


def test_the_unstratified_split_is_the_start_of_one_permutation():
    splits = held_out([0, 0, 0, 1] * 25, 0.2, classes=["a", "b"])
    order = np.random.default_rng(0).permutation(100)
    assert rows(splits.validation) != sorted(order[:20])
    plain = as_first_released(in_class_order(Reword(0)(splits), ["b", "a"]))
    assert rows(plain.validation) == sorted(order[:20])
    assert [(int(x["input"]), x["labels"]) for x in samples(plain.train)] == [
        (row, int(row % 4 < 3)) for row in sorted(order[20:])
    ]
    assert as_first_released(plain) is plain


def test_a_loader_stands_for_its_data_set_and_collate_fn():
    dataset = list(torch.rand(6, 2))
    splits = Splits(DataLoader(dataset, 2, shuffle=True), DataLoader(dataset))
    assert splits.train is splits.test is dataset and splits.collate_fn is None
    assert Splits(DataLoader(dataset, collate_fn=torch.stack)).collate_fn is torch.stack
    with pytest.raises(InputError, match="test DataLoader has another collate_fn"):
        Splits(dataset, DataLoader(dataset, collate_fn=torch.stack))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": SubsetRandomSampler([0, 1])},
        {"sampler": WeightedRandomSampler([1, 2, 3], 3)},
        {"sampler": RandomSampler(range(3), num_samples=2)},
        {"batch_sampler": [[0], [2]]},
        {"batch_size": None},
    ],
)
def test_a_loader_that_picks_its_samples_is_refused(options):
    with pytest.raises(InputError, match="The train DataLoader"):
        Splits(DataLoader(torch.rand(3, 2), **options))
