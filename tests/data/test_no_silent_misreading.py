"""Data that could be misread without a sign is read rightly, or refused."""

import json

import pytest
import torch
from PIL import Image

from distill import DistillError, data
from distill.data.seeds import Draws, mixed
from tests.by_hand import close
from tests.data.test_readers import first_batch, samples, written


def json_lines(folder, *rows):
    return written(folder, "a.jsonl", "\n".join(map(json.dumps, rows)))


def test_folders_that_differ_only_in_case_are_two_classes(tmp_path):
    for name in ("train/A", "train/a", "train/b", "test/a", "test/B"):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / name / "x.png")
    if len(list((tmp_path / "train").iterdir())) < 3:
        pytest.skip("this file system ignores case")
    splits = data.image_folder(str(tmp_path / "train"), None, str(tmp_path / "test"), size=4)
    assert splits.classes == ["A", "a", "b"]
    assert [label for _, label in samples(splits.train)] == [0, 1, 2]
    assert [label for _, label in samples(splits.test)] == [2, 1]


def test_given_classes_that_differ_only_in_case_keep_their_numbers(tmp_path):
    path = written(tmp_path, "a.csv", "text,label\nx,A\ny,a\nz,B\n")
    splits = data.table(path, None, classes=["a", "A", "b"])
    assert [sample["labels"] for sample in samples(splits.train)] == [1, 0, 2]
    with pytest.raises(DistillError, match="classes has 'a' twice"):
        data.table(path, None, classes=["a", "a", "b"])


def test_json_columns_that_differ_only_in_case_are_refused(tmp_path):
    with pytest.raises(DistillError, match="line 1 has the column 'x' twice"):
        data.table(json_lines(tmp_path, {"x": 1, "X": 2, "label": 0}))


def test_labels_are_not_dropped_because_the_first_row_has_none(tmp_path):
    path = json_lines(tmp_path, {"text": "a"}, {"text": "b", "label": 1})
    with pytest.raises(DistillError, match="row 2 has a 'label', but the first row has none"):
        data.table(path)
    assert len(data.table(path, None, label=None).train) == 2


def test_a_16_bit_picture_from_any_data_set_is_not_clipped():
    batch = first_batch(data.Splits([Image.new("I;16", (4, 4), 257 * 51)] * 2))
    close(batch["input"], torch.full((2, 1, 4, 4), 0.2))


def test_grey_images_beside_colour_ones_are_not_padded_as_sequences():
    pictures = [Image.new(mode, (4, 4), "white") for mode in ("RGB", "L", "RGB")]
    with pytest.raises(DistillError, match=r"sample 1.*\[1, 4, 4\].*number of channels"):
        first_batch(data.Splits(pictures))


@pytest.mark.parametrize("stride", [1, 4])
def test_labels_for_pixels_move_with_their_image_at_any_stride(stride):
    labels = torch.randint(9, (8, 16 // stride, 24 // stride))
    images = labels.repeat_interleave(stride, 1).repeat_interleave(stride, 2)[:, None].double()
    views, moved = data.Augment(flip=True).moved(images, labels, Draws(mixed(range(8))))
    assert not torch.equal(moved, labels)
    close(views[:, 0, ::stride, ::stride], moved.double())
