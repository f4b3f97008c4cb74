"""Remove whole layers from a stack of repeated ones."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from distill.errors import InputError, Unsupported, nearest
from distill.graph import attributes, hooks, modes, trees
from distill.graph.arguments import Arguments
from distill.graph.program import Call, Program, values_in
from distill.graph.running.intercept import Interception
from distill.losses import KD
from distill.pruning.amounts import check_ratio
from distill.pruning.analysis import results_in
from distill.pruning.check import MISFITS, TOLERANCE, first_difference, sample
from distill.pruning.importance import on_device
from distill.pruning.plan import Plan
from distill.pruning.runs import in_mode, recorded

# One share for every stack; or for each by name, a share or the positions to keep.
Wanted = float | Mapping[str, float | Sequence[int]]

# Each layer is tried this many times at most, on this many batches.
_ROUNDS, _BATCHES = 6, 2
_COUNT = re.compile(r"(layers?|blocks|depth)$")
_INDEX = re.compile(r"layer_(idx|id|index|number)$")
_PER_LAYER = re.compile(r"layer_types$|_layers$")


@dataclass
class _Stack:
    layers: list[nn.Module]
    # The positions of the layers that take and give one shape, and are built like most others.
    optional: list[int]


def _stack(layers: list[nn.Module], calls: Mapping[Any, list[Call]]) -> _Stack | None:
    ends = [
        [next(iter(values_in(side)), None) for side in (own[0].input, own[0].output)]
        if len(own := calls[layer]) == 1 and layer._modules
        else [None, None]
        for layer in layers
    ]
    builds = [(type(x), tuple(name for name, _ in x.named_parameters())) for x in layers]
    chained = any(a[1] and b[0] and a[1].storage == b[0].storage for a, b in pairwise(ends))
    fitting = [
        i for i, (x, y) in enumerate(ends) if x and y and x.shape == y.shape and builds[i][1]
    ]
    if not (chained and fitting):
        return None
    usual = Counter(builds[i] for i in reversed(fitting)).most_common(1)[0][0]
    if sum(build[0] is usual[0] for build in builds) < 2:
        return None
    return _Stack(layers, [i for i in fitting if builds[i] == usual])


def _stacks(model: nn.Module, program: Program) -> dict[str, _Stack]:
    calls: dict[Any, list[Call]] = defaultdict(list)
    for call in program.calls:
        calls[call.module].append(call)
    found = {
        name: stack
        for name, module in model.named_modules()
        if isinstance(module, nn.Sequential | nn.ModuleList)
        if (stack := _stack(list(module._modules.values()), calls))
    }

    def inside(outer: str) -> list[str]:
        return [name for name in found if name != outer and name.startswith(outer and outer + ".")]

    # Of stacks in a stack, such as blocks in stages, the outer counts if most of it could go.
    for name in list(found):
        if name in found and inside(name):
            outer_wins = 2 * len(found[name].optional) > len(found[name].layers)
            for loser in inside(name) if outer_wins else [name]:
                del found[loser]
    return found


def _skip(stack: ExitStack, layer: nn.Module) -> None:
    """Replace the first tensor that `layer` gives by the first that it took."""
    taken: list[Tensor] = []

    def after(_: nn.Module, __: Any, output: Any) -> Any:
        first = trees.tensors_in(output)[0]
        changed = taken.pop()
        return trees.map_tensors(lambda x: changed if x is first else x, output, 0)

    hooks.before_call(stack, layer, lambda x: taken.append(trees.tensors_in(x)[0].clone()))
    stack.callback(layer.register_forward_hook(after).remove)


def _run_without(model: nn.Module, layers: Iterable[nn.Module], arguments: Arguments) -> Any:
    with ExitStack() as stack:
        for layer in layers:
            _skip(stack, layer)
        return Interception().run(model, arguments)


def _harm(whole: Any, cut: Any) -> float:
    """The KL divergence of logits; or else the outputs' relative squared error."""
    theirs, ours = (getattr(x, "logits", x) for x in (whole, cut))
    is_logits = isinstance(theirs, Tensor) and (theirs is not whole or theirs.ndim == 2)
    if is_logits and theirs.shape[-1] > 1 and theirs.ndim < 4:
        return float(KD(1.0)(ours, theirs).nan_to_num(math.inf))
    pairs = list(zip(*(trees.tensors_in(results_in(x)) for x in (whole, cut)), strict=False))
    errors = (
        (x.float() - y.float()).square().sum() / x.float().square().sum().clamp(min=1e-12)
        if x.shape == y.shape
        else torch.ones(())
        for x, y in pairs
        if x.is_floating_point()
    )
    return sum(float(error.nan_to_num(math.inf)) for error in errors)


