"""Images: in folders, and in torchvision's data sets."""

import os
from collections.abc import Sequence
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from distill.data.labels import Classes
from distill.data.samples import in_eight_bits
from distill.data.splits import Splits, read_splits
from distill.errors import DataError, InputError
from distill.optional import require

_SUFFIXES = frozenset(".jpg .jpeg .png .bmp .webp .tif .tiff .gif .ppm .pgm".split())


def squared(picture: Any, size: int) -> Any:
    """Upright, in RGB, and cut to the central square at this size."""
    operations = require("PIL.ImageOps")
    picture.draft("RGB", (size, size))  # a JPEG then decodes at a fraction of its size
    picture = in_eight_bits(operations.exif_transpose(picture))
    return operations.fit(picture.convert("RGB"), (size, size))


def _pictures(folder: Path) -> list[str]:
    """Relative paths, without hidden files and the folders that archivers add."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = os.path.realpath(parent) + os.sep
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            if not here.startswith(os.path.realpath(os.path.join(parent, name)) + os.sep)
        ]
        own = (
            x
            for x in files
            if not x.startswith(".") and os.path.splitext(x)[1].lower() in _SUFFIXES
        )
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in own]
    return sorted(found)


class _Folder:
    def __init__(self, path: str, size: int, classes: Classes | None) -> None:
        self._root, self._size, self._classes = Path(path).expanduser(), size, classes
        self._files = _pictures(self._root)
        if not self._files:
            raise DataError(f"There are no images in '{path}'.")
        inside = [os.sep in name for name in self._files]
        if classes is not None and any(inside) and not all(inside):
            raise DataError(
                f"{self.where(inside.index(False))} is in no class's folder, but other images "
                "are. Move it, or give labels=false."
            )
        self.labelled = classes is not None and all(inside)
        if self.labelled and classes is not None:
            for name in dict.fromkeys(name.partition(os.sep)[0] for name in self._files):
                classes.note(name, str(self._root / name))
            classes.close()

    def __len__(self) -> int:
        return len(self._files)

    def where(self, index: int) -> str:
        return str(self._root / self._files[index])

    def __getitem__(self, index: int) -> Any:
        with require("PIL.Image").open(self.where(index)) as picture:
            image = squared(picture, self._size)
        if self.labelled and self._classes is not None:
            return image, self._classes.index(self._files[index].partition(os.sep)[0])
        return image


def image_folder(
    train: str,
    validation: str | float | None = 0.05,
    test: str | None = None,
    size: int = 224,
    labels: bool = True,
    classes: Sequence[str] | None = None,
) -> Splits:
    """Images in a folder for each class, or unlabelled ones in a single folder.

    Classes are numbered in the order of `classes`, or else of their names.
    """
    if type(size) is not int or size < 1:
        raise InputError(f"size is a positive number of pixels, not {size!r}.")
    require("PIL.Image")
    known = Classes(classes, as_folders=True) if labels else None
    found = read_splits(lambda path: _Folder(path, size, known), train, validation, test)
    return Splits(**found, classes=(known.names or None) if known else None)


def torchvision_dataset(
    name: str, root: str, validation: float = 0.05, download: bool = False, size: int | None = None
) -> Splits:
    """One of torchvision's that has `train=` or `split=`, such as CIFAR100 or SVHN."""
    kind = getattr(require("torchvision.datasets"), name, None)
    if not isinstance(kind, type):
        raise InputError(f"torchvision.datasets has no {name!r}.")
    takes = signature(kind).parameters
    options: dict[str, Any] = {"download": True} if download else {}
    options["transform"] = None if size is None else partial(squared, size=size)

    def read(split: str) -> Any:
        which = {"train": split == "train"} if "train" in takes else {"split": split}
        try:
            return kind(root, **which, **options)
        except (RuntimeError, OSError, ValueError) as error:
            raise DataError(f"Cannot read {name} in '{root}': {error}") from error

    found = read_splits(read, "train", validation, "test")
    return Splits(**found, classes=getattr(found["test"], "classes", None))
