"""Build the object that a section's `_target_` names."""

from collections.abc import Callable
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from distill.errors import ConfigError, DistillError

Built = TypeVar("Built")


def build(section: dict[str, Any], where: str, kind: type[Built], *args: Any) -> Built:
    if "_target_" not in section:
        raise ConfigError(f"{where} needs a _target_: the class or function that builds it.")
    try:
        # By `partial`, or Hydra would turn the parameter groups into configs.
        maker = instantiate(section, _convert_="all", _partial_=True)
        built = maker if section.get("_partial_") else maker(*args)
    except DistillError as error:
        raise type(error)(f"In {where}: {error}") from None
    except (
        InstantiationException,
        TypeError,
        ValueError,
        RuntimeError,
        OSError,
        KeyError,
    ) as error:
        cause = str(
            error.__cause__ or error if isinstance(error, InstantiationException) else error
        )
        raise ConfigError(
            f"Cannot build {where} from {section['_target_']}: {cause.splitlines()[0]}"
        ) from error
    if not isinstance(built, kind):
        raise ConfigError(f"{where} must build a {kind.__name__}, not a {type(built).__name__}.")
    return built


def build_callable(
    section: dict[str, Any], where: str, kind: type[Any] = object
) -> Callable[..., Any]:
    """With `_partial_: true`, the `_target_` is itself the function."""
    built: Callable[..., Any] = build(section, where, kind)
    return built