def _least_missed(
    model: nn.Module, stack: _Stack, spare: int, batches: Sequence[Arguments]
) -> list[int]:
    """Remove those whose absence changes the outputs least (Song et al. 2024, SLEB).

    It is measured again as layers go, since neighbours that each can go often cannot both.
    """
    left, gone = list(stack.optional), list[nn.Module]()
    given = [on_device(model, each) for each in batches[:_BATCHES]]

    def harm(position: int) -> float:
        cuts = (_run_without(model, [*gone, stack.layers[position]], each) for each in given)
        return sum(map(_harm, wholes, cuts))

    with modes.frozen(model):
        wholes = [_run_without(model, (), each) for each in given]
        for rounds in range(_ROUNDS, 0, -1):
            if len(left) <= spare:
                break
            for position in sorted(left, key=harm)[: math.ceil((len(left) - spare) / rounds)]:
                left.remove(position)
                gone.append(stack.layers[position])
    return left


def _positions(
    model: nn.Module, name: str, stack: _Stack, wanted: Any, batches: Sequence[Arguments]
) -> list[int]:
    count = len(stack.layers)
    needed = set(range(count)).difference(stack.optional)
    if isinstance(wanted, Sequence) and not isinstance(wanted, str):
        kept = set(wanted) if all(type(x) is int and 0 <= x < count for x in wanted) else set()
        if not kept or len(kept) < len(wanted) or needed - kept:
            more = f", with {sorted(needed)} among them" if needed else ""
            raise InputError(
                f"'{name}' keeps some of its layers 0 to {count - 1}{more}, not {wanted}."
            )
        return sorted(kept)
    share = check_ratio(wanted, "layers")
    spare = max(count - int(count * share + 0.5), len(needed), 1) - len(needed)
    if batches:
        chosen = _least_missed(model, stack, spare, batches)
    else:  # evenly, from the last to the first
        gaps = max(spare - 1 + bool(needed), 1)
        last = len(stack.optional) - 1 + bool(needed)
        chosen = [stack.optional[-1 - round(step * last / gaps)] for step in range(spare)]
    return sorted(needed.union(chosen))


def _renumber(plan: Plan, shallow: nn.Module, stacks: Mapping[str, _Stack]) -> None:
    """The sizes that count the layers, or tell one its place."""
    modules = dict(shallow.named_modules())
    for path, value in attributes.held(shallow).items():
        name, owner = path.rpartition(".")[2], path
        is_count = attributes.is_count(value)
        while owner not in modules:
            owner = owner.rpartition(".")[0]
        for stack, kept in plan.layers.items():
            count, prefix = len(stacks[stack].layers), stack and stack + "."
            sides = ("encoder", "decoder")
            if _INDEX.search(name) and path.startswith(prefix) and is_count and value in kept:
                plan.sizes[path] = kept.index(value)
            elif not prefix.startswith(owner and owner + ".") or any(
                x in name and x not in stack for x in sides
            ):
                continue
            elif _COUNT.search(name) and is_count and value == count:
                plan.sizes.setdefault(path, len(kept))
            elif (
                _PER_LAYER.search(name) and isinstance(value, list | tuple) and len(value) == count
            ):
                plan.lists.setdefault(path, kept)


def _check(model: nn.Module, stacks: Mapping[str, _Stack], plan: Plan, example: Arguments) -> None:
    """The shallower model must equal the whole one with those layers skipped."""

    def outputs(each: nn.Module, skipped: Sequence[nn.Module] = ()) -> Any:
        with in_mode(each, training=False):
            output = _run_without(each, skipped, example)
        return {("", 0): list(map(sample, trees.tensors_in(results_in(output))))}

    gone = [
        stacks[name].layers[position]
        for name, kept in plan.layers.items()
        for position in set(stacks[name].optional).difference(kept)
    ]
    try:
        found = outputs(plan.shallower(model))
        failure = first_difference(outputs(model, gone), found, TOLERANCE, 0)
        what = failure and failure.what
    except MISFITS as error:
        what = f"it fails with {type(error).__name__}: {error}"
    if what:
        raise Unsupported(
            f"Without layers of {', '.join(plan.layers)}, the model does not equal the original "
            f"with those skipped: {what}. Its code counts on their number or their places."
        )


def plan_depth(
    model: nn.Module, example: Arguments, wanted: Wanted, batches: Sequence[Arguments]
) -> Plan:
    """With batches, the layers that are missed least go. Else they go at even gaps."""
    model = attributes.runnable(model)
    with in_mode(model, training=False):
        stacks = _stacks(model, recorded(model, example))
    if not stacks:
        raise Unsupported(
            "The model has no repeated layers to remove: no ModuleList or Sequential of like "
            "blocks that each hand the next a tensor of the shape that they took."
        )
    each = wanted if isinstance(wanted, Mapping) else dict.fromkeys(stacks, wanted)
    for name in each.keys() - stacks.keys():
        raise InputError(
            f"'{name}' is no stack of layers. Nearest: {', '.join(nearest(str(name), stacks))}."
        )
    kept = {name: _positions(model, name, stacks[name], own, batches) for name, own in each.items()}
    plan = Plan(layers={x: own for x, own in kept.items() if len(own) < len(stacks[x].layers)})
    plan.depths = {name: len(stacks[name].layers) for name in plan.layers}
    _renumber(plan, plan.shallower(model), stacks)
    _check(model, stacks, plan, example)
    return plan
