"""The public functions: `prune`, `channel_groups` and `recalibrate`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distill.arguments import as_arguments
from distill.errors import InputError
from distill.pruning import amounts
from distill.pruning.amounts import Budget
from distill.pruning.depth import LayerAmounts
from distill.pruning.importance import BatchLoss
from distill.pruning.listing import Groups, Pruned
from distill.pruning.pruner import Amounts, Pruner, PruningOptions
from distill.pruning.statistics import measure_norms

USUAL_RATIO = 0.35
Ratio = float | Mapping[str, float] | None


def check_amount(ratio: Ratio, budget: Budget) -> None:
    """Refuse a single ratio that is no share, or that comes with a budget."""
    if ratio is not None and not isinstance(ratio, Mapping):
        amounts.check_ratio(ratio, "ratio")
        if budget.limits:
            raise InputError("Give one ratio or a budget. Beside a budget, ratio is a dict.")


def amounts_for(pruner: Pruner, ratio: Ratio, budget: Budget) -> Amounts:
    """The amounts that `prune`'s ratio and budget ask for."""
    by_key = ratio if isinstance(ratio, Mapping) else {}
    amounts.check_keys(pruner.grouping.groups, by_key)
    if budget.limits:
        return pruner.to_budget(budget, lambda level: pruner.evenly(level, by_key))
    if ratio is None:
        ratio = 0.0 if pruner.method.layers else USUAL_RATIO
    return pruner.evenly(0.0 if isinstance(ratio, Mapping) else ratio, by_key)


def prune(
    model: nn.Module,
    example_inputs: Any,
    ratio: Ratio = None,
    *,
    flops: float | None = None,
    parameters: float | None = None,
    layers: LayerAmounts | None = None,
    importance: str | None = None,
    batches: Any = None,
    loss: BatchLoss | None = None,
    multiple: int | None = None,
    recalibrate: bool = False,
    more_inputs: Sequence[Any] = (),
    progress: bool = True,
) -> Pruned:
    """A smaller model of the same class, checked by value against `model`, which stays as it is.

    Args:
        example_inputs: A tensor, or a tuple or dict of the model's arguments.
        ratio: The share of each group's channels to remove: 0.35, unless a budget or `layers` is
            given. Or a dict of shares by group, kind, layer or pattern; the rest stay whole.
        flops, parameters: The most to keep: a share of the model's, or a count. The groups that a
            dict of ratios does not name then share one ratio that meets it.
        layers: The share of repeated layers to remove; or for each stack by name, a share or the
            positions to keep.
        importance: "magnitude", "activations" or "taylor"; by default Taylor, if there are batches.
        batches: Some data, such as a data loader. Its first 64 batches are used.
        loss: For Taylor scores: a function of the model and a batch. By default they measure the
            change in the outputs, and need no labels.
        multiple: Round widths to this. By default 8, and less below 64 channels.
        recalibrate: Measure BatchNorm's statistics anew, on the batches.
        more_inputs: Further examples, for branches that the first does not take.
        progress: On a terminal, show a bar while layers are chosen on the batches.
    """
    method = PruningOptions(
        layers=layers,
        importance=importance,
        batches=batches,
        loss=loss,
        multiple=multiple,
        recalibrate=recalibrate,
        more_inputs=more_inputs,
        progress=progress,
    )
    budget = Budget(flops, parameters)
    check_amount(ratio, budget)
    with torch.inference_mode(False):
        pruner = Pruner(model, example_inputs, method)
        pruned = pruner.prune(amounts_for(pruner, ratio, budget))
    if pruned.plan.kept and (reasons := pruned.groups.surprises()):
        warnings.warn("Some channels cannot be pruned.\n" + "\n".join(reasons), stacklevel=2)
    return pruned


def channel_groups(
    model: nn.Module, example_inputs: Any, more_inputs: Sequence[Any] = ()
) -> Groups:
    """The groups of channels that can shrink, and why others cannot."""
    return Pruner(model, example_inputs, PruningOptions(more_inputs=more_inputs)).listing()


def recalibrate(model: nn.Module, batches: Iterable[Any]) -> None:
    """Measure the model's BatchNorm statistics anew. Each batch is like `example_inputs`."""
    measure_norms(model, map(as_arguments, batches))
