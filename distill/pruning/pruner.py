"""Analyse a model once, and cut any number of students from it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor, nn

from distill.arguments import Arguments, as_arguments, like_example
from distill.errors import InputError, NothingToPrune, PruningMismatch, nearest
from distill.graph import copied_inputs, runnable_copy
from distill.models import costs
from distill.pruning import amounts, huggingface, naming
from distill.pruning.amounts import Budget, CostModel
from distill.pruning.analysis import Analysis, check_model
from distill.pruning.check import Mismatch, StudentCheck
from distill.pruning.depth import LayerAmounts, plan_depth
from distill.pruning.groups import Group, Grouping
from distill.pruning.importance import KINDS, BatchLoss, Scores, scores
from distill.pruning.listing import Groups, Pruned
from distill.pruning.plan import Plan
from distill.pruning.reloading import ReloadCheck
from distill.pruning.removal import Removal
from distill.pruning.statistics import measure_norms

MOST_BATCHES = 64
# How often a failed check may freeze what it failed on, and try again.
_MOST_REPAIRS = 4

# How many parts each of these groups loses, by name.
Amounts = Callable[[Sequence[Group]], dict[str, int]]


@dataclass(frozen=True)
class PruningOptions:
    """The options that pick channels, whatever their number. `prune` describes each field."""

    layers: LayerAmounts | None = None
    importance: str | None = None
    batches: Any = None
    loss: BatchLoss | None = None
    multiple: int | None = None
    recalibrate: bool = False
    more_inputs: Sequence[Any] = ()
    progress: bool = True

    def __post_init__(self) -> None:
        if self.importance not in (None, *KINDS):
            raise InputError(f"importance is one of {', '.join(KINDS)}, not {self.importance!r}.")
        if self.batches is None and (self.scored_by != "magnitude" or self.recalibrate):
            what = "recalibrate" if self.recalibrate else f"importance='{self.scored_by}'"
            raise InputError(f"{what} needs batches=: some data, in the form of the example.")
        if self.loss is not None and (self.scored_by != "taylor" or not callable(self.loss)):
            raise InputError("loss is a function of the model and a batch, for Taylor scores.")
        if self.multiple is not None and (type(self.multiple) is not int or self.multiple < 1):
            raise InputError(f"multiple is a whole number from 1, not {self.multiple!r}.")
        if not isinstance(self.more_inputs, list | tuple):
            raise InputError("more_inputs is a list of further examples.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "PruningOptions":
        """The options from keywords. An unknown one is an error."""
        known = [option.name for option in fields(cls)]
        if unknown := options.keys() - known:
            name = min(unknown)
            raise InputError(
                f"There is no option '{name}'. Nearest: {', '.join(nearest(name, known))}."
            )
        return cls(**options)

    @property
    def scored_by(self) -> str:
        usual = "magnitude" if self.batches is None and self.loss is None else "taylor"
        return self.importance or usual


def _is_like(batches: Any, example: Arguments) -> bool:
    """Whether `batches` is one object of the class that the model takes. A graph is iterable."""
    return not isinstance(batches, Sequence) and any(type(batches) is type(x) for x in example[0])


def _listed(batches: Any, example: Arguments) -> list[Any]:
    if batches is None:
        return []
    if isinstance(batches, Tensor | Mapping) or _is_like(batches, example):
        return [batches]
    listed = list(islice(batches, MOST_BATCHES)) if isinstance(batches, Iterable) else []
    if not listed or isinstance(batches, str):
        raise InputError("batches holds at least one batch, each like the example's inputs.")
    return listed


class Pruner:
    """Cuts students from one model, whose analysis and scores it keeps."""

    def __init__(self, model: nn.Module, example_inputs: Any, method: PruningOptions) -> None:
        self.original, self.method = check_model(model), method
        self.example = as_arguments(example_inputs)
        self._examples = [self.example, *map(as_arguments, method.more_inputs)]
        self.batches = _listed(method.batches, self.example)
        self._inputs: list[Arguments] = [like_example(x, self.example) for x in self.batches]
        self._depth, self.model = Plan(), self.original
        if method.layers:
            measured = [] if method.scored_by == "magnitude" else self._inputs
            self._depth = plan_depth(
                self.original, self._examples, method.layers, measured, method.progress
            )
            self.model = self._depth.shallower(self.original)
        self.analysis = Analysis(self.model, self._examples)
        self.grouping = Grouping(self.analysis)

    @cached_property
    def _scores(self) -> list[Scores]:
        return scores(self.analysis, self.method.scored_by, self.batches, self.method.loss)

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.analysis, self.grouping)

    @cached_property
    def whole(self) -> dict[str, float]:
        """The FLOPs and parameters of the original, all its layers included."""
        totals = dict[str, float](self.costs({}))
        if self._depth.layers:
            models = map(runnable_copy, (self.original, self.model))
            flops = [costs.count_flops(model, copied_inputs(self.example)) for model in models]
            totals["flops"] += flops[0] - flops[1]
        return totals | {"parameters": costs.parameter_count(self.original)}

    def listing(self, parts: Mapping[str, int] | None = None) -> Groups:
        return Groups(self.grouping.groups, self.grouping.frozen(), parts)

    def parts(self, groups: Sequence[Group], ratios: Mapping[str, float]) -> dict[str, int]:
        """How many parts each group with a ratio loses."""
        multiple = self.method.multiple
        return {
            group.name: amounts.parts_for(group, ratios[group.name], multiple)
            for group in groups
            if group.name in ratios
        }

    def evenly(self, ratio: float, by_key: Mapping[str, float]) -> Amounts:
        """The amounts of `by_key`'s ratios for the groups that it names, and `ratio` elsewhere."""

        def rounded(groups: Sequence[Group]) -> dict[str, int]:
            named = amounts.by_key(groups, by_key)
            rest = self.parts(groups, {x.name: ratio for x in groups if x.name not in named})
            return huggingface.expressible(self.model, groups, rest) | self.parts(groups, named)

        return rounded

    def to_budget(self, budget: Budget, growing: Callable[[float], Amounts]) -> Amounts:
        """The least amounts that meet the budget. `growing` gives more as its level nears 1."""
        return lambda groups: amounts.within(
            budget, self.whole, self.costs, lambda level: growing(level)(groups)
        )

    def _removal(self, wanted: Amounts) -> tuple[Removal, dict[str, int]]:
        grouping = self.grouping
        while True:
            removed = grouping.removed(parts := wanted(grouping.groups))
            sizes, violations = grouping.equations.solve(removed)
            if not grouping.mend(violations):
                scored = self._scores if any(removed) else []
                return Removal(self.analysis, grouping, removed, sizes, scored), parts

    def _plan(self, removal: Removal) -> Plan:
        cuts, tensors, saved = removal.tensors(), self.analysis.tensors, self.model.state_dict()
        shapes = {name: list(tensors[name].shape) for name in cuts}
        after = {
            name: [len(cuts[name].get(axis, range(size))) for axis, size in enumerate(shape)]
            for name, shape in shapes.items()
        }
        implied = huggingface.implied_sizes(self.model, after)
        return replace(
            self._depth,
            kept={name: kept for name, kept in cuts.items() if name in saved},
            unsaved={name: kept for name, kept in cuts.items() if name not in saved},
            shapes=shapes,
            sizes=naming.unused_sizes(removal) | implied | self._depth.sizes | removal.sizes,
        )

    def _repair(self, failure: Mismatch) -> bool:
        """Freeze all that the module at fault handles, and so in every module of its class."""
        analysis, key = self.analysis, failure.key
        at_fault = analysis.modules[key]
        if key and not at_fault._modules and type(at_fault).__module__.startswith("torch."):
            key = analysis.caller(key)
        while True:
            kind = type(analysis.modules[key])
            alike = [x for x, module in analysis.modules.items() if type(module) is kind]
            keys = [key] if kind is nn.Sequential else alike
            axes = [axis for name in keys for axis in analysis.visible(name)]
            reason = f"{kind.__name__} does not follow when they go: {failure.what}"
            if (froze := self.grouping.freeze(axes, reason)) or not key:
                return froze
            key = analysis.caller(key)

    def _recalibrate(self, student: nn.Module) -> None:
        if self.method.recalibrate:
            measure_norms(student, self._inputs)

    def unchecked(self, parts: Mapping[str, int]) -> nn.Module:
        """A student that skips the check, for one that is only scored."""
        student = self._plan(self._removal(lambda _: dict(parts))[0]).apply(self.original)
        self._recalibrate(student)
        return student

    def prune(self, wanted: Amounts) -> Pruned:
        """A checked student, from which something has gone."""
        for repairs in range(_MOST_REPAIRS + 1):
            removal, parts = self._removal(wanted)
            plan = self._plan(removal)
            student = plan.apply(self.original)
            failure = StudentCheck(removal, student).failure() if any(removal.removed) else None
            if failure is None:
                break
            if repairs == _MOST_REPAIRS or not self._repair(failure):
                raise PruningMismatch(
                    f"The pruned model does not equal the masked original in "
                    f"'{failure.key or type(student).__name__}': {failure.what}. Spare that "
                    "module's layers with a ratio of 0, as in ratio={'*': 0.35, 'NAME': 0}."
                )
        if not (plan.kept or plan.layers):
            why = (
                "The amount rounds to none in every group. Raise it, or give multiple=1."
                if self.grouping.groups
                else "Every channel is an input, an output or frozen."
            )
            raise NothingToPrune(f"Nothing would be pruned. {why}\n{self.listing()}".rstrip())
        self._recalibrate(student)
        left = self.costs(parts)
        shares = {name: left[name] / max(self.whole[name], 1) for name in left}
        names_read = set().union(*(run.program.names_read for run in self.analysis.runs))
        reload_check = ReloadCheck(self._examples, names_read)
        return Pruned(student, plan, self.listing(parts), shares, reload_check)
