"""`resume=RUN_DIR`: the run's own config, with the few overrides that leave it the same run."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from distill.cli.schema import Config
from distill.errors import ConfigError

# Where it runs, how it reports, and how long it goes on.
_FREE = """trainer.device trainer.devices trainer.strategy trainer.accumulate trainer.workers
    trainer.precision trainer.teacher_device trainer.recompute trainer.progress trainer.log_every
    trainer.checkpoint_every trainer.checkpoint_seconds trainer.epochs trainer.max_steps
    trainer.patience baseline working_dir""".split()


def resumed(folder: str, overrides: Sequence[str]) -> DictConfig:
    """Also goes to the folder that the run was started in, where its relative paths lead."""
    path = Path(folder).expanduser().absolute()
    if not (path / "config.yaml").is_file():
        raise ConfigError(f"resume={folder} is no run's folder: it has no config.yaml.")
    config = cast(DictConfig, OmegaConf.merge(Config, OmegaConf.load(path / "config.yaml")))
    parsed = [
        x
        for x in OverridesParser.create().parse_overrides(list(overrides))
        if x.key_or_group != "resume"
    ]
    trains = all(x.key_or_group != "command" or x.value() == "train" for x in parsed)
    for override in parsed:
        key, value = override.key_or_group, override.value()
        same = OmegaConf.select(config, key) == value or (
            key == "output_dir" and Path(str(value)).absolute() == path
        )
        if trains and key not in _FREE and not same:
            raise ConfigError(
                f"{key} cannot change in a resumed run. To start a new run from its student, give "
                f"student.weights={folder}/student.safetensors."
            )
        if key in ("export.folder", "working_dir") or (
            key == "checkpoint" and value not in ("last", "best")
        ):
            value = os.path.abspath(os.path.expanduser(str(value)))
        OmegaConf.update(config, key, value, force_add=override.is_add())
    config.resume = config.output_dir = str(path)
    if config.working_dir is not None and os.path.isdir(config.working_dir):
        os.chdir(config.working_dir)
        sys.path.append(config.working_dir)
    return config
