"""Choose the layers whose absence changes a model's outputs least (Song et al. 2024, SLEB)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from distill.arguments import Arguments
from distill.graph import Program, frozen
from distill.models.costs import parameter_count
from distill.pruning.importance import on_device
from distill.pruning.layer_trials import LayerTrials
from distill.pruning.stacks import LayerStack

# The layers are ranked this many times at most, on this many batches.
_ROUNDS, _BATCHES = 6, 2
# Up to this many parameters in the layers, every layer is tried on all the data.
_SMALL = 2_000_000
# A layer leaves the race once, by this many standard errors, it cannot beat the last of the
# leaders by more than this share of their harm. Fewer rows than this give no standard error.
_CONFIDENCE, _TOLERANCE, _FEWEST_ROWS = 1.5, 0.05, 32
# A layer is not tried again while its last harm is surely this many times theirs.
_FAR_BEHIND = 1.25


def _total(harms: Tensor) -> float:
    return float(harms.sum())


def _may_beat(rival: Tensor, leader: Tensor) -> bool:
    """Whether more data could yet show the rival to do less harm. Both have each row's harm."""
    if len(leader) < _FEWEST_ROWS:
        return True
    gaps = rival - leader
    error = gaps.std() * math.sqrt(len(gaps))
    return bool(gaps.sum() - _CONFIDENCE * error < -_TOLERANCE * leader.sum())


def _round_sizes(count: int) -> Iterator[int]:
    """How many layers go in each round."""
    for rounds_left in range(_ROUNDS, 0, -1):
        if size := math.ceil(count / rounds_left):
            count -= size
            yield size


class _Search:
    """A greedy search that ranks anew as layers go: neighbours that each can go often cannot both.

    Each round is a race. All layers are tried on a first batch, and only those that may still
    win on the next.
    """

    def __init__(self, trials: LayerTrials, exact: bool, bar: "tqdm[Any]") -> None:
        self._trials, self._exact, self._bar = trials, exact, bar
        self.gone: list[nn.Module] = []
        # Each layer's harms on the first batch, when it was last tried.
        self._earlier: dict[nn.Module, Tensor] = {}

    def _first_harms(self, layers: Sequence[nn.Module], count: int) -> dict[nn.Module, Tensor]:
        """The harms on the first batch, of all layers but those that are far behind.

        Harm seldom falls as more layers go. So a layer that did much more harm in an earlier round
        than the leaders do now is not tried.
        """
        harms: dict[nn.Module, Tensor] = {}
        for layer in sorted(layers, key=lambda x: _total(self._earlier.get(x, torch.zeros(())))):
            if not self._is_far_behind(layer, sorted(harms.values(), key=_total)[count - 1 :]):
                harms[layer] = self._trials.harms(self._trials.batches[0], self.gone, layer)
            self._bar.update()
        self._earlier |= harms
        return harms

    def _is_far_behind(self, layer: nn.Module, from_last_leader: Sequence[Tensor]) -> bool:
        if self._exact or layer not in self._earlier or not from_last_leader:
            return False
        return not _may_beat(self._earlier[layer], _FAR_BEHIND * from_last_leader[0])

    def remove(self, layers: Sequence[nn.Module], count: int) -> None:
        """Add to `gone` the `count` of these layers that are missed least."""
        harms = self._first_harms([layer for layer in layers if layer not in self.gone], count)
        racing = [layer for layer in layers if layer in harms]
        for batch in self._trials.batches[1:]:
            if not self._exact:
                racing.sort(key=lambda layer: _total(harms[layer]))
                last_leader = harms[racing[count - 1]]
                racing[count:] = [x for x in racing[count:] if _may_beat(harms[x], last_leader)]
            if len(racing) == count:
                break
            for layer in racing:
                rows = self._trials.harms(batch, self.gone, layer)
                harms[layer] = torch.cat([harms[layer], rows])
        self.gone += sorted(racing, key=lambda layer: _total(harms[layer]))[:count]


def least_missed(
    model: nn.Module,
    program: Program,
    removals: Sequence[tuple[LayerStack, int]],
    batches: Sequence[Arguments],
    progress: bool,
) -> list[nn.Module]:
    """The layers to remove, given how many each stack loses. `model` is a copy, and is run."""
    rounds = []
    trial_count = 0
    for stack, count in removals:
        left = len(stack.optional)
        for size in _round_sizes(count):
            rounds.append((stack.removable, size))
            trial_count += left
            left -= size
    if not rounds:
        return []
    removable = {layer for layers, _ in rounds for layer in layers}
    in_order = [call.module for call in program.calls if call.module in removable]
    exact = sum(map(parameter_count, removable)) <= _SMALL
    moved = [on_device(model, batch) for batch in batches[:_BATCHES]]
    disable = None if progress else True
    with (
        frozen(model),
        tqdm(desc="choosing layers", total=trial_count, disable=disable, leave=False) as bar,
    ):
        trials = LayerTrials(model, program, in_order, moved, exact=exact)
        search = _Search(trials, exact, bar)
        for layers, size in rounds:
            search.remove(layers, size)
    return search.gone
