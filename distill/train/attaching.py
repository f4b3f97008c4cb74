"""Attach a run's losses to its merged program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distill.batch import LABELS, mask_key
from distill.data.batches import Batches
from distill.errors import AmbiguousAxes, ConfigError, DistillError
from distill.merged import Merged
from distill.merged.recipe.listing import from_yaml, read_terms
from distill.tasks import BaseTask
from distill.train.objective import Objective


@dataclass(frozen=True)
class Losses:
    """The `losses` section of a config: named terms, beside or in place of the default recipe."""

    # Each term's name, and the arguments of its `add_loss`.
    terms: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The arguments of `add_default_losses`, if it is wanted; `batches` is a number of them.
    auto: Mapping[str, Any] | None = None


def pairs_differ(first: str, second: str) -> bool:
    """Whether two recipes in YAML have other terms, or put them on other variables."""
    first_pairs, second_pairs = (
        {name: (term["student"], term.get("teacher")) for name, term in read_terms(text).items()}
        for text in (first, second)
    )
    return first_pairs != second_pairs


def _attach_saved(merged: Merged, recipe: str) -> None:
    for name, arguments in from_yaml(recipe).items():
        try:
            merged.add_loss(name=name, **arguments)
        except AmbiguousAxes:  # the run has compared the positions as they are
            names = arguments["student"], f"teacher_{arguments['teacher']}"
            axes = [merged.variables[x].layout.axes for x in names]
            merged.add_loss(name=name, axes=axes, **arguments)


def _attach_default(
    objective: Objective, options: Mapping[str, Any], task: BaseTask, batches: Batches
) -> str:
    """The labels and the mask are those that the data has, unless `options` say otherwise."""
    examples = batches.examples(options.get("batches") or 1)
    target = options.get("target", LABELS)
    pairs = objective.merged.add_default_losses(
        None if target == LABELS and LABELS not in examples[0] else target,
        options.get("mask") or mask_key(examples[0]),
        task=task,
        batches=list(map(objective.call, examples)) if options.get("batches") else None,
    )
    return str(pairs)


def attach(
    objective: Objective,
    losses: Losses | Callable[[Merged], object],
    task: BaseTask,
    batches: Batches,
    saved_recipe: str | None = None,
) -> str | None:
    """Returns the automatic recipe as YAML, if it was asked for. A saved one takes its place."""
    merged, recipe, name = objective.merged, saved_recipe, "auto"
    if not isinstance(losses, Losses):
        losses(merged)
    else:
        try:
            if saved_recipe is not None:
                _attach_saved(merged, saved_recipe)
            elif losses.auto is not None:
                recipe = _attach_default(objective, losses.auto, task, batches)
            for name, arguments in losses.terms.items():
                merged.add_loss(name=name, **arguments)
        except DistillError as error:
            raise type(error)(f"In losses.{name}: {error}") from None
    if not merged.terms.all():
        raise ConfigError("losses needs at least one term.")
    return recipe
