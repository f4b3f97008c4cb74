"""Saving and loading state dicts, in files that hold no code."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from distill.errors import InputError
from distill.files import write_whole

_MOST_SHOWN = 3
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def save_weights(
    weights: nn.Module | Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a state dict as safetensors, whole or not at all."""
    state = weights.state_dict() if isinstance(weights, nn.Module) else weights
    # Copied, because safetensors refuses tied weights, and a strict load needs every key.
    layout = torch.contiguous_format
    tensors = {
        key: x.detach().to("cpu", copy=True, memory_format=layout) for key, x in state.items()
    }
    write_whole(path, lambda file: save_file(tensors, file, {"format": "pt", **(metadata or {})}))


def read_weights(path: str | Path, prefix: str = "") -> dict[str, Tensor]:
    """A file's tensors whose keys start with `prefix`, without that prefix."""
    stored = _read(Path(path).expanduser())
    return {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() not in _TORCH_SUFFIXES:
            return load_file(path)
        loaded = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"'{path}' holds more than tensors, and loading it could run code. Save "
            "model.state_dict() alone."
        ) from error
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        raise InputError(f"Cannot read '{path}' as safetensors or a state dict: {error}") from error
    # Training scripts save the state dict beside the optimiser's.
    inner = ("state_dict", "model_state_dict", "model")
    for state in (loaded, *map(loaded.get, inner)) if isinstance(loaded, Mapping) else ():
        if isinstance(state, Mapping) and all(isinstance(x, Tensor) for x in state.values()):
            return dict(state)
    raise InputError(f"'{path}' holds no state dict.")


def check_fit(tensors: Mapping[str, Tensor], state: Mapping[str, Tensor], what: str) -> None:
    """Refuse `tensors` unless they have the keys and shapes of `state`. `what` begins the error."""
    faults = {
        "it lacks": [key for key in state if key not in tensors],
        "the model lacks": [key for key in tensors if key not in state],
        "shapes differ at": [
            f"{key} ({list(tensors[key].shape)}, not {list(tensor.shape)})"
            for key, tensor in state.items()
            if key in tensors and tensors[key].shape != tensor.shape
        ],
    }
    problems = [
        f"{fault} {', '.join(keys[:_MOST_SHOWN])}" + (", ..." if keys[_MOST_SHOWN:] else "")
        for fault, keys in faults.items()
        if keys
    ]
    if problems:
        raise InputError(f"{what}: {'; '.join(problems)}.")


def load_weights(model: nn.Module, path: str | Path, prefix: str = "") -> None:
    """Load a file whose keys and shapes are exactly the model's, or change nothing.

    With `prefix`, only the keys that start with it count. Of tied weights, one name will do.
    """
    tensors, state = read_weights(path, prefix), model.state_dict(keep_vars=True)
    misfit = f"'{path}' does not fit {type(model).__name__}"
    # For each of the model's tensors, one of its names that the file has.
    named = {id(state[key]): key for key in tensors if key in state}
    tensors = {key: tensors[named[id(x)]] for key, x in state.items() if id(x) in named} | tensors
    check_fit(tensors, state, misfit)
    for key, tensor in state.items():
        twin = named[id(tensor)]
        if twin != key and not torch.equal(tensors[key], tensors[twin]):
            raise InputError(
                f"{misfit}: the model ties {key} to {twin}, but their values in the file differ. "
                "Build the model with these weights untied."
            )
    model.load_state_dict(tensors)
