"""Writing a file whole, or not at all."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from distill.errors import WriteError


def _new_file_mode(path: Path) -> int:
    """Creates an empty file, and gives the permissions that the umask and its folder allow it."""
    path.unlink(missing_ok=True)
    path.touch(exist_ok=False)
    return stat.S_IMODE(path.stat().st_mode)


def follow_umask(folder: Path) -> None:
    """Gives the files that a library wrote into `folder` the permissions of any new file."""
    probe = folder / ".permissions"
    mode = _new_file_mode(probe)
    probe.unlink()
    for path in folder.rglob("*"):
        if path.is_file() and stat.S_IMODE(path.stat().st_mode) != mode:
            path.chmod(mode)


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` make the file, with the permissions of any new file.

    A full disk, a kill or a power cut leaves an older one whole.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        mode = _new_file_mode(partial)
        write(partial)
        if stat.S_IMODE(partial.stat().st_mode) != mode:  # safetensors makes a private file
            partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise WriteError(f"Cannot write {path}: {error}. An earlier one is still whole.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    write_whole(Path(path).expanduser(), lambda file: file.write_text(text, "utf-8"))
