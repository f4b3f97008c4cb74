"""The IDX reader, on files written here."""

import gzip
import struct

import pytest
import torch

from distill import DistillError
from distill.data import fashion_mnist
from tests.by_hand import close

IMAGES = "train-images-idx3-ubyte.gz"


def idx(values):
    return (
        struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
        + values.numpy().tobytes()
    )


@pytest.fixture
def images(tmp_path):
    images = torch.randint(256, (6, 28, 28), dtype=torch.uint8)
    for part, count in (("train", 6), ("t10k", 2)):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[:count])))
        labels = idx(torch.arange(count, dtype=torch.uint8))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return images


def test_the_splits_do_not_overlap(tmp_path, images):
    data = fashion_mnist(str(tmp_path), train=3, validation=2)
    assert [x.tensors[1].tolist() for x in (data.train, data.validation, data.test)] == [
        [0, 1, 2],
        [4, 5],
        [0, 1],
    ]
    close(data.validation.tensors[0][:, 0], (images[4:] / 255 - 0.286) / 0.353)
    with pytest.raises(DistillError, match="not 5"):
        fashion_mnist(str(tmp_path), train=5, validation=2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda raw: raw, "Not a gzipped file"),
        (lambda raw: gzip.compress(raw)[:-50], "ended before"),
        (lambda raw: gzip.compress(raw[:-1]), "6 samples"),
        (lambda raw: gzip.compress(raw + b"0"), "6 samples"),
        (lambda raw: gzip.compress(raw[:4] + b"\xff" * 4 + raw[8:]), "its header"),
        (lambda raw: gzip.compress(b""), IMAGES),
        (lambda raw: gzip.compress(raw[:7] + b"\x05" + raw[8:-784]), "5 train images but 6 labels"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, images, spoil, message):
    (tmp_path / IMAGES).write_bytes(spoil(idx(images)))
    with pytest.raises(DistillError, match=message):
        fashion_mnist(str(tmp_path), train=1, validation=1)
