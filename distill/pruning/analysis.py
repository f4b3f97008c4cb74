"""Record a model in eval and in train mode, and follow its channels through both."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from distill import trees
from distill.arguments import Arguments
from distill.blocks import LAYER_LISTS
from distill.errors import InputError, Unsupported
from distill.graph import (
    OUTPUT,
    Dimension,
    Formula,
    ModuleCall,
    Op,
    SizeAttribute,
    SizeCondition,
    SizeTracer,
    Value,
    first_keys,
    is_count,
    is_ordinary,
    leaves_of,
    module_keys,
    rewrite_attributes,
    sharing_copy,
    source_location,
    tensors_of,
    values_in,
)
from distill.pruning import parametrizations, rules, stock
from distill.pruning.channels import Axis
from distill.pruning.runs import RecordedRun, RunRecorder, written_by
from distill.pruning.tracking import ChannelFacts, Equation, Tracker

RETURNED = "the model returns them"


def _is_cache(value: Any) -> bool:
    """Whether it is a Hugging Face cache, which only the model that made it ever reads."""
    kinds = type(value.shell if isinstance(value, trees.Composite) else value).__mro__
    return any(x.__name__ == "Cache" and x.__module__.startswith("transformers.") for x in kinds)


def results_in(output: Any, depth: int = 2 * trees.OBJECT_DEPTH) -> list[Any]:
    """The leaves of an output, recorded or real, whose shapes must stay."""
    if _is_cache(output) or not depth:
        return []
    if (parts := trees.parts_of(output)) is None:
        return [output]
    return [leaf for part in parts.values() for leaf in results_in(part, depth - 1)]


def check_model(model: object) -> nn.Module:
    """The model without any `torch.compile` wrapper. One that cannot be pruned is an error."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    module: nn.Module = getattr(model, "_orig_mod", model)
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise InputError(
                f"'{name}' has no values yet. Run the model once, or load its weights."
            )
    if isinstance(module, torch.jit.ScriptModule):
        raise Unsupported("A TorchScript model cannot be pruned. Give the model that it came from.")
    return module


def _equation(condition: SizeCondition) -> Equation:
    formula, outcome, site = condition
    trouble = f"the code at {source_location(site)} depends on their number"
    if isinstance(formula, Formula) and (formula.function, outcome) in (
        (operator.eq, True),
        (operator.ne, False),
    ):
        return Equation(formula.left, formula.right, trouble)
    return Equation(formula, outcome, trouble)


