"""The `distill` command: from its arguments to a checked config, and from errors to messages."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distill.cli import advice, environment, overrides, schema, secrets, typos
from distill.cli.defaults import with_defaults
from distill.cli.instantiate import section_keys
from distill.cli.launch import launch
from distill.cli.preemption import is_requeued, saving_before_requeue
from distill.cli.resume import resumed
from distill.cli.saving import Interpolations, escaped, split_by_source
from distill.errors import ALL_VARIABLES, DistillError, Interrupted

_MISTAKES = (DistillError, HydraException, OmegaConfBaseException, yaml.YAMLError, OSError)
_FULL_ERROR = "HYDRA_FULL_ERROR"
_ALL_VARIABLES = "command=inspect losses=auto, without this term, lists them all."


class _PastHydra(BaseException):
    """Carries its cause past Hydra, which prints the job's overrides before any `Exception`."""


@hydra.main(config_path="pkg://distill.conf", config_name="config", version_base="1.3")
def _app(composed: DictConfig) -> float:
    job = HydraConfig.get()
    try:
        typos.check_closed_sections(composed)
        secrets.hide_in(composed)
        typed = overrides.parse(_unresolved(job.overrides.task))
        if composed.get("resume") is None and is_requeued(job.runtime.output_dir):
            typed = [override for override in typed if override.key_or_group != "output_dir"]
            composed.resume = job.runtime.output_dir
        if composed.get("resume") is None:
            config, base = _new_run(composed, typed)
        else:
            config, base = resumed(composed, typed)
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # so that `_target_` finds the user's own files
        typos.check_open_sections(config, base, typed)
        with (
            secrets.blanked_in_errors(environment.secret_variables(config)),
            saving_before_requeue(),
        ):
            return _run(config)
    except _MISTAKES as error:
        if job.mode is RunMode.MULTIRUN:  # there the overrides say which job failed
            raise
        raise _PastHydra from error
    finally:
        with suppress(OSError):
            # Hydra made it; a run that was refused leaves nothing behind.
            Path(job.runtime.output_dir).rmdir()


def _new_run(composed: DictConfig, typed: list[Override]) -> tuple[DictConfig, DictConfig]:
    """A new run's config; and the same without the overrides of keys inside its sections."""
    job, from_files = HydraConfig.get(), composed
    open_sections = (*schema.BUILT_SECTIONS, *schema.NAMED_SECTIONS)
    kept = [
        str(override.input_line)
        for override in typed
        if overrides.section_of(override) not in open_sections
        or not overrides.is_inside_section(override)
    ]
    if len(kept) < len(typed):
        from_files = hydra.compose(job.job.config_name, [*_unresolved(job.overrides.hydra), *kept])
    config, base = with_defaults(composed, from_files, job.runtime.choices, typed)
    config.overrides = [escaped(text) for text in _unresolved(job.overrides.task)]
    config.environment, config.has_record = environment.checksums(config), True
    if OmegaConf.get_type(composed) is schema.Config:
        config.output_dir = job.runtime.output_dir
    else:  # a file that stands alone, such as a run's own config, has not told Hydra the folder
        number = job.job.num if job.mode is RunMode.MULTIRUN else ""
        config.output_dir = str(Path(config.output_dir, str(number)))
    return config, base


def _unresolved(texts: Sequence[str]) -> list[str]:
    """Hydra's list of overrides as they were typed. Reading it would resolve any `${...}`."""
    return cast(list[str], OmegaConf.to_container(texts, resolve=False))


def _command(config: schema.Config, interpolations: Interpolations) -> float:
    from distill.cli.commands import run  # only now, since it imports PyTorch

    try:
        return run(config, interpolations)
    except DistillError as error:
        data_keys = section_keys(config.data.get("_target_"), "data")
        error.args = (advice.for_run(str(error), config, data_keys),)
        raise


def _run(composed: DictConfig) -> float:
    if composed.command not in schema.RUNS:
        composed.loggers = {}  # building one may start a run at its service
        if composed.command != "inspect":
            composed.callbacks = {}
    environment.require_variables(composed)
    if composed.command in schema.RUNS:
        environment.require_unchanged(composed)
    config = cast(schema.Config, OmegaConf.to_object(composed))
    _, interpolations = split_by_source(composed)
    if config.command == "export":
        config.trainer.devices, config.trainer.device = 1, "cpu"
    if config.command == "inspect":
        config.trainer.devices = 1
    if config.trainer.devices > 1 and "RANK" not in os.environ:
        return float(launch(partial(_command, config, interpolations), config.trainer.devices))
    return _command(config, interpolations)


def _message(error: BaseException) -> str:
    """An error's text, less Hydra's and OmegaConf's notes on their own internals."""
    text = str(error).partition("Config search path:")[0].replace("\n\t", " ")
    text = text.replace(ALL_VARIABLES, _ALL_VARIABLES)
    if isinstance(error, OverrideParseException):
        text = f"Cannot parse '{error.override}': {text}"
    if not isinstance(error, DistillError) and isinstance(error.__cause__, _MISTAKES):
        text += "\n" + str(error.__cause__)
    if "full_key: experiment" in text and "Key 'experiment' not in" in text:
        text = "An experiment's file must have '# @package _global_' as its first line."
    noise = ("reference_type=", "object_type=", "See https://")
    lines = (line for line in text.splitlines() if line.strip())
    return "\n".join(line for line in lines if not line.strip().startswith(noise))


def _start() -> None:
    typos.check_group_choices(sys.argv[1:])
    try:
        _app()
    except _PastHydra as carrier:
        error = cast(Exception, carrier.__cause__)
        raise error from error.__cause__


def main() -> None:
    """Run the command, and exit with a short message after a user's mistake."""
    schema.register()
    show_traceback = os.environ.get(_FULL_ERROR) == "1"
    os.environ[_FULL_ERROR] = "1"  # Hydra then raises, and does not print a traceback itself
    sys.argv[1:] = [overrides.lenient(secrets.hidden_in_argument(x)) for x in sys.argv[1:]]
    try:
        _start()
    except Interrupted as error:
        print(error, file=sys.stderr)
        sys.exit(128 + error.signal)
    except _MISTAKES as error:
        if show_traceback:
            raise
        shown = typos.explained(error)
        sys.exit(f"{type(shown).__name__}: {_message(shown)}")
    except KeyboardInterrupt:
        sys.exit(130)
