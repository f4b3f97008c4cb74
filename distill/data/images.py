"""Readers of images: in folders, and in torchvision's data sets."""

import hashlib
import os
import shlex
import unicodedata
from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from distill.data.labels import Classes, InferredClasses
from distill.data.picture_files import (
    check_headers,
    examples,
    is_hidden,
    list_pictures,
    picture_formats,
)
from distill.data.pictures import PictureDataset
from distill.data.splits import Splits, read_splits, spread, targets_of
from distill.errors import DataError, InputError
from distill.optional import require

_HELD_OUT = 0.05
# The split that a folder of this name holds.
_SPLIT_FOLDERS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# How many of a torchvision data set's pictures are compared, to tell whether they have one size.
_SIZES_COMPARED = 16


def _subfolders(root: Path) -> list[str]:
    try:
        return sorted(x.name for x in root.iterdir() if x.is_dir() and not is_hidden(x.name))
    except OSError as error:
        raise DataError(f"Cannot read the folder '{root}': {error.strerror}.") from error


class _ImageFolder(PictureDataset):
    """The pictures under a folder. Those in its subfolders are labelled with their names."""

    def __init__(
        self, path: str, size: int | None, classes: Classes | None, notes: list[str]
    ) -> None:
        super().__init__(size)
        self._root, self._formats = Path(path).expanduser(), picture_formats()
        self._files, skipped = list_pictures(self._root)
        if not self._files:
            others = f", only {examples(skipped)}" if skipped else ""
            raise DataError(f"There are no images in '{path}'{others}.")
        self._labelled = classes is not None and any(os.sep in name for name in self._files)
        if classes is not None and self._labelled:
            self.targets = self._read_labels(classes, notes)
        check_headers(self._root, self._files)
        if skipped:
            notes.append(
                f"Skipped {len(skipped):,} of the files in '{path}', as hidden or not images: "
                f"{examples(skipped)}."
            )

    def _read_labels(self, classes: Classes, notes: list[str]) -> Any:
        if loose := [name for name in self._files if os.sep not in name]:
            raise DataError(
                f"{self._root / loose[0]} is in no class's folder, but other images are. Move "
                "it, or give labels=False (data.labels=false from the shell)."
            )
        folders = [name.partition(os.sep)[0] for name in self._files]
        filled = dict.fromkeys(folders)
        if empty := [name for name in _subfolders(self._root) if name not in filled]:
            if not classes.names:  # the numbers of the later classes depend on these
                raise DataError(
                    f"In '{self._root}', there are no images in the folder {examples(empty)}. "
                    "Add some or remove it, or name the classes with classes=[...] "
                    "(data.classes from the shell)."
                )
            notes.append(f"In '{self._root}', there are no images in {examples(empty)}.")
        for name in filled:
            classes.note(name, str(self._root / name))
        classes.close()
        numbers = {name: classes.index(name) for name in filled}
        return np.array([numbers[name] for name in folders], np.int64)

    def __len__(self) -> int:
        return len(self._files)

    def where(self, index: int) -> str:
        return os.path.join(self._root, self._files[index])

    def fingerprint(self) -> str:
        """A hash of the pictures' relative paths and file sizes, which moving the folder keeps."""
        digest = hashlib.sha256()
        for name in self._files:
            try:
                size = os.path.getsize(os.path.join(self._root, name))
            except OSError as error:
                raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
            portable = unicodedata.normalize("NFC", name.replace(os.sep, "/"))
            digest.update(os.fsencode(f"{portable}\0{size}\0"))
        return digest.hexdigest()

    def __getitem__(self, index: int) -> Any:
        with require("PIL.Image").open(self.where(index), formats=self._formats) as picture:
            image = self.fitted(picture)
        return (image, int(self.targets[index])) if self._labelled else image


