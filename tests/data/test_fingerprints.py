"""A fingerprint changes with a data set's contents, and with nothing else."""

import random
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from distill import data
from distill.data import fingerprints
from distill.data.classes import in_class_order
from distill.data.fingerprints import fingerprint
from tests.data.test_readers import written


class Noisy:
    def __init__(self, inputs, labels, noise=random.random):
        self.inputs, self.labels, self.noise = inputs, labels, noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise(), self.labels[index]


@pytest.mark.parametrize(
    "make",
    [
        TensorDataset,
        Noisy,
        lambda x, y: Subset(TensorDataset(x.bfloat16(), y), [0, 1, 2, 3]),
        lambda x, y: [{"x": row, "labels": int(label)} for row, label in zip(x, y, strict=True)],
        lambda x, y: data.arrays([x.numpy(), y.numpy()], None).train,
    ],
)
def test_samples_labels_and_order_count_and_the_layout_does_not(make):
    x, y = torch.arange(8.0).view(4, 2), torch.tensor([0, 1, 1, 1])
    same = {fingerprint(make(inputs, y)) for inputs in (x, x.clone(), x.T.contiguous().T)}
    others = {fingerprint(make(*pair)) for pair in ((x + 1, y), (x, 1 - y), (x.flip(0), y.flip(0)))}
    assert len(same) == 1 and len(same | others) == 4


def test_an_unseeded_augmentation_does_not_count_and_no_generator_or_stream_moves():
    x, y, state = torch.rand(5, 2), torch.arange(5), random.getstate()
    noisy = [Noisy(x, labels, np.random.default_rng().random) for labels in (y, y, y + 1)]
    first, same, other = map(fingerprint, noisy)
    assert first == same != other and random.getstate() == state
    stream = iter(range(3))
    assert fingerprint(stream) and list(stream) == [0, 1, 2]


def test_a_table_counts_by_its_contents(tmp_path):
    def read(name, text):
        return data.table(written(tmp_path, name, text), None)

    table = read("a.csv", "text,label\none,a\ntwo,b\n")
    resaved = read("b.tsv", "\ufefflabel\ttext\r\na\tone\r\n\r\nb\ttwo")
    assert fingerprint(table.train) == fingerprint(resaved.train)
    others = [read("a.csv", "text,label\none,b\ntwo,a\n"), in_class_order(table, ["b", "a"])]
    assert fingerprint(table.train) not in [fingerprint(other.train) for other in others]


def test_a_large_mapped_array_counts_by_a_spread_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MOST_MAPPED_BYTES", 24)
    mapped = np.memmap(tmp_path / "x", np.int64, "w+", shape=(11,))
    before = fingerprint(mapped)
    mapped[1] = 1
    assert fingerprint(mapped) == before
    mapped[5] = 1
    assert fingerprint(mapped) != before


@pytest.mark.parametrize("kind", [list, UserList])
def test_a_path_counts_by_its_files_name(tmp_path, kind):
    def of(folder, name, text="/r/films is good"):
        (tmp_path / folder).mkdir(exist_ok=True)
        path = written(tmp_path / folder, name, "")
        return fingerprint(kind([{"path": str(path), "also": [Path(path)], "text": text}]))

    assert of("here", "a.png") == of("moved", "a.png") != of("here", "b.png")
    assert of("here", "a.png") != of("here", "a.png", text="/u/films is good")
