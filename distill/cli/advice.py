"""Reword a message's advice for the shell: `optimize=False` becomes `trainer.optimize=false`.

The library's messages name Python's arguments. Only their wording changes here.
"""

import ast
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from distill.cli.overrides import as_typed
from distill.cli.schema import AUTO, PRUNED, AutoConfig, Config, TermConfig, field_names
from distill.train.settings import Pruning, TrainerSettings

_BRACKETS = r"\((?:[^()]|\([^()]*\))*\)"
# A call such as `KD(sigmoid=True)`; or `name=`, with any value that a shell spells otherwise.
_ADVICE = re.compile(
    rf"\b(?P<callee>[A-Za-z_]\w*)(?P<arguments>{_BRACKETS})"
    r"|(?<![^\s`])(?P<name>\w+)="
    rf"(?P<value>{_BRACKETS}|\{{[^{{}}]*\}}|\[[^][]*\]|(?:True|False|None)\b)?"
)
_ONE_KEYWORD = re.compile(r"\((?P<name>\w+)=(?P<value>[^,()]+)\)")
_NEEDLESS_QUOTES = re.compile(r'"(?!(?:true|false|null|inf|nan)")([a-z]\w*)"', re.I | re.ASCII)
_WORDS = {"True": "true", "False": "false", "None": "null"}


def _plain(node: ast.expr) -> Any:
    """A Python literal's value, with a list for a tuple and a dict for a `Layout`."""
    if isinstance(node, ast.Tuple | ast.List):
        return [_plain(item) for item in node.elts]
    if isinstance(node, ast.Call):
        return {"axes": _plain(node.args[0])} | {x.arg: _plain(x.value) for x in node.keywords}
    return ast.literal_eval(node)


def _override(key: str, value: str) -> str:
    if not value.startswith(("(", "[", "{")) or value == "[...]":
        return f"{key}={_WORDS.get(value, value)}"
    try:
        typed = as_typed(_plain(ast.parse(value, mode="eval").body))
    except (SyntaxError, ValueError, IndexError):
        return f"{key}=[{value[1:-1]}]" if value[0] == "(" else f"{key}={value}"  # a description
    return shlex.quote(key + "=" + _NEEDLESS_QUOTES.sub(r"\1", typed))


def for_shell(message: str, keys: Mapping[str, str], classes: Mapping[str, str]) -> str:
    """`message`, with overrides in place of Python's arguments.

    Args:
        keys: The dotted key for each name of an argument.
        classes: The dotted key of the section that builds each class, by the class's name.
    """

    def reworded(match: re.Match[str]) -> str:
        if match["name"] in keys:
            return _override(keys[match["name"]], match["value"] or "")
        if match["callee"] in classes and (call := _ONE_KEYWORD.fullmatch(match["arguments"])):
            return _override(f"{classes[match['callee']]}.{call['name']}", call["value"])
        return match[0]

    return _ADVICE.sub(reworded, message)


def under(section: str, names: Iterable[str]) -> dict[str, str]:
    """The dotted key of each name in a section."""
    return {name: f"{section}.{name}" for name in names}


def for_run(message: str, config: Config, data_keys: Iterable[str]) -> str:
    """`for_shell`, with the keys of the trainer, the data, a pruned student and the losses."""
    keys = under("trainer", field_names(TrainerSettings)) | under("data", data_keys)
    if config.student.get("_target_") == PRUNED:
        keys |= under("student", field_names(Pruning))
    keys = {name: key for name, key in keys.items() if name not in field_names(Config)}
    terms = {name: term for name, term in config.losses.items() if isinstance(term, dict)}
    for name in terms:
        if message.startswith(f"In losses.{name}:"):
            keys |= under(f"losses.{name}", field_names(AutoConfig if name == AUTO else TermConfig))
            terms = {name: terms[name]}
            break
    classes = {
        str(term["loss"].get("_target_")).rpartition(".")[2]: f"losses.{name}.loss"
        for name, term in terms.items()
        if isinstance(term.get("loss"), dict)
    }
    return for_shell(message, keys, classes)
