"""Refuse a mistyped key before any work, and name the key that was likely meant."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from string import digits

from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue

from distill.cli.instantiate import section_keys
from distill.cli.schema import (
    AUTO,
    BUILT_SECTIONS,
    NAMED_SECTIONS,
    Config,
    ExportConfig,
    field_names,
    require_known,
    unknown_setting,
)
from distill.errors import ConfigError
from distill.train.settings import Stage, TrainerSettings

_CLOSED_SECTIONS = {
    "": [*field_names(Config), "experiment"],
    "trainer": field_names(TrainerSettings),
    "export": field_names(ExportConfig),
}
# How alike two names are when a letter is missing, or two are swapped.
_KEY_LIKENESS, _NAME_LIKENESS = 0.85, 0.8


def explained(error: Exception) -> Exception:
    """Our error in place of Hydra's for a key that is unknown, or that has no value."""
    if isinstance(error, MissingMandatoryValue):
        return ConfigError(f"Give {error.full_key}=..., which has no default.")
    cause = error.__cause__
    if isinstance(error, ConfigCompositionException) and isinstance(
        cause, ConfigAttributeError | ConfigKeyError
    ):
        key = str(cause.full_key)
        if known := _CLOSED_SECTIONS.get(key.rpartition(".")[0]):
            return unknown_setting(key, known)
    return error


def check_group_choices(arguments: Iterable[str]) -> None:
    """Refuse a number or the like as a group's choice, at which Hydra would crash."""
    groups = "experiment|trainer|losses|optimizer|scheduler|data|teacher|student"
    for argument in arguments:
        if match := re.fullmatch(rf"({groups})=(?i:null|true|false|[-+]?\d*\.?\d+)", argument):
            raise ConfigError(f"{argument}: {match[1]}= takes a name. distill --help lists them.")


def check_closed_sections(config: DictConfig) -> None:
    """Refuse a key that `+` slipped past the schema. Nothing would read it."""
    require_known(config, "", field_names(Config))
    for name in ("trainer", "export"):
        require_known(config.get(name, {}), f"{name}.", _CLOSED_SECTIONS[name])


def _refuse_lookalike(key: str, known: Iterable[str], likeness: float) -> None:
    if alike := get_close_matches(key.partition(".")[2], known, n=1, cutoff=likeness):
        raise ConfigError(
            f"{unknown_setting(key, alike)} If you do mean a new one, put a + before it."
        )


def _check_new_entry(config: DictConfig, base: DictConfig, section: str, name: str) -> None:
    key, names, entry = f"{section}.{name}", list(map(str, base[section])), config[section][name]
    if key == f"losses.{AUTO}":
        return
    if entry is None:
        raise unknown_setting(key, names)
    if section == "stages":  # any other entry shows that it is new by its `_target_`
        unnumbered = [other for other in names if other.rstrip(digits) != name.rstrip(digits)]
        _refuse_lookalike(key, unnumbered, _NAME_LIKENESS)
    elif isinstance(entry, DictConfig) and not {"loss", "_target_"} & set(entry):
        target = f"{key}.loss._target_" if section == "losses" else f"{key}._target_"
        advice = f"A new one needs {target}=NAME."
        if section == "losses" and AUTO in names:
            advice += " To change a term of losses=auto, edit a run's losses.yaml as an experiment."
        raise ConfigError(f"{unknown_setting(key, names)} {advice}")


def check_open_sections(
    config: DictConfig, base: DictConfig, overrides: Sequence[Override]
) -> None:
    """Check the keys that `overrides` add to `base` without a `+`, which gave `config`.

    `instantiate.build` refuses what a `_target_` cannot take. This is for the typos that it would
    miss, as in the name of a stage or among the `**kwargs` of a model.
    """
    for override in overrides:
        section, _, rest = override.key_or_group.partition(".")
        name = rest.partition(".")[0]
        if override.type is not OverrideType.CHANGE or not name:
            continue
        if section not in (*NAMED_SECTIONS, *BUILT_SECTIONS):
            continue
        if name not in set(config[section]) - set(base[section]):
            continue
        if section in NAMED_SECTIONS:
            _check_new_entry(config, base, section, name)
        elif name not in (known := section_keys(config[section].get("_target_"), section)):
            _refuse_lookalike(f"{section}.{name}", known, _KEY_LIKENESS)
    if not isinstance(config.data.get("augment"), DictConfig | None):
        raise ConfigError("data.augment is null, or has keys, as in data.augment.flip=true.")
    # Building skips these where it has no use for them.
    if isinstance(config.teacher.get("pretrain"), DictConfig):
        require_known(config.teacher.pretrain, "teacher.pretrain.", field_names(Stage))
    if config.student.get("pretrain") is not None:
        raise ConfigError("student.pretrain is no setting. The teacher's is teacher.pretrain.")