class Analysis:
    """A model's recorded runs, and what they show of its channels. The model is only read."""

    def __init__(self, model: nn.Module, examples: Sequence[Arguments]) -> None:
        self.model, self.facts = model, ChannelFacts()
        self.tensors = tensors_of(model)
        self.modules = {key: x for x, key in first_keys(module_keys(model)).items()}
        self.modules[""] = model
        # Its whole-number attributes, by path.
        self.sizes: dict[str, int] = {}
        self._tensor_names = {
            id(tensor): name
            for name, tensor in reversed(self.tensors.items())
            if is_ordinary(tensor)
        }
        tracer = SizeTracer([])
        recorder = RunRecorder(self._with_traced_sizes(tracer), tracer)
        for example in examples:
            recorder.add(example)
        self.runs = recorder.runs
        for run in self.runs:
            self._follow(run)
        self._tie_skipped(recorder.skipped)
        self.facts.equations += map(_equation, self._of_these_runs(tracer.conditions))
        self._track_read_shapes()
        self._protect_unused_weights()
        self.facts.equations[:0] = stock.equations(model, self.facts.stored, self.sizes)
        self.facts.channels.settle()

    def _with_traced_sizes(self, tracer: SizeTracer) -> nn.Module:
        copy = sharing_copy(self.model)

        def traced(path: str, value: Any) -> Any:
            if not is_count(value):
                return value
            self.sizes[path] = int(value)
            return tracer.size(int(value), SizeAttribute(path))

        rewrite_attributes(copy, traced)
        return copy

    def _follow(self, run: RecordedRun) -> None:
        program = run.program
        results = [x for x in results_in(program.calls[-1].output) if isinstance(x, Value)]
        tracker = Tracker(self.facts, self._tensor_names, rules.used_values(program.body, results))
        rules.follow(tracker, program.body)
        # The check holds a computed weight to the teacher's own, whatever goes into computing it.
        for op in parametrizations.ops_on_weights(self.model, run.ops, self.facts.constant):
            self.facts.masked.pop(op, None)
            self.facts.narrowed.discard(op)
        self.facts.unchecked |= {x for op in run.ops for x in op.results} - tracker.used
        for axis in (axis for value in results for axis in tracker.axes(value)):
            self.facts.channels.freeze(axis, RETURNED)
        self._tie_single_trips(run, tracker)

    def _tie_single_trips(self, run: RecordedRun, tracker: Tracker) -> None:
        """Tie a loop's inputs to its results of their shape, if one trip hid what it carries."""
        loops: dict[Hashable, list[Op]] = defaultdict(list)
        for op in run.ops:
            for loop in run.program.loops.over_steps(op.site):
                loops[loop].append(op)
        for ops in loops.values():
            if max(Counter((op.site, op.scope, op.name) for op in ops).values()) == 1:
                made = [value for op in ops for value in op.results]
                taken = {x for op in ops for x in op.reads if x.stored is None}.difference(made)
                for before in taken:
                    for after in (x for x in made if x.shape == before.shape):
                        tracker.broadcast(tracker.axes(before), tracker.axes(after))

    def _tie_skipped(self, skipped: set[str]) -> None:
        """Tie the input and output of each layer that a draw may skip, and of its whole list."""
        optional = set()
        for key in skipped:
            owner = key.rpartition(".")[0]
            if owner not in skipped:
                optional.add(self.modules[key])
                if isinstance(stack := self.modules.get(owner), LAYER_LISTS):
                    optional.update(stack)
        tracker = Tracker(self.facts, self._tensor_names, set())
        for call in (x for run in self.runs for x in run.program.calls):
            if self.modules.get(call.key) in optional:
                ends = values_in(call.input)[:1] + values_in(call.output)[:1]
                if len(ends) == 2 and ends[0].shape == ends[1].shape:
                    tracker.broadcast(*map(tracker.axes, ends))

    def _of_these_runs(self, conditions: list[SizeCondition]) -> Iterator[SizeCondition]:
        """The conditions on the kept runs, not on one that filled a cache or on later trips."""
        bodies = {None, *(run.program.body for run in self.runs)}
        bodies.update(body for run in self.runs for op in run.ops for body in op.bodies)
        for condition in conditions:
            read = (x.value for x in leaves_of(condition.formula) if isinstance(x, Dimension))
            if all(value.body in bodies for value in read):
                yield condition

    def _track_read_shapes(self) -> None:
        """Give axes to the tensors whose shapes Python reads, though no op takes them."""
        tracker = Tracker(self.facts, self._tensor_names, set())
        for equation in self.facts.equations:
            for leaf in (*leaves_of(equation.left), *leaves_of(equation.right)):
                if isinstance(leaf, Dimension):
                    tracker.axes(leaf.value)

    @cached_property
    def written(self) -> set[str]:
        """The names of the tensors that a run writes to."""
        return written_by(self.runs, self.tensors)

    @cached_property
    def calls(self) -> dict[str, ModuleCall]:
        """Each module's first call."""
        calls = (call for run in self.runs for call in run.program.calls)
        return {call.key: call for call in reversed(list(calls)) if call.parent is not None}

    @cached_property
    def _seen_in(self) -> dict[str, list[Value]]:
        seen: dict[str, list[Value]] = defaultdict(list)
        for run in self.runs:
            for op in run.ops:
                seen[op.scope] += (*op.reads, *op.results)
            for call in run.program.calls:
                if call.module is not None and call.parent is not None:
                    outer = "" if call.parent.parent is None else call.parent.key
                    for key in (outer, call.key):
                        seen[key] += values_in((call.input, call.output))
        return seen

    def visible(self, key: str) -> list[Axis]:
        """The axes of every tensor that a module's `forward` itself handles."""
        values = self._seen_in.get(key, ())
        return list({id(x): x for value in values for x in self.facts.axes.get(value, ())}.values())

    def caller(self, key: str) -> str:
        """The nearest module around `key` that ran."""
        key = key.rpartition(".")[0]
        key = f"self.{key}" if key == OUTPUT else key
        return key if not key or key in self._seen_in else self.caller(key)

    def _protect_unused_weights(self) -> None:
        """Tie or freeze the channels beside weights that only other inputs would use."""
        channels, stored = self.facts.channels, self.facts.stored
        for key, module in self.modules.items():
            tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            idle = [x for x in tensors if id(x) not in stored and x.is_floating_point() and x.ndim]
            ran = key in self._seen_in
            reason = f"'{key}' has weights that the example does not use"
            if idle and not ran and any(isinstance(x, nn.Parameter) for x in idle):
                for axis in self.visible(self.caller(key)):
                    channels.freeze(axis, reason)
            for tensor in idle if ran else ():
                alike = [axis for axis in self.visible(key) if len(axis) in tensor.shape]
                widths = [axis for axis in alike if channels.free(axis).size]
                if widths and tensor.numel() == len(widths[0]) and id(tensor) in self._tensor_names:
                    # One number for each channel, as a mask token has.
                    width = channels.tie(*(x for x in widths if len(x) == tensor.numel()))
                    axes = [width if n > 1 else channels.fixed(1) for n in tensor.shape]
                    stored[id(tensor)] = axes
                else:
                    for axis in widths:
                        channels.freeze(axis, reason)
