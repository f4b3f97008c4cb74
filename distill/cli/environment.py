"""The environment variables that a config reads through `${oc.env:NAME}`."""

import os
import re
from hashlib import sha256
from typing import NamedTuple

from omegaconf import DictConfig

from distill.cli.leaves import KeyPath, dotted, leaves
from distill.cli.resume import may_change
from distill.cli.secrets import PREFIX, is_secret, is_secret_name
from distill.errors import ConfigError

_READ = re.compile(r"(?<!\\)\$\{oc\.env:\s*(\w+)\s*([,}])")


class _Read(NamedTuple):
    path: KeyPath
    variable: str
    has_default: bool


def _reads(config: DictConfig) -> list[_Read]:
    return [
        _Read(path, variable, has_default=after == ",")
        for path, value in leaves(config).items()
        if isinstance(value, str)
        for variable, after in _READ.findall(value)
    ]


def secret_variables(config: DictConfig) -> set[str]:
    """The variables that the config's secret keys read."""
    return {read.variable for read in _reads(config) if is_secret(read.path)}


def _advice(read: _Read) -> str:
    if not read.variable.startswith(PREFIX):
        return f"set the environment variable {read.variable}, which {dotted(read.path)} reads"
    # An item of a list is typed as part of the list.
    path = read.path[:-1] if isinstance(read.path[-1], int) else read.path
    return f"give {dotted(path)}=... again, since a run saves no secrets"


def require_variables(config: DictConfig) -> None:
    """Stop with one message for all the variables that are needed and not set."""
    unset = [x for x in _reads(config) if not x.has_default and x.variable not in os.environ]
    if unset:
        raise ConfigError(f"To go on, {'; and '.join(dict.fromkeys(map(_advice, unset)))}.")


def _checksum(variable: str) -> str:
    return sha256(repr(os.environ.get(variable)).encode()).hexdigest()[:16]


def checksums(config: DictConfig) -> dict[str, str]:
    """A checksum of each variable that must not change in a resumed run.

    Secrets and paths may change. So may the data's and the teacher's keys, since the run's record
    checks what those lead to.
    """
    return {
        variable: _checksum(variable)
        for path, variable, _ in _reads(config)
        if path[0] not in ("data", "teacher", "export")
        and not (may_change(path) or is_secret_name(variable))
        and not os.path.exists(os.environ.get(variable, ""))
    }


def require_unchanged(config: DictConfig) -> None:
    """Stop a resumed run whose settings the environment would change."""
    for path, variable, _ in _reads(config):
        if config.environment.get(variable, _checksum(variable)) != _checksum(variable):
            raise ConfigError(
                f"{dotted(path)} cannot change in a resumed run, and it reads the environment "
                f"variable {variable}, which has changed. Set that as it was when the run began."
            )
