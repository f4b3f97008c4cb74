"""Attach a run's losses to its merged program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distill.batch import LABELS
from distill.data.batches import Batches
from distill.errors import AmbiguousAxes, ConfigError, DistillError
from distill.merged import Merged
from distill.merged.recipe.listing import from_yaml
from distill.tasks import as_task
from distill.train.programs import Distilled


@dataclass(frozen=True)
class Losses:
    # Each term's name, and the arguments of its `add_loss`.
    terms: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The arguments of `add_default_losses`, if it is wanted; `batches` is a number of them.
    auto: Mapping[str, Any] | None = None
    # The automatic recipe that a resumed run began with, as YAML. It takes the place of `auto`.
    saved: str | None = None


def pairs_differ(first: str, second: str) -> bool:
    """Whether two recipes in YAML have other terms, or put them on other variables."""
    ours, theirs = (
        {name: (term["student"], term.get("teacher")) for name, term in from_yaml(text).items()}
        for text in (first, second)
    )
    return ours != theirs


def _attach_saved(merged: Merged, recipe: str) -> None:
    for name, arguments in from_yaml(recipe).items():
        try:
            merged.add_loss(name=name, **arguments)
        except AmbiguousAxes:  # the run has compared the positions as they are
            names = arguments["student"], f"teacher_{arguments['teacher']}"
            axes = [merged.variables[x].layout.axes for x in names]
            merged.add_loss(name=name, axes=axes, **arguments)


def _default(program: Distilled, batches: Batches, given: Mapping[str, Any]) -> str:
    """The labels and the mask are those that the data has, unless `given` says otherwise."""
    examples = batches.examples(given.get("batches") or 1)
    target = given.get("target", LABELS)
    masks = (name for name in ("attention_mask", "mask") if name in examples[0])
    task = given.get("task", "auto")
    if task == "auto":
        # A Hugging Face model's own loss would take mixed labels for several labels a sample.
        mixes = batches.data.augment is not None and batches.data.augment.mixes
        task = "classes" if mixes and batches.data.class_count else as_task(batches.data.task)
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
            if losses.saved is not None:
                recipe = losses.saved
                _attach_saved(merged, recipe)
            elif losses.auto is not None:
                recipe = _default(program, batches, losses.auto)
            for where, arguments in losses.terms.items():
                merged.add_loss(name=where, **arguments)
        except DistillError as error:
            raise type(error)(f"In losses.{where}: {error}") from None
    if not merged.terms.all():
        raise ConfigError("losses needs at least one term.")
    return recipe
