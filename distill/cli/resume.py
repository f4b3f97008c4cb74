"""`resume=RUN_DIR`: the run's saved config, with the overrides that leave it the same run."""

import copy
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distill.cli import overrides
from distill.cli.leaves import KeyPath, dotted, map_leaves
from distill.cli.saving import split_by_source
from distill.cli.schema import RUNS, Config
from distill.cli.secrets import PREFIX, is_secret
from distill.errors import ConfigError

# Where it runs, how it reports, and how long it goes on.
_MAY_CHANGE = """trainer.device trainer.devices trainer.strategy trainer.accumulate trainer.workers
    trainer.precision trainer.teacher_device trainer.recompute trainer.progress trainer.log_every
    trainer.checkpoint_every trainer.checkpoint_seconds trainer.epochs trainer.max_steps
    trainer.patience trainer.store trainer.store_gigabytes trainer.compile
    trainer.memory_format trainer.optimize trainer.check_finite baseline working_dir
    callbacks loggers""".split()
# These keys name columns, classes and the like, even where a file has the same name.
_NO_PATHS = {"text", "input", "label", "target", "features", "classes", "task", "head", "_target_"}
_SECRET_VARIABLE = re.compile(PREFIX + r"\w+")


def may_change(path: KeyPath) -> bool:
    """Whether a run stays the same run with another value here."""
    return path[0] in _MAY_CHANGE or dotted(path[:2]) in _MAY_CHANGE or is_secret(path)


def _meaning(override: Override) -> str:
    """What an override does, however it was spelt, and whatever secret it holds."""
    meaning = override.key_or_group, override.is_delete(), override.value()
    return _SECRET_VARIABLE.sub("", repr(meaning))


def _identity(config: DictConfig) -> dict[KeyPath, Any]:
    values, interpolations = split_by_source(config)
    values |= {path: _SECRET_VARIABLE.sub("", text) for path, text in interpolations.items()}
    return {path: value for path, value in values.items() if not may_change(path)}


def _refusal(reason: str, folder: Path) -> ConfigError:
    weights = shlex.quote(f"student.weights={folder / 'student.safetensors'}")
    return ConfigError(
        f"{reason} To start a new run from its student, give {weights} in place of resume=, with "
        "the run's other settings."
    )


def _require_same_run(config: DictConfig, saved: DictConfig, folder: Path) -> None:
    before, after = _identity(saved), _identity(config)
    for path in after | before:
        if path not in before or path not in after or before[path] != after[path]:
            raise _refusal(f"{dotted(path)} cannot change in a resumed run.", folder)


def _from_here(path: KeyPath, value: Any) -> Any:
    """A typed path as it leads now, before the working folder changes."""
    if not isinstance(value, str) or "${" in value:
        return value
    expanded = os.path.expanduser(value)
    is_input = path[0] in ("data", "teacher", "student", "checkpoint") and _NO_PATHS.isdisjoint(
        path
    )
    if dotted(path) in ("export.folder", "working_dir") or (is_input and os.path.exists(expanded)):
        return os.path.abspath(expanded)
    return value


def _is_group(key: str, saved: DictConfig) -> bool:
    return key not in saved or OmegaConf.is_dict(saved[key])


def _new_overrides(typed: Sequence[Override], saved: DictConfig, trains: bool) -> list[Override]:
    """Without those that the run began with: its command may be typed again, with `resume=`."""
    first = set(map(_meaning, overrides.parse(saved.overrides)))

    def is_new(override: Override) -> bool:
        path = overrides.path_of(override)
        if may_change(path) or PREFIX in str(override.value()):
            return True
        if path[0] == "data" and len(path) > 1 and not trains:
            return True  # from another folder, the same name is another file
        return _meaning(override) not in first

    return [x for x in typed if x.key_or_group != "resume" and is_new(x)]


def _saved_config(path: Path) -> DictConfig:
    try:
        saved = OmegaConf.load(path)
        if missing := [x for x in ("data", "teacher", "student", "losses") if x not in saved]:
            raise ValueError(f"it has no '{missing[0]}'")
        return cast(DictConfig, OmegaConf.merge(Config, saved))
    except (ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"{path} is damaged: {reason}. Put back a whole copy.") from None


def resumed(composed: DictConfig, typed: Sequence[Override]) -> tuple[DictConfig, DictConfig]:
    """The run's config with the overrides, and without them.

    It also goes to the folder that the run was started in, where its relative paths lead.
    """
    folder = Path(composed.resume).expanduser().absolute()
    if not (folder / "config.yaml").is_file():
        raise ConfigError(f"resume={composed.resume} is no run's folder: it has no config.yaml.")
    saved = _saved_config(folder / "config.yaml")
    if saved.has_record and not (folder / "run.json").is_file():
        raise _refusal(f"{folder} has lost the run.json with its classes. Put that back.", folder)
    config, trains = copy.deepcopy(saved), composed.command in RUNS
    for override in _new_overrides(typed, saved, trains):
        key, value = override.key_or_group, override.value()
        if key == "output_dir":
            if Path(composed.output_dir).expanduser().resolve() != folder.resolve():
                raise ConfigError(
                    "With resume=, output_dir is the run's folder. Leave it out; an export goes "
                    "elsewhere with export.folder=FOLDER."
                )
        elif key == "student.weights" and not trains:
            raise ConfigError("With resume=, the student is the run's. Give checkpoint=FILE.")
        elif overrides.is_inside_section(override) or not _is_group(key, saved):
            if key == "working_dir" or (not trains and os.getcwd() != saved.working_dir):
                value = map_leaves(_from_here, value, overrides.path_of(override))
            overrides.apply(config, override, value)
        elif key in saved and not trains:  # a group's choice, such as data=table
            config[key] = composed[key]
        else:
            raise _refusal(f"{key} cannot change in a resumed run.", folder)
    if trains:
        _require_same_run(config, saved, folder)
    config.resume = config.output_dir = str(folder)
    if config.working_dir is not None and os.path.isdir(config.working_dir):
        os.chdir(config.working_dir)
    return config, saved
