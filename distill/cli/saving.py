"""Write a run's config.yaml: every value resolved, except those from the environment."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError
from omegaconf.resolvers import oc

from distill.cli.leaves import KeyPath, leaves, map_leaves, parent_of
from distill.cli.schema import Config
from distill.cli.secrets import hidden, hidden_in_argument

# An interpolation that holds no other.
_INNERMOST = re.compile(r"(?<!\\)\$\{[^${}]*\}")
# The text of each value that comes from the environment, such as `${oc.env:HOME}/photos`.
Interpolations = Mapping[KeyPath, str]


@contextmanager
def _without_environment() -> Iterator[None]:
    OmegaConf.clear_resolver("oc.env")
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env)


def _resolved(parent: Any, key: Any) -> Any:
    value = parent[key]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _partly_resolved(parent: Any, key: Any, text: str) -> str:
    """`text`, with the values of those interpolations in it that can be resolved."""

    def value_of(match: re.Match[str]) -> str:
        parent[key] = match[0]
        try:
            value = _resolved(parent, key)
        except InterpolationResolutionError:
            return match[0]
        finally:
            parent[key] = text
        return "null" if value is None else str(value)

    return _INNERMOST.sub(value_of, text)


def split_by_source(config: DictConfig) -> tuple[dict[KeyPath, Any], Interpolations]:
    """The resolved leaves that owe nothing to the environment; and the text of the others."""
    untyped = OmegaConf.create(OmegaConf.to_container(config))
    assert isinstance(untyped, DictConfig)
    OmegaConf.copy_cache(config, untyped)  # so that `${now:}` is the same moment
    values: dict[KeyPath, Any] = {}
    interpolations = {}
    with _without_environment():
        for path, value in leaves(untyped).items():
            if isinstance(value, str) and "${" in value:
                parent = parent_of(untyped, path)
                try:
                    values |= leaves(_resolved(parent, path[-1]), path)
                except InterpolationResolutionError:
                    interpolations[path] = _partly_resolved(parent, path[-1], value)
            else:
                values[path] = value
    return values, interpolations


def escaped(text: str) -> str:
    """`text` as a config must hold it, for its `${` to be no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _as_saved(path: KeyPath, value: Any) -> Any:
    if path[0] == "overrides" and isinstance(value, str):
        return escaped(hidden_in_argument(value))  # an older run's may hold a secret
    if isinstance(value, str):
        value = escaped(value)
    return value if path[0] == "environment" else hidden(path, value)


def config_text(config: Config, interpolations: Interpolations, folder: str) -> str:
    """The config.yaml of the run in `folder`, with what building its models wrote into `config`."""
    saved = map_leaves(_as_saved, asdict(config))
    for path, text in interpolations.items():
        parent_of(saved, path)[path[-1]] = text
    place = {"output_dir": escaped(folder), "resume": None, "working_dir": escaped(os.getcwd())}
    return OmegaConf.to_yaml(saved | place)
