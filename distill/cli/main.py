"""`distill [overrides]`."""

import os
import sys
from contextlib import suppress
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
from distill.errors import DistillError

_MISTAKES = (DistillError, HydraException, OmegaConfBaseException, yaml.YAMLError, OSError)
_FULL_ERROR = "HYDRA_FULL_ERROR"


@hydra.main(config_path="pkg://distill.conf", config_name="config", version_base="1.3")
def _app(composed: DictConfig) -> float:
    hydra_config = HydraConfig.get()
    path = Path(hydra_config.runtime.output_dir)
    try:
        config = schema.with_defaults(composed)
        if OmegaConf.get_type(composed) is schema.Config:
            return _train(config, path)
        # A file that stands alone, such as a run's own config, has not told Hydra the folder.
        number = hydra_config.job.num if hydra_config.mode is RunMode.MULTIRUN else ""
        return _train(config, Path(config.output_dir, str(number)))
    finally:
        with suppress(OSError):
            path.rmdir()  # Hydra made it; a run that was refused leaves nothing behind


def _train(composed: DictConfig, path: Path) -> float:
    schema.check_keys(composed)
    composed.output_dir = str(path)
    config = cast(schema.Config, OmegaConf.to_object(composed))

    from distill.cli.build import build_job  # only now, since it imports PyTorch
    from distill.train.folder import RunFolder

    job = build_job(config)
    metrics = job.run(RunFolder(path, OmegaConf.to_yaml(composed, resolve=True)))
    print(f"\n{'':<10}{'accuracy':>10}{'parameters':>12}")
    for name, scores in metrics.items():
        print(f"{name:<10}{scores['accuracy']:>10.2%}{scores['parameters']:>12,}")
    print(f"\nSaved in {path}")
    return metrics["student"]["accuracy"]


def _message(error: BaseException) -> str:
    """An error's text, less Hydra's and OmegaConf's notes on their own internals."""
    text = str(error).partition("Config search path:")[0]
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
    sys.path.append(os.getcwd())  # so that `_target_` finds the user's own files
    show_traceback = os.environ.get(_FULL_ERROR) == "1"
    os.environ[_FULL_ERROR] = "1"  # Hydra then raises, and does not print a traceback itself
    try:
        _app()
    except _MISTAKES as error:
        if show_traceback:
            raise
        sys.exit(f"{type(error).__name__}: {_message(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
