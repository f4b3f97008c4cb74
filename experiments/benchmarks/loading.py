"""Images a second on one core: our loader beside torchvision's `ImageFolder`.

`python -m experiments.benchmarks.loading FOLDER` measures a folder of your own classes.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

from distill.data import Augment, Images, image_folder
from distill.data.batches import Batches, Division
from distill.data.pictures import read_for
from distill.data.views import Preprocessing

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SIZE, _RESIZE, _LEAST_AREA = 224, 256, 0.25
_BATCH, _STEPS, _TURNS = 64, 4, 5
# Width and height: ImageNet's most common, and that of copies that were shrunk for training.
_SHAPES = (500, 375), (224, 224)


def _save_photos(root: Path, shape: tuple[int, int]) -> None:
    """Parts of scikit-learn's two photographs, as two classes of JPEG files."""
    photos, generator = load_sample_images().images, np.random.default_rng(0)
    for index in range(_BATCH * _STEPS):
        left, top = generator.integers(140), generator.integers(52)
        photo = Image.fromarray(photos[index % 2][top : top + 375, left : left + 500])
        (folder := root / str(index % 2)).mkdir(exist_ok=True)
        photo.resize(shape).save(folder / f"{index}.jpg", quality=90)


def _torchvision(root: str) -> Callable[[], int]:
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(_SIZE, scale=(_LEAST_AREA, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(_MEAN, _STD),
    ]
    samples = datasets.ImageFolder(root, transforms.Compose(steps))
    sampler = torch.utils.data.RandomSampler(samples, num_samples=_BATCH * _STEPS)
    return lambda: sum(len(images) for images, _ in DataLoader(samples, _BATCH, sampler=sampler))


def _ours(root: str, defers: bool) -> Callable[[], int]:
    images = Images(_SIZE, _MEAN, _STD, resize=_RESIZE)
    data = replace(image_folder(root, None), augment=Augment(crop=_LEAST_AREA, flip=True))
    forms = Preprocessing.of(None, images, [""])
    batches = Batches(read_for(data, images), Division(_BATCH), preprocessing=forms, defers=defers)
    return lambda: sum(parts[0].size for parts in batches.training(0, _STEPS))


def _row(name: str, root: str) -> str:
    """The sides take turns, and each gets its median."""
    sides = _torchvision(root), _ours(root, defers=False), _ours(root, defers=True)
    rates: list[list[float]] = [[] for _ in sides]
    for _ in range(_TURNS):
        for side, measured in zip(sides, rates, strict=True):
            start = time.process_time()
            measured.append(side() / (time.process_time() - start))
    theirs, ours, deferred = map(statistics.median, rates)
    return f"| {name} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} | {deferred:.0f} |"


def _rows(folder: str | None) -> Iterator[str]:
    if folder is not None:
        yield _row(folder, folder)
        return
    for width, height in _SHAPES:
        with tempfile.TemporaryDirectory() as root:
            _save_photos(Path(root), (width, height))
            yield _row(f"{width}x{height}", root)


def main(folder: str | None = None) -> None:
    """Prints the table. Its last column leaves out what a GPU does after the move."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        print("\n| Photos | ImageFolder | distill | Ratio | As bytes |\n|---|---|---|---|---|")
        for row in _rows(folder):
            print(row, flush=True)
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    main(*sys.argv[1:2])
