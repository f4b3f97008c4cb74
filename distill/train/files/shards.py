"""A checkpoint's sharded tensors, through `torch.distributed.checkpoint`.

Each rank writes and reads its own parts. They are safetensors files, since the default storage
keeps its index as a pickle.
"""

import hashlib
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from distill.errors import WriteError

# Key -> the whole tensor's shape.
Shapes = Mapping[str, list[int]]


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With a copy of a tied weight under each later name, as safetensors asks."""
    first_keys = {id(tensor): key for key, tensor in reversed(list(tensors.items()))}
    return {
        key: tensor.detach() if first_keys[id(tensor)] == key else tensor.detach().clone()
        for key, tensor in tensors.items()
    }


def write(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Every rank calls this."""
    from torch.distributed import checkpoint  # it takes a second to load

    writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        checkpoint.save(_apart(tensors), storage_writer=writer)
    except checkpoint.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise WriteError(
            f"Cannot write {folder}: {cause}. An earlier one is still whole."
        ) from None


def checksum(folder: Path) -> str:
    """Of all the shards' files."""
    total = xxhash.xxh3_128()
    for path in sorted(folder.rglob("*.safetensors")):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: total)
    return total.hexdigest()


def read(folder: Path, shapes: Shapes, like: Any) -> dict[str, Tensor]:
    """Sharded as `like` is, however many ranks wrote them; or whole, if `like` is None."""
    from torch.distributed import checkpoint, tensor

    reader, tensors = checkpoint.HuggingFaceStorageReader(str(folder)), dict[str, Tensor]()
    saved: Mapping[str, Any] = reader.read_metadata().state_dict_metadata
    for key, shape in shapes.items():
        # The reader would leave a missing part as it found it.
        parts = saved[key].chunks if key in saved else ()
        if sum(part.sizes.numel() for part in parts) != math.prod(shape):
            raise ValueError(f"{folder} lacks a part of '{key}'")
        dtype = saved[key].properties.dtype
        tensors[key] = (
            torch.empty(shape, dtype=dtype)
            if like is None
            else tensor.empty(
                shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements
            )
        )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is one process
        checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
