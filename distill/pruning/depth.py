"""Remove whole layers from a stack of repeated ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from distill.arguments import Arguments
from distill.errors import InputError, Unsupported, nearest
from distill.graph import runnable_copy, seeded_draws
from distill.pruning.amounts import check_ratio
from distill.pruning.check import MISFITS, TOLERANCE, Trace, first_difference, trace_of
from distill.pruning.layer_counts import renumbered
from distill.pruning.layer_search import least_missed
from distill.pruning.layer_trials import run_without
from distill.pruning.plan import Plan
from distill.pruning.runs import probing, recorded
from distill.pruning.stacks import LayerStack, find_stacks

# One share for every stack; or for each by name, a share or the positions to keep.
LayerAmounts = float | Mapping[str, float | Sequence[int]]


def _not_among(name: str, stack: LayerStack, positions: Sequence[Any]) -> list[nn.Module]:
    """The layers that go, given the positions that stay."""
    count = len(stack.layers)
    needed = set(range(count)).difference(stack.optional)
    kept = set(positions) if all(type(x) is int and 0 <= x < count for x in positions) else set()
    if not kept or len(kept) < len(positions) or needed - kept:
        more = f", with {sorted(needed)} among them" if needed else ""
        raise InputError(
            f"'{name}' keeps some of its layers 0 to {count - 1}{more}, not {positions}."
        )
    return [layer for position, layer in enumerate(stack.layers) if position not in kept]


def _count_to_remove(stack: LayerStack, share: object) -> int:
    count = len(stack.layers)
    return min(int(count * check_ratio(share, "layers") + 0.5), len(stack.optional), count - 1)


def _at_even_gaps(stack: LayerStack, count: int) -> list[nn.Module]:
    """The `count` layers that go, if those left are spread evenly from the last to the first."""
    layers = stack.removable
    spare = len(layers) - count
    # A layer that has to stay, as the first of a stage does, is one end of the spread.
    ends = 0 if len(layers) < len(stack.layers) else 1
    gaps, span = max(spare - ends, 1), len(layers) - ends
    kept = {layers[-1 - round(step * span / gaps)] for step in range(spare)}
    return [layer for layer in layers if layer not in kept]


def _checked(
    model: nn.Module,
    gone: Sequence[nn.Module],
    plans: Sequence[Plan],
    examples: Sequence[Arguments],
) -> Plan:
    """The first plan whose model equals the whole one with those layers skipped."""

    def trace(variant: nn.Module, skipped: Sequence[nn.Module] = ()) -> Trace:
        with probing(variant, training=False):
            return trace_of([run_without(variant, skipped, example) for example in examples])

    for plan in plans:
        try:
            actual = trace(plan.shallower(model))
            failure = first_difference(trace(model, gone), actual, TOLERANCE)
            if failure is None:
                return plan
            what = failure.what
        except MISFITS as error:
            what = f"it fails with {type(error).__name__}: {error}"
    raise Unsupported(
        f"Without layers of {', '.join(plan.layers)}, the model does not equal the original "
        f"with those skipped: {what}. Its code counts on their number or their places."
    )


def plan_depth(
    model: nn.Module,
    examples: Sequence[Arguments],
    wanted: LayerAmounts,
    batches: Sequence[Arguments],
    progress: bool,
) -> Plan:
    """A checked plan without some layers: those missed least on any batches, else at even gaps."""
    model = runnable_copy(model)
    with probing(model, training=False), seeded_draws(0):
        program = recorded(model, examples[0])
    if not (stacks := find_stacks(model, program)):
        raise Unsupported(
            "The model has no repeated layers to remove: no ModuleList or Sequential of like "
            "blocks that each hand the next a tensor of the shape that they took."
        )
    amounts = wanted if isinstance(wanted, Mapping) else dict.fromkeys(stacks, wanted)
    gone: list[nn.Module] = []
    removals: list[tuple[LayerStack, int]] = []
    for name, amount in amounts.items():
        if name not in stacks:
            raise InputError(
                f"'{name}' is no stack of layers. Nearest: {', '.join(nearest(str(name), stacks))}."
            )
        if isinstance(amount, Sequence) and not isinstance(amount, str):
            gone += _not_among(name, stacks[name], amount)
        else:
            removals.append((stacks[name], _count_to_remove(stacks[name], amount)))
    if batches:
        gone += least_missed(model, program, removals, batches, progress)
    else:
        gone += [layer for removal in removals for layer in _at_even_gaps(*removal)]
    plan, depths = Plan(), {name: len(stack.layers) for name, stack in stacks.items()}
    for name in amounts:
        kept = [place for place, layer in enumerate(stacks[name].layers) if layer not in gone]
        if len(kept) < depths[name]:
            plan.layers[name], plan.depths[name] = kept, depths[name]
    return _checked(model, gone, renumbered(model, plan, depths), examples)
