"""Finding the pictures in a folder, and accounting for every other file in it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from distill.errors import DataError
from distill.optional import require

# Pillow recognises these, but needs another program to decode them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# Pictures that need a plugin. Of a camera's raw file, Pillow would open only the thumbnail.
_NEED_A_PLUGIN = set(
    ".heic .heif .hif .avif .jxl .svg .dcm .exr .arw .cr2 .cr3 .dng .nef .orf .raf .rw2".split()
)
# Up to this many pictures, all headers are read at the start. More would delay every command.
_MOST_CHECKED = 50_000


class Listing(NamedTuple):
    """A folder's files, by their sorted relative paths."""

    pictures: list[str]
    skipped: list[str]


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that an operating system or an archiver adds."""
    return name.startswith((".", "__MACOSX", "@eaDir"))


def examples(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def picture_formats() -> list[str]:
    """The formats that Pillow decodes, with any plugins that are registered."""
    pillow = require("PIL.Image")
    pillow.init()
    return [name for name in pillow.ID if name not in _NOT_DECODED]


def _entries(root: Path) -> Iterator[str]:
    """Every file, and every hidden folder in place of its files. A link upwards is not followed."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot read the folder '{error.filename}': {error.strerror}.")

    for parent, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        here, relative = os.path.realpath(parent) + os.sep, os.path.relpath(parent, root)
        prefix = "" if relative == os.curdir else relative + os.sep
        yield from (prefix + name for name in (*files, *filter(is_hidden, folders)))
        folders[:] = [
            name
            for name in folders
            if not is_hidden(name)
            if not here.startswith(os.path.realpath(os.path.join(parent, name)) + os.sep)
        ]


def _opens(path: Path, formats: list[str]) -> bool:
    if not path.is_file():
        return False
    try:
        with require("PIL.Image").open(path, formats=formats):
            return True
    except Exception:  # a plugin may raise anything at a file that is not its own
        return False


def list_pictures(root: Path) -> Listing:
    """The files that Pillow can open, whatever their names, and the rest.

    A picture that it cannot open is refused, unless it has a namesake that it can.
    """
    formats, registered = picture_formats(), require("PIL.Image").registered_extensions()
    suffixes = {suffix for suffix, name in registered.items() if name in formats}
    suffixes.add(".mpo")  # a JPEG
    pictures, skipped, undecoded = [], [], []
    for name in sorted(_entries(root)):
        suffix = os.path.splitext(name)[1].lower()
        if is_hidden(os.path.basename(name)):
            skipped.append(name)
        elif suffix in _NEED_A_PLUGIN and suffix not in suffixes:
            undecoded.append(name)
        elif suffix in suffixes or _opens(root / name, formats):
            pictures.append(name)
        else:
            skipped.append(name)
    stems = {os.path.splitext(name)[0] for name in pictures} if undecoded else set()
    if lost := [name for name in undecoded if os.path.splitext(name)[0] not in stems]:
        raise DataError(
            f"Pillow cannot open the format of {len(lost):,} of the pictures in '{root}': "
            f"{examples(lost)}. Convert them to JPEG or PNG, or move them out."
        )
    return Listing(pictures, sorted(skipped + undecoded))


def check_headers(root: Path, pictures: list[str]) -> None:
    """Refuses files that only have a picture's name, now and not in the middle of an epoch."""
    if len(pictures) > _MOST_CHECKED:
        return
    formats = picture_formats()
    if broken := [name for name in pictures if not _opens(root / name, formats)]:
        raise DataError(
            f"Cannot open {len(broken):,} of the pictures in '{root}': {examples(broken)}. "
            "Replace them, or move them out."
        )
