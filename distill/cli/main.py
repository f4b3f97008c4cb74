"""`distill [overrides]`."""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distill.cli import schema
from distill.cli.launch import launch
from distill.cli.resume import resumed
from distill.errors import ALL_VARIABLES, DistillError, Interrupted

_MISTAKES = (DistillError, HydraException, OmegaConfBaseException, yaml.YAMLError, OSError)
_FULL_ERROR = "HYDRA_FULL_ERROR"


@hydra.main(config_path="pkg://distill.conf", config_name="config", version_base="1.3")
def _app(composed: DictConfig) -> float:
    hydra_config = HydraConfig.get()
    made = Path(hydra_config.runtime.output_dir)
    try:
        if composed.get("resume") is not None:
            return _run(resumed(composed, hydra_config.overrides.task))
        schema.drop_digits_tuning(
            composed, hydra_config.runtime.choices, hydra_config.overrides.task
        )
        config = schema.with_defaults(composed)
        config.overrides = [text for text in hydra_config.overrides.task if "${" not in text]
        if OmegaConf.get_type(composed) is schema.Config:
            config.output_dir = str(made)
        else:  # a file that stands alone, such as a run's own config, has not told Hydra the folder
            number = hydra_config.job.num if hydra_config.mode is RunMode.MULTIRUN else ""
            config.output_dir = str(Path(config.output_dir, str(number)))
        return _run(config)
    finally:
        with suppress(OSError):
            made.rmdir()  # Hydra made it; a run that was refused leaves nothing behind


def _command(config: schema.Config) -> float:
    from distill.cli.commands import run  # only now, since it imports PyTorch

    return run(config)


def _run(composed: DictConfig) -> float:
    schema.check_keys(composed)
    config = cast(schema.Config, OmegaConf.to_object(composed))
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that `_target_` finds the user's own files
    if config.command == "export":
        config.trainer.devices, config.trainer.device = 1, "cpu"
    if config.command == "inspect":
        config.trainer.devices = 1
    if config.trainer.devices > 1 and "RANK" not in os.environ:
        return float(launch(partial(_command, config), config.trainer.devices))
    return _command(config)


def _message(error: BaseException) -> str:
    """An error's text, less Hydra's and OmegaConf's notes on their own internals."""
    text = str(error).partition("Config search path:")[0].replace("\n\t", " ")
    text = text.replace(ALL_VARIABLES, "command=inspect losses=kd lists them all.")
    if isinstance(error, OverrideParseException):
        text = f"Cannot parse '{error.override}': {text}"
    if not isinstance(error, DistillError) and isinstance(error.__cause__, _MISTAKES):
        text += "\n" + str(error.__cause__)
    if "full_key: experiment" in text and "Key 'experiment' not in" in text:
        text = "An experiment's file must have '# @package _global_' as its first line."
    noise = ("reference_type=", "object_type=", "See https://")
    return "\n".join(x for x in text.splitlines() if x.strip() and not x.strip().startswith(noise))


def main() -> None:
    schema.register()
    show_traceback = os.environ.get(_FULL_ERROR) == "1"
    os.environ[_FULL_ERROR] = "1"  # Hydra then raises, and does not print a traceback itself
    try:
        _app()
    except Interrupted as error:
        print(error, file=sys.stderr)
        sys.exit(128 + error.signal)
    except _MISTAKES as error:
        if show_traceback:
            raise
        sys.exit(f"{type(error).__name__}: {_message(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
