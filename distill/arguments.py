"""The forms in which users give a model's inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.nn.utils.rnn import PackedSequence

from distill.errors import InputError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class CallArgs(NamedTuple):
    """Example inputs that are given partly by position and partly by keyword."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]


def as_arguments(example: Any) -> Arguments:
    """Example inputs as `(args, keywords)`. Anything but a tuple or a dict is one argument."""
    if isinstance(example, CallArgs):
        return example.args, dict(example.keywords)
    if isinstance(example, Mapping):
        if not all(isinstance(key, str) for key in example):
            raise InputError("The keys of example_inputs must be the names of arguments.")
        return (), dict(example)
    if isinstance(example, tuple) and not isinstance(example, PackedSequence):
        return tuple(example), {}
    return (example,), {}


def like_example(batch: Any, example: Arguments) -> Arguments:
    """A data loader's batch, cut to the inputs that the example has. Its labels are left out."""
    if isinstance(batch, CallArgs):
        return as_arguments(batch)
    if isinstance(batch, list) and not (example[0] and isinstance(example[0][0], list)):
        batch = tuple(batch)
    args, keywords = as_arguments(batch)
    if len(args) < len(example[0]) or (not args and example[1].keys() - keywords.keys()):
        raise InputError("Each batch needs the inputs that the example has, in the same form.")
    named = dict(zip(example[1], args[len(example[0]) :], strict=False))
    return args[: len(example[0])], named | {x: keywords[x] for x in example[1] if x in keywords}
