"""State dicts as safetensors files, which hold no code."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from distill.errors import InputError

_MOST_SHOWN = 3


def save_weights(model: nn.Module, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Write the state dict under its own keys. A failed write leaves an older file whole."""
    # Cloned, because safetensors refuses tied weights, and a strict load needs every key.
    tensors = {key: x.detach().cpu().contiguous().clone() for key, x in model.state_dict().items()}
    partial = path.with_name(path.name + ".partial")
    save_file(tensors, partial, {"format": "pt", **(metadata or {})})
    partial.replace(path)


def load_weights(model: nn.Module, path: str | Path) -> None:
    """Load a file whose keys and shapes are exactly the model's, or change nothing."""
    try:
        tensors = load_file(Path(path).expanduser())
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read '{path}' as a safetensors file: {error}") from error
    own = model.state_dict()
    faults = {
        "it lacks": [key for key in own if key not in tensors],
        "the model lacks": [key for key in tensors if key not in own],
        "shapes differ at": [
            f"{key} ({list(tensors[key].shape)}, not {list(tensor.shape)})"
            for key, tensor in own.items()
            if key in tensors and tensors[key].shape != tensor.shape
        ],
    }
    found = [
        f"{fault} {', '.join(keys[:_MOST_SHOWN])}{', ...' * (len(keys) > _MOST_SHOWN)}"
        for fault, keys in faults.items()
        if keys
    ]
    if found:
        raise InputError(f"'{path}' does not fit {type(model).__name__}: {'; '.join(found)}.")
    model.load_state_dict(tensors)
