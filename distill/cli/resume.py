"""`resume=RUN_DIR`: the run's own config, with the few overrides that leave it the same run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from distill.cli.schema import RUNS, Config
from distill.errors import ConfigError

# Where it runs, how it reports, and how long it goes on.
_FREE = """trainer.device trainer.devices trainer.strategy trainer.accumulate trainer.workers
    trainer.precision trainer.teacher_device trainer.recompute trainer.progress trainer.log_every
    trainer.checkpoint_every trainer.checkpoint_seconds trainer.epochs trainer.max_steps
    trainer.patience trainer.store trainer.store_gigabytes trainer.compile
    trainer.memory_format trainer.optimize trainer.check_finite baseline working_dir""".split()


def _from_here(key: str, value: Any) -> Any:
    """A path of the user's as it leads now, before the working folder changes."""
    path = os.path.expanduser(str(value))
    is_path = (
        isinstance(value, str) and key.startswith(("data.", "checkpoint")) and os.path.exists(path)
    )
    return os.path.abspath(path) if is_path or key in ("export.folder", "working_dir") else value


def resumed(composed: DictConfig, typed: Sequence[Override]) -> tuple[DictConfig, DictConfig]:
    """Also goes to the folder that the run was started in, where its relative paths lead."""
    path = Path(composed.resume).expanduser().absolute()
    if not (path / "config.yaml").is_file():
        raise ConfigError(f"resume={composed.resume} is no run's folder: it has no config.yaml.")
    config = cast(DictConfig, OmegaConf.merge(Config, OmegaConf.load(path / "config.yaml")))
    # The run's own command may be given again, with resume= added.
    base, first = config.copy(), {text.lstrip("+") for text in config.overrides}
    for override in (x for x in typed if str(x.input_line).lstrip("+") not in first):
        key, value = override.key_or_group, override.value()
        if key == "resume" or (key == "output_dir" and Path(str(value)).absolute() == path):
            continue
        if composed.command in RUNS and key not in _FREE and OmegaConf.select(config, key) != value:
            raise ConfigError(
                f"{key} cannot change in a resumed run. To start a new run from its student, give "
                f"student.weights={composed.resume}/student.safetensors."
            )
        if isinstance(config.get(key), DictConfig) and isinstance(value, str):  # data=table
            config[key] = composed[key]
        else:
            OmegaConf.update(config, key, _from_here(key, value), force_add=True)
    config.resume = config.output_dir = str(path)
    if config.working_dir is not None and os.path.isdir(config.working_dir):
        os.chdir(config.working_dir)
    return config, base
