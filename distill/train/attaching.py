"""Attach a run's losses to its merged program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distill.data.batches import Batches
from distill.data.samples import LABELS
from distill.errors import ConfigError, DistillError
from distill.merged import Merged
from distill.train.programs import Distilled


@dataclass(frozen=True)
class Losses:
    # Each term's name, and the arguments of its `add_loss`.
    terms: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The arguments of `add_default_losses`, if it is wanted; `batches` is a number of them.
    auto: Mapping[str, Any] | None = None


def _default(program: Distilled, batches: Batches, given: Mapping[str, Any]) -> str:
    """The labels and the mask are those that the data has, unless `given` says otherwise."""
    examples = batches.examples(given.get("batches") or 1)
    target = given.get("target", LABELS)
    masks = (name for name in ("attention_mask", "mask") if name in examples[0])
    task = given.get("task", "auto")
    if task == "auto":
        # A Hugging Face model's own loss would take mixed labels for several labels a sample.
        mixes = batches.data.augment is not None and batches.data.augment.mixes
        task = "classes" if mixes and batches.data.class_count else batches.data.task
    calls = [program.call(batch) for batch in examples] if given.get("batches") else None
    pairs = program.merged.add_default_losses(
        None if target == LABELS and LABELS not in examples[0] else target,
        given.get("mask") or next(masks, None),
        task=task,
        batches=calls,
    )
    return str(pairs)


def attach(
    program: Distilled, losses: Losses | Callable[[Merged], object], batches: Batches
) -> str | None:
    """Returns the automatic recipe as YAML, if it was asked for."""
    merged, recipe, where = program.merged, None, "auto"
    if not isinstance(losses, Losses):
        losses(merged)
    else:
        try:
            if losses.auto is not None:
                recipe = _default(program, batches, losses.auto)
            for where, arguments in losses.terms.items():
                merged.add_loss(name=where, **arguments)
        except DistillError as error:
            raise type(error)(f"In losses.{where}: {error}") from None
    if not merged.terms.all():
        raise ConfigError("losses needs at least one term.")
    return recipe
