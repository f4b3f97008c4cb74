"""Build the object that a section's `_target_` names."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from inspect import Parameter, isroutine, signature
from typing import Any, TypeVar, cast

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from distill.cli.advice import for_shell, under
from distill.cli.schema import unknown_setting
from distill.errors import ConfigError, DistillError

Built = TypeVar("Built")

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
# The keys of a section that the command reads itself, beside the arguments of its `_target_`.
COMMAND_KEYS = {
    "teacher": ("weights", "weights_prefix", "preprocess", "pretrain", "allow_untrained"),
    "student": ("weights", "weights_prefix", "preprocess"),
    "data": ("augment", "void", "task"),
}
_BUILD_ERRORS = (InstantiationException, TypeError, ValueError, RuntimeError, OSError, KeyError)


def _located(target: object) -> Callable[..., Any]:
    located: Callable[..., Any] = instantiate({"_target_": target}, _partial_=True).func
    return located


def parameters_of(target: object) -> Mapping[str, Parameter] | None:
    """The parameters of the class or function with this dotted name; None if they are unknown."""
    try:
        return signature(_located(target)).parameters
    except _BUILD_ERRORS:
        return None


def section_keys(target: object, where: str) -> list[str]:
    """The keys that the section `where` is known to take, with this `_target_`."""
    parameters = (parameters_of(target) if target else None) or {}
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    arguments = [name for name, parameter in parameters.items() if parameter.kind in named]
    return [*arguments, *COMMAND_KEYS.get(where, ()), *_HYDRA_KEYS]


def check_section(section: object, where: str) -> None:
    """Refuse a section without a `_target_`, or with a key that its `_target_` does not take."""
    if not isinstance(section, dict) or "_target_" not in section:
        raise ConfigError(f"{where} needs {where}._target_=NAME: a class or a function.")
    parameters = parameters_of(section["_target_"])
    if parameters is None or any(x.kind is Parameter.VAR_KEYWORD for x in parameters.values()):
        return
    if unknown := section.keys() - {*parameters, *_HYDRA_KEYS}:
        key, known = min(map(str, unknown)), section_keys(section["_target_"], where)
        raise unknown_setting(f"{where}.{key}", set(known) - {key, *_HYDRA_KEYS})


def _typo_hint(section: dict[str, Any], where: str, message: str) -> str:
    """For a key that went into `**kwargs` and that `message` complains of, what it resembles."""
    known = section_keys(section["_target_"], where)
    for key in section.keys() - set(known):
        if f"'{key}'" in message and (alike := get_close_matches(str(key), known, 1, 0.7)):
            return f" Nearest: {where}.{alike[0]}."
    return ""


def build(section: dict[str, Any], where: str, kind: type[Built], *args: Any) -> Built:
    """Call the section's `_target_` with `args` and its other keys. `where` is its dotted key."""
    check_section(section, where)
    try:
        # By `partial`, or Hydra would turn the parameter groups into configs.
        maker = instantiate(section, _convert_="all", _partial_=True)
        # A report then shows it by name, and not by its arguments, which may hold a secret.
        maker.__name__ = str(section["_target_"]).rpartition(".")[2]
        built = maker if section.get("_partial_") else maker(*args)
    except DistillError as error:
        reason = for_shell(str(error), under(where, section_keys(section["_target_"], where)), {})
        raise type(error)(f"In {where}: {reason}{_typo_hint(section, where, reason)}") from None
    except _BUILD_ERRORS as error:
        cause = (error.__cause__ or error) if isinstance(error, InstantiationException) else error
        reason = str(cause).partition("\n")[0]
        raise ConfigError(
            f"Cannot build {where} from {section['_target_']}: {reason}"
            + _typo_hint(section, where, reason)
        ) from error
    if not isinstance(built, kind):
        raise ConfigError(f"{where} must build a {kind.__name__}, not a {type(built).__name__}.")
    return built


def build_callable(section: dict[str, Any], where: str) -> Callable[..., Any]:
    """Build a function or a callable object. With `_partial_: true`, that is the `_target_`."""
    return cast(Callable[..., Any], build(section, where, object))


def build_function(section: dict[str, Any], where: str) -> Callable[..., Any]:
    """Like `build_callable`, but a function whose first argument is left open is not called."""
    check_section(section, where)
    first = next(iter((parameters_of(section["_target_"]) or {}).values()), None)
    if first is not None and first.default is Parameter.empty and first.name not in section:
        is_plain = first.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if is_plain and "_args_" not in section and isroutine(_located(section["_target_"])):
            section = {"_partial_": True} | section
    return build_callable(section, where)
