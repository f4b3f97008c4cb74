"""Classes follow their names into a teacher's order, or an earlier run's."""

from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

from distill import data
from distill.data.classes import class_names, follow_teacher, has_named_classes, in_class_order
from distill.errors import DataError
from tests.data.test_readers import samples, written


def table_of(folder, labels, **options):
    rows = "".join(f'{"x" * (row + 1)},"{label}"\n' for row, label in enumerate(labels))
    path = written(folder, "a.csv", "text,label\n" + rows)
    return data.table(path, None, path, **options)


def labels_in(dataset):
    return [sample["labels"] for sample in samples(dataset)]


def test_every_split_is_relabelled_by_name(tmp_path):
    before = table_of(tmp_path, ["cat", "dog", "ant"])
    after = in_class_order(before, ["dog", "eel", "ant", "cat"])
    assert class_names(after) == ["dog", "eel", "ant", "cat"]
    assert labels_in(after.train) == labels_in(after.test) == [3, 0, 2]
    assert list(after.train.lengths) == [1, 2, 3] and after.train.where(1).endswith("row 3")
    assert in_class_order(before, ["ant", "cat", "dog"]) is before
    with pytest.raises(DataError, match="class 'dog', not one of: cat, ant"):
        in_class_order(before, ["cat", "ant"])


def test_labels_of_any_form_are_relabelled():
    def moved(dataset, **options):
        return in_class_order(data.Splits(dataset, classes=["a", "b"], **options), "bca").train

    x = torch.zeros(3)
    assert moved(TensorDataset(x, torch.tensor([0, 1, -100])))[0][1] == 2
    assert moved([(x, torch.tensor([0, 255, 1]))], void=255)[0][1].tolist() == [2, -100, 0]
    assert moved([{"x": x, "labels": [0.25, 0.75]}])[0]["labels"] == [0.75, 0, 0.25]
    assert moved([(x, [1, 0])], task="binary")[0][1] == [0, 0, 1]
    assert moved([("a pair", "of texts")])[0] == ("a pair", "of texts")
    assert [label for _, label in moved(iter([(x, 0), (x, 1)]))] == [2, 0]
    with pytest.raises(DataError, match="label 2, but the data names 2 classes"):
        moved([(x, 2)])[0]


@pytest.mark.parametrize(
    ("labels", "teacher", "expected"),
    [
        (["joy", "anger"], ["JOY", "fear", "Anger"], [0, 2]),
        (["sci_tech", "World"], ["world", "Sci/Tech"], [1, 0]),
        (["tench", "white-shark"], ["great white, white shark", "tench, Tinca tinca"], [1, 0]),
        (["C", "C++"], ["c++", "c#", "c"], [2, 0]),
        ([1, 0], ["1", "0"], [1, 0]),
    ],
)
def test_classes_follow_the_teachers_names(tmp_path, labels, teacher, expected):
    followed = follow_teacher(table_of(tmp_path, labels), teacher)
    assert labels_in(followed.train) == expected and not followed.notes


def test_classes_that_the_teacher_names_otherwise(tmp_path):
    splits = table_of(tmp_path, ["pos", "neg"])
    paired = follow_teacher(splits, ["bad", "good"])
    assert labels_in(paired.train) == [1, 0] and "neg = bad, pos = good" in paired.notes[0]
    assert follow_teacher(splits, ["x", "y", "z"]) is splits
    for teacher in (["pos", "bad"], ["pos", "neg", "neg"]):
        with pytest.raises(DataError, match=r"but not neg.*classes=\[\.\.\.\]"):
            follow_teacher(splits, teacher)
    chosen = table_of(tmp_path, ["pos", "neg"], classes=["neg", "pos"])
    assert labels_in(follow_teacher(chosen, ["pos", "neg"]).train) == [1, 0]


def test_whole_numbers_and_counts_are_no_names(tmp_path):
    numbered = table_of(tmp_path, [2, 0])
    assert class_names(numbered) == ["0", "1", "2"] and not has_named_classes(numbered)
    assert class_names(replace(numbered, classes=3)) is None
    assert has_named_classes(table_of(tmp_path, ["a", "b"]))
