"""Keep tokens and passwords out of every file that a run, Hydra or a launcher writes.

Before Hydra sees a secret, it is moved to an environment variable, and `${oc.env:NAME}` takes its
place. Ranks and launched jobs inherit the variable, and only its name is ever saved.
"""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import OverrideParseException
from hydra.experimental.callback import Callback as HydraCallback
from omegaconf import MISSING, DictConfig

from distill.cli import overrides
from distill.cli.leaves import KeyPath, dotted, leaves, map_leaves, parent_of
from distill.cli.schema import NAMED_SECTIONS
from distill.errors import DistillError

PREFIX = "DISTILL_SECRET_"
_SECRET_NAME = re.compile(
    r"(^|_)(token|password|passwd|passphrase|secret|credentials?|auth|authorization|cookie"
    r"|connection_string|(api|access|account|private|secret)_?key(_id)?)$"
)
# All that is below one of these keys is secret.
_SECRET_SECTIONS = {"storage_options", "credentials", "auth", "headers", "cookies"}
# A tokeniser's special tokens, by their key or by their look.
_SPECIAL_TOKEN_NAME = re.compile(
    r"(^|_)(pad|padding|bos|eos|eot|sos|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop"
    r"|special|image|audio|video|delimiter|first|last|next|per)_token$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
# The secrets inside a longer text: a URL's user and password, a signed URL's parameters, and
# tokens that show their issuer. Each match is what comes before the secret, and the secret.
_SECRET_IN_TEXT = re.compile(
    r"(://)([^/\s]+)(?=@)"
    r"|([?&][\w-]*(?:token|key|secret|password|sig|signature|credential)=)([^&\s]+)"
    r"|(\b)((?:hf|gh[pousr])_[a-z0-9]{30,}|(?:github_pat|wandb_v1)_\w{40,}|glpat-[\w.-]{20,}"
    r"|(?:sk|xox[abps])-[\w-]*[a-z0-9]{20}[\w-]*"
    r"|(?-i:AIza[\w-]{35}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+))",
    re.IGNORECASE,
)
# Shorter values would be blanked out of ordinary words.
_SHORTEST_BLANKED = 6


def is_secret_name(name: str) -> bool:
    """Whether a key or an environment variable is named as secrets are."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    is_special = _SPECIAL_TOKEN_NAME.search(words) is not None
    return name.startswith(PREFIX) or (_SECRET_NAME.search(words) is not None and not is_special)


def is_secret(path: KeyPath) -> bool:
    """Whether the key at `path` holds a secret, and nothing else."""
    names = [key for key in path if isinstance(key, str)]
    if names and names[0] in NAMED_SECTIONS:
        names = names[2:]  # an entry's name is no key
    if not names or names[-1] == "_target_":
        return False
    return is_secret_name(names[-1]) or not _SECRET_SECTIONS.isdisjoint(names)


def _in_environment(path: KeyPath, secret: str) -> str:
    """Put `secret` in a variable that is named after its key. Returns the interpolation."""
    stem = PREFIX + re.sub(r"\W", "_", dotted(path), flags=re.ASCII).upper()
    names = (f"{stem}_{number}" if number else stem for number in count())
    name = next(name for name in names if os.environ.setdefault(name, secret) == secret)
    return f"${{oc.env:{name}}}"


def hidden(path: KeyPath, value: Any) -> Any:
    """A leaf of a config, with an interpolation in place of any secret."""
    if type(value) is int and is_secret(path) and not str(path[-1]).endswith("token"):
        return f"${{oc.decode:{_in_environment(path, str(value))}}}"
    if not isinstance(value, str) or value in ("", MISSING) or _SPECIAL_TOKEN.fullmatch(value):
        return value
    if is_secret(path):
        return value if "${" in value else _in_environment(path, value)

    def replacement(match: re.Match[str]) -> str:
        before, secret = (group for group in match.groups() if group is not None)
        return before + (secret if "${" in secret else _in_environment(path, secret))

    return _SECRET_IN_TEXT.sub(replacement, value)


def hidden_in_argument(argument: str) -> str:
    """One argument of the command, with an interpolation in place of any secret."""
    try:
        (override,) = overrides.parse([argument])
    except OverrideParseException:
        return argument  # a flag, or a mistake that Hydra reports
    values: list[Any]
    if override.value_type in (ValueType.SIMPLE_CHOICE_SWEEP, ValueType.CHOICE_SWEEP):
        values = [Override._convert_value(choice) for choice in override.sweep_iterator()]
    else:
        values = [override.value()]
    safe = [map_leaves(hidden, value, overrides.path_of(override)) for value in values]
    if safe == values:
        return argument
    return f"{override.get_key_element()}={','.join(map(overrides.as_typed, safe))}"


def hide_in(config: DictConfig) -> None:
    """Put an interpolation in place of each secret that a config file holds."""
    for path, value in leaves(config).items():
        if (safe := hidden(path, value)) is not value and safe != value:
            parent_of(config, path)[path[-1]] = safe


class HideSecrets(HydraCallback):
    """Hides the secrets of config files before Hydra saves a sweep's multirun.yaml."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hide_in(config)


@contextmanager
def blanked_in_errors(variables: set[str]) -> Iterator[None]:
    """Blank these variables, and any named as secrets are, in errors. Launchers log those."""
    try:
        yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        names = variables | set(filter(is_secret_name, os.environ))
        values = (os.environ.get(name, "") for name in names)
        shown = [value for value in values if len(value) >= _SHORTEST_BLANKED and value in trace]
        if not shown:
            raise
        kind, text = DistillError, trace
        if isinstance(error, DistillError):
            kind, text = type(error), str(error)
        for value in sorted(shown, key=len, reverse=True):
            text = text.replace(value, "***")
        raise kind(text) from None
