"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence), from its four gzipped IDX files."""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from distill.data.arrays import read_idx
from distill.data.augment import Augment
from distill.data.splits import Splits
from distill.errors import DataError, InputError

# Where Debian's and Ubuntu's package `dataset-fashion-mnist` puts the files.
FOLDER = "/usr/share/datasets/fashion-mnist"
_MEAN, _DEVIATION = 0.286, 0.353


def _samples(folder: Path, part: str) -> tuple[NDArray[Any], NDArray[Any]]:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz")
    if len(images) != len(labels):
        raise DataError(f"{folder} has {len(images)} {part} images but {len(labels)} labels.")
    return images, labels


def _dataset(images: NDArray[Any], labels: NDArray[Any]) -> TensorDataset:
    pixels = torch.tensor(images).unsqueeze(1) / 255
    return TensorDataset((pixels - _MEAN) / _DEVIATION, torch.tensor(labels).long())


def fashion_mnist(
    folder: str = FOLDER, train: int = 50_000, validation: int = 10_000, shift: int = 2
) -> Splits:
    """Reads standardised images `[1, 28, 28]`, shifted and flipped in training.

    The first `train` of the published training images train, and the last `validation` validate.
    """
    if any(type(x) is not int or x < 0 for x in (train, validation)):
        raise InputError("train and validation are numbers of images.")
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
        augment=Augment(shift=shift, flip=True, fill=-_MEAN / _DEVIATION),
        classes=10,
    )
