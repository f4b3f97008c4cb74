"""Walk the plain values in a config's nested dicts and lists."""

from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

# The keys and indices that lead to a value. A key may itself hold a dot.
KeyPath = tuple[Any, ...]


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def map_leaves(function: Callable[[KeyPath, Any], Any], value: Any, path: KeyPath = ()) -> Any:
    """A copy with `function(path, leaf)` for each leaf. An empty dict or list is a leaf."""
    if isinstance(value, dict) and value:
        return {key: map_leaves(function, child, (*path, key)) for key, child in value.items()}
    if isinstance(value, list | tuple) and value:
        return [map_leaves(function, child, (*path, index)) for index, child in enumerate(value)]
    return function(path, value)


def leaves(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Each leaf by its path. Those of a config are as written, with any `${...}` unresolved."""
    by_path: dict[KeyPath, Any] = {}
    plain = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
    map_leaves(by_path.__setitem__, plain, path)
    return by_path


def parent_of(config: Any, path: KeyPath) -> Any:
    """The dict or list in `config` that holds the leaf at `path`."""
    for key in path[:-1]:
        config = config[key]
    return config