def _split_folders(root: str, classes: Sequence[str]) -> dict[str, str]:
    """The folders of the splits that `root` holds, if it holds splits and not classes."""
    names = _subfolders(Path(root).expanduser())
    splits = {
        _SPLIT_FOLDERS[name.casefold()]: os.path.join(root, name)
        for name in names
        if name.casefold() in _SPLIT_FOLDERS and name not in classes
    }
    if "train" in splits and len(splits) == len(names):
        return splits
    if len(splits) < 2:  # a class may well be called train
        return {}
    if "train" not in splits:
        splits["train"] = splits.pop("validation")
    overrides = " ".join(shlex.quote(f"data.{split}={path}") for split, path in splits.items())
    raise DataError(
        f"'{root}' has the folders {', '.join(names)}, some of which look like splits and not "
        f"classes. Give each split its folder: {overrides}. If they are classes, name them all "
        "with data.classes=[...]."
    )


def image_folder(
    train: str,
    validation: str | float | None = _HELD_OUT,
    test: str | None = None,
    size: int | None = None,
    labels: bool = True,
    classes: Sequence[str] | None = None,
) -> Splits:
    """Reads images in a folder for each class, or unlabelled ones in a single folder.

    `train` may also hold folders such as train, val and test, which are read as those splits.
    Classes are numbered in the order of `classes`, or else of their names.
    """
    notes: list[str] = []
    train = str(train)
    if splits := _split_folders(train, classes or ()):
        root, train = Path(train).expanduser(), splits["train"]
        if validation == _HELD_OUT:
            validation = splits.get("validation", validation)
        test = test or splits.get("test")
        used = {Path(str(path)).expanduser().resolve() for path in (train, validation, test)}
        notes.append(f"'{root}' holds splits, so the training images are those in '{train}'.")
        if unused := sorted(x.name for x in root.iterdir() if x.resolve() not in used):
            notes.append(f"Skipped {len(unused):,} of the entries in '{root}': {examples(unused)}.")
    numbering = Classes(classes, as_folders=True) if labels else None
    datasets = read_splits(
        lambda path: _ImageFolder(path, size, numbering, notes), train, validation, test
    )
    names = numbering.names if numbering else None
    return Splits(**datasets, classes=names or None, notes=tuple(dict.fromkeys(notes)))


class _FittedDataset(PictureDataset):
    """One of torchvision's data sets, with its pictures at one size."""

    def __init__(self, samples: Any, size: int | None) -> None:
        super().__init__(size)
        self._samples = samples
        if (targets := targets_of(samples)) is not None:
            self.targets = targets

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        picture, *labels = self._samples[index]
        return self.fitted(picture), *labels


def _differ_in_size(samples: Any) -> bool:
    """Whether the samples are pictures of several sizes, each with one class."""
    pairs = [samples[int(index)] for index in spread(len(samples), _SIZES_COMPARED)]
    if not all(hasattr(pair[0], "draft") and isinstance(pair[-1], int) for pair in pairs):
        return False
    return len({pair[0].size for pair in pairs}) > 1


def torchvision_dataset(
    name: str, root: str, validation: float = 0.05, download: bool = False, size: int | None = None
) -> Splits:
    """Reads one of torchvision's data sets that has `train=` or `split=`, such as CIFAR100.

    Without `size`, pictures that all have one size keep it.
    """
    kind = getattr(require("torchvision.datasets"), name, None)
    if not isinstance(kind, type):
        raise InputError(f"torchvision.datasets has no {name!r}.")
    options, has_train = (
        {"download": True} if download else {},
        "train" in signature(kind).parameters,
    )

    def read(split: str) -> Any:
        which = {"train": split == "train"} if has_train else {"split": split}
        try:
            return kind(root, transform=None, **which, **options)
        except (RuntimeError, OSError, ValueError) as error:
            raise DataError(f"Cannot read {name} in '{root}': {error}") from error

    train, test = read("train"), read("test")
    names = getattr(test, "classes", None)
    if size is not None or _differ_in_size(train):
        train, test = _FittedDataset(train, size), _FittedDataset(test, size)
    datasets = read_splits({"train": train, "test": test}.get, "train", validation, "test")
    return Splits(**datasets, classes=None if names is None else InferredClasses(names))
