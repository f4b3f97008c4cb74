"""Fill in what an experiment leaves out, where Hydra's merging would do it wrongly.

Hydra would hand the default model's arguments to a user's class, and keep the default losses
beside a user's own.
"""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, cast

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from distill.cli.leaves import leaves
from distill.cli.overrides import apply, is_inside_section, path_of, section_of
from distill.cli.schema import AUTO, Config

_USUAL_RATE = 1e-3


def _over_digits(config: DictConfig, section: str) -> Any:
    text = files("distill.conf").joinpath(section, "digits.yaml").read_text("utf-8")
    return OmegaConf.merge(OmegaConf.create(text), config[section])


def _default_losses(from_files: DictConfig, has_models: bool) -> Any:
    terms = OmegaConf.to_container(from_files.losses)
    assert isinstance(terms, dict)
    if AUTO in terms or any(isinstance(term, dict) and "loss" in term for term in terms.values()):
        return terms
    if has_models and not terms:
        return {AUTO: {}}  # the digits' losses name the digits models' layers
    return _over_digits(from_files, "losses")


def with_defaults(
    composed: DictConfig,
    from_files: DictConfig,
    choices: Mapping[str, Any],
    overrides: Sequence[Override],
) -> tuple[DictConfig, DictConfig]:
    """The run's config; and the same without the overrides of keys inside its sections.

    Args:
        composed: What Hydra made of the files and all overrides.
        from_files: What it makes of the files alone.
        choices: The file that was chosen from each config group.
    """
    config, base = (cast(DictConfig, OmegaConf.merge(Config, x)) for x in (composed, from_files))
    has_models = any("_target_" in config[role] for role in ("teacher", "student"))
    for section in ("data", "teacher", "student"):
        if "_target_" not in config[section]:
            config[section], base[section] = (_over_digits(x, section) for x in (config, base))
    if choices.get("experiment") == "digits" and not (
        choices["teacher"] == choices["student"] == "digits"
    ):
        # The digits' losses and rate were tuned for the digits' models.
        if not any(x.key_or_group == "losses" and not is_inside_section(x) for x in overrides):
            base.losses = {}
        typed_keys = {path for x in overrides for path in leaves(x.value(), path_of(x))}
        if choices["optimizer"] == "adamw" and ("optimizer", "lr") not in typed_keys:
            config.optimizer.lr = _USUAL_RATE
    # The files alone decide which losses there are, so that a term from the shell adds to them.
    config.losses = base.losses = _default_losses(base, has_models)
    for override in overrides:
        if section_of(override) == "losses" and is_inside_section(override):
            apply(config, override, override.value())
    return config, base
