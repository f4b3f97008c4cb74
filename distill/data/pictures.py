"""Bringing pictures of any shape to one size as they are read, so that they make batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from distill.data.cropping import Box, CentreCrop, Region, as_size
from distill.data.preprocess import Images, Preprocess
from distill.data.samples import in_eight_bits
from distill.data.splits import DerivedDataset, Selection, Splits
from distill.errors import InputError
from distill.optional import require

if TYPE_CHECKING:
    from PIL.Image import Image

USUAL_SIZE = 224
# A student that would enlarge the teacher's view by more than this gets the pictures read for it.
_MOST_ENLARGEMENT = 1.5
_EXIF_ORIENTATION = 0x0112


def _upright_rgb(picture: "Image") -> "Image":
    """A picture turned upright and in RGB. One that is both already is not copied."""
    picture.load()
    if picture.getexif().get(_EXIF_ORIENTATION, 1) != 1:
        picture = require("PIL.ImageOps").exif_transpose(picture)
    return picture if picture.mode == "RGB" else in_eight_bits(picture).convert("RGB")


def _central_square(picture: "Image") -> Box:
    side = min(picture.size)
    left, top = (picture.width - side) / 2, (picture.height - side) / 2
    return left, top, left + side, top + side


class PictureDataset:
    """A data set that gives its pictures upright, in RGB and at one size.

    That is the central square of `size`, or of 224, until `read_for` sets a model's `crop`.
    """

    def __init__(self, size: int | None) -> None:
        if size is not None and (type(size) is not int or size < 1):
            raise InputError(f"size is a positive number of pixels, not {size!r}.")
        self.size = size
        self.crop: CentreCrop | None = None
        # Whether a large JPEG is decoded at a fraction of its size, which is faster but not exact.
        self.drafts = True
        self._region: Region | None = None

    @contextmanager
    def showing(self, region: Region) -> Iterator[None]:
        """Meanwhile, a picture is a tensor of only this region of it, at the usual size."""
        self._region = region
        try:
            yield
        finally:
            self._region = None

    def fitted(self, picture: "Image") -> "Image | Tensor":
        """A picture as the data set gives it."""
        size = self.crop.uncropped if self.crop else as_size(self.size or USUAL_SIZE)
        if self.drafts:
            picture.draft("RGB", (max(size), max(size)))
        picture = _upright_rgb(picture)
        box = self.crop.box(picture) if self.crop else _central_square(picture)
        if self._region is not None:
            return self._region.cut(picture, box, size)
        if self.crop is not None:
            return self.crop.prepare(picture)
        return picture.resize(size, require("PIL.Image").Resampling.BICUBIC, box)


def picture_dataset(samples: Any) -> PictureDataset | None:
    """The `PictureDataset` that a data set is or is made from, if there is one."""
    if isinstance(samples, Selection):
        return picture_dataset(samples.samples)
    if isinstance(samples, DerivedDataset):
        return picture_dataset(samples.source)
    return samples if isinstance(samples, PictureDataset) else None


def _with_crop(samples: Any, crop: CentreCrop, drafts: bool) -> Any:
    if isinstance(samples, DerivedDataset):
        return samples.with_source(_with_crop(samples.source, crop, drafts))
    samples = copy(samples)
    if isinstance(samples, Selection):
        samples.samples = _with_crop(samples.samples, crop, drafts)
    else:
        samples.crop, samples.drafts = crop, drafts
    return samples


def shared_crop(teacher: Preprocess | None, student: Preprocess | None) -> CentreCrop | None:
    """The crop that pictures are read for; None unless both models resize and crop their own."""
    student = student or teacher
    if not (isinstance(teacher, Images) and isinstance(student, Images)):
        return None
    if teacher.crop is None or student.crop is None:
        return None
    is_blurred = min(student.crop.size) > _MOST_ENLARGEMENT * max(teacher.crop.uncropped)
    return student.crop if is_blurred else teacher.crop


def read_for(data: Splits, teacher: Preprocess | None, student: Preprocess | None = None) -> Splits:
    """The data with its pictures resized as the teacher's preprocessing would resize them.

    The teacher then only crops them, and so gets exactly its library's input.
    """
    crop = shared_crop(teacher, student)
    if crop is None:
        return data
    datasets = {
        name: _with_crop(samples, crop, drafts=name == "train")
        for name, samples in data.by_name().items()
        if picture_dataset(samples) is not None
    }
    return replace(data, **datasets)
