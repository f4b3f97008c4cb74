"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence), from its four gzipped IDX files."""

import gzip
import math
import struct
import zlib
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset

from distill.data.splits import Splits
from distill.errors import InputError

# Where Debian's and Ubuntu's package `dataset-fashion-mnist` puts the files.
FOLDER = "/usr/share/datasets/fashion-mnist"
_SIDE, _MOST_IMAGES = 28, 1_000_000
_MEAN, _DEVIATION = 0.286, 0.353


def _read(path: Path, sample: tuple[int, ...]) -> Tensor:
    """An IDX file of bytes, whose samples have the shape `sample`."""
    rank = 1 + len(sample)
    try:
        with gzip.open(path) as file:
            magic, count, *sizes = struct.unpack(f">{1 + rank}I", file.read(4 + 4 * rank))
            if magic != 0x800 + rank or tuple(sizes) != sample or not 0 < count <= _MOST_IMAGES:
                raise ValueError(f"its header does not describe samples of shape {list(sample)}")
            size = count * math.prod(sample)
            data = bytearray(file.read(size + 1))
        if len(data) != size:
            raise ValueError(f"it does not hold the {count} samples that its header announces")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. The folder needs "
            "the four .gz files of github.com/zalandoresearch/fashion-mnist, as published."
        ) from error
    return torch.frombuffer(data, dtype=torch.uint8).reshape(count, *sample)


def _samples(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    images = _read(folder / f"{part}-images-idx3-ubyte.gz", (_SIDE, _SIDE))
    labels = _read(folder / f"{part}-labels-idx1-ubyte.gz", ())
    if len(images) != len(labels):
        raise InputError(f"{folder} has {len(images)} {part} images but {len(labels)} labels.")
    return images, labels


def _dataset(images: Tensor, labels: Tensor) -> TensorDataset:
    return TensorDataset((images.unsqueeze(1) / 255 - _MEAN) / _DEVIATION, labels.long())


def shift_and_flip(images: Tensor, generator: torch.Generator, shift: int) -> Tensor:
    """Move each image by up to `shift` pixels each way, and mirror half of them."""
    count, _, height, width = images.shape
    rows, columns = torch.randint(2 * shift + 1, (2, count), generator=generator)
    mirrored = torch.rand(count, 1, 1, 1, generator=generator) < 0.5
    padded = functional.pad(images, [shift] * 4, value=-_MEAN / _DEVIATION)
    moved = padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(count), :, rows, columns]
    return torch.where(mirrored, moved.flip(3), moved)


def fashion_mnist(
    folder: str = FOLDER, train: int = 50_000, validation: int = 10_000, shift: int = 2
) -> Splits:
    """Standardised images `[1, 28, 28]`.

    The first `train` of the published training images train, and the last `validation` validate.
    """
    if any(type(x) is not int or x < 0 for x in (train, validation, shift)) or shift >= _SIDE:
        raise InputError(f"train, validation and shift (below {_SIDE}) are whole numbers from 0.")
    path = Path(folder).expanduser()
    images, labels = _samples(path, "train")
    if not 0 < train <= len(images) - validation:
        raise InputError(
            f"train is from 1 to the {len(images)} images less validation={validation}, "
            f"not {train}."
        )
    return Splits(
        train=_dataset(images[:train], labels[:train]),
        validation=_dataset(images[-validation:], labels[-validation:]) if validation else None,
        test=_dataset(*_samples(path, "t10k")),
        augment=partial(shift_and_flip, shift=shift),
    )
