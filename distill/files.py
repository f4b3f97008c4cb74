"""Write a file whole, or not at all."""

import os
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from distill.errors import WriteError


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make the file. A full disk, a kill or a power cut leaves an older one whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise WriteError(f"Cannot write {path}: {error}. An earlier one is still whole.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    write_whole(Path(path).expanduser(), lambda file: file.write_text(text, "utf-8"))
