"""Record a model in eval and in train mode, and follow its channels through both."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from distill.errors import DistillError, InputError, RecordingError, Unsupported
from distill.graph import attributes, hooks, modes, sites, trees
from distill.graph.arguments import Arguments
from distill.graph.program import Call, Op, Program, Value, values_in
from distill.graph.recording.reach import reaches_control_flow
from distill.graph.recording.record import record
from distill.graph.recording.recorder import Options
from distill.graph.recording.tracker import is_ordinary
from distill.graph.running.failures import explanation
from distill.graph.sizes import Attribute, Condition, Dimension, Formula, SizeTracer, leaves_of
from distill.pruning import rules, stock
from distill.pruning.channels import Axis
from distill.pruning.tracking import Equation, Findings, Tracking

BATCH_NORMS = nn.modules.batchnorm._BatchNorm
RETURNED = "the model returns them"


def _is_cache(value: Any) -> bool:
    """Hugging Face's keys and values. Only the model that made them ever reads them."""
    kinds = type(value.shell if isinstance(value, trees.Composite) else value).__mro__
    return any(x.__name__ == "Cache" and x.__module__.startswith("transformers.") for x in kinds)


def results_in(output: Any, depth: int = 2 * trees.OBJECT_DEPTH) -> list[Any]:
    """The leaves of an output, recorded or real, whose shapes must stay."""
    if _is_cache(output) or not depth:
        return []
    parts = trees.parts_of(output)
    return (
        [output]
        if parts is None
        else [x for part in parts.values() for x in results_in(part, depth - 1)]
    )


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Without gradients. BatchNorm stays in eval mode, where any batch will do."""
    with modes.in_mode(model, training), torch.no_grad():
        for module in model.modules():
            if isinstance(module, BATCH_NORMS):
                module.training = False
        yield


def check_model(model: Any) -> nn.Module:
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


def recorded(model: nn.Module, arguments: Arguments, sizes: SizeTracer | None = None) -> Program:
    options = Options(True, reaches_control_flow(model), True, False, (), sizes)
    try:
        return record(model, arguments, options)
    except DistillError:
        raise
    except Exception as error:
        raise RecordingError(
            f"The model fails on the example inputs: {explanation(error, model)}"
        ) from error


@dataclass
class Run:
    program: Program
    arguments: Arguments
    training: bool

    @cached_property
    def ops(self) -> list[Op]:
        return [step for step in self.program.body.walk() if isinstance(step, Op)]

    @property
    def places(self) -> set[tuple[str, str]]:
        return {(op.scope, op.name) for op in self.ops}


def _equation(condition: Condition) -> Equation:
    formula, outcome, site = condition
    trouble = f"the code at {sites.where(site)} depends on their number"
    if isinstance(formula, Formula) and (formula.function, outcome) in (
        (operator.eq, True),
        (operator.ne, False),
    ):
        return Equation(formula.left, formula.right, trouble)
    return Equation(formula, outcome, trouble)


class Analysis:
    """The model itself is only read."""

    def __init__(self, model: nn.Module, examples: Sequence[Arguments]) -> None:
        self.model, self.found = model, Findings()
        self.tensors = attributes.tensors_of(model)
        self.modules = {key: x for x, key in hooks.first_keys(hooks.module_keys(model)).items()}
        self.modules[""] = model
        # Its whole-number attributes, by path.
        self.sizes: dict[str, int] = {}
        self.runs: list[Run] = []
        self._own = {id(x): name for name, x in reversed(self.tensors.items()) if is_ordinary(x)}
        tracer = self._record(examples)
        for run in self.runs:
            self._follow(run)
        self.found.equations += map(_equation, self._of_these_runs(tracer.conditions))
        self._know_dimensions()
        self._mind_what_did_not_run()
        self.found.equations[:0] = stock.equations(model, self.found.stored, self.sizes)
        self.found.channels.settle()

    def _record(self, examples: Sequence[Arguments]) -> SizeTracer:
        twin, tracer = attributes.sharing(self.model), SizeTracer([])

        def traced(path: str, value: Any) -> Any:
            if not attributes.is_count(value):
                return value
            self.sizes[path] = int(value)
            return tracer.size(int(value), Attribute(path))

        attributes.rewrite(twin, traced)
        switches = any(type(x).train is not nn.Module.train for x in twin.modules())
        for arguments in examples:
            with in_mode(twin, training=False):
                self.runs.append(Run(recorded(twin, arguments, tracer), arguments, False))
            # PyTorch's own layers have the same channels in both modes.
            if switches or "training" in self.runs[-1].program.names_read:
                # A detector wants targets to train. Its layers for that then count as not run.
                with suppress(RecordingError), in_mode(twin, training=True):
                    self.runs.append(Run(recorded(twin, arguments, tracer), arguments, True))
        return tracer

    def _follow(self, run: Run) -> None:
        program = run.program
        results = [x for x in results_in(program.calls[-1].output) if isinstance(x, Value)]
        tracking = Tracking(self.found, self._own, rules.used_values(program.body, results))
        rules.follow(tracking, program.body)
        self.found.unchecked |= {x for op in run.ops for x in op.results} - tracking.used
        for axis in (axis for value in results for axis in tracking.axes(value)):
            self.found.channels.freeze(axis, RETURNED)
        self._tie_single_trips(run, tracking)

    def _tie_single_trips(self, run: Run, tracking: Tracking) -> None:
        """A loop that ran once does not show what it carries. It may be anything of one shape."""
        loops: dict[Any, list[Op]] = defaultdict(list)
        for op in run.ops:
            for loop in run.program.loops.over_steps(op.site):
                loops[loop].append(op)
        for ops in loops.values():
            if max(Counter((op.site, op.scope, op.name) for op in ops).values()) == 1:
                made = [value for op in ops for value in op.results]
                taken = {x for op in ops for x in op.reads if x.stored is None}.difference(made)
                for before in taken:
                    for after in (x for x in made if x.shape == before.shape):
                        tracking.broadcast(tracking.axes(before), tracking.axes(after))

    def _of_these_runs(self, conditions: list[Condition]) -> Iterator[Condition]:
        """A run that only filled a cache is dropped, as are a control-flow op's later trips."""
        bodies = {None, *(run.program.body for run in self.runs)}
        bodies.update(body for run in self.runs for op in run.ops for body in op.bodies)
        for condition in conditions:
            read = (x.value for x in leaves_of(condition.formula) if isinstance(x, Dimension))
            if all(value.body in bodies for value in read):
                yield condition

    def _know_dimensions(self) -> None:
        """Python may read the shape of a tensor that no op takes."""
        tracking = Tracking(self.found, self._own, set())
        for equation in self.found.equations:
            for leaf in (*leaves_of(equation.left), *leaves_of(equation.right)):
                if isinstance(leaf, Dimension):
                    tracking.axes(leaf.value)

    @cached_property
    def written(self) -> set[str]:
        """The names of the tensors that a run writes to."""
        writes = {storage for run in self.runs for op in run.ops for storage in op.writes}
        stored = (x for run in self.runs for x in run.program.stored if x.storage in writes)
        written = {id(value.stored) for value in stored}
        return {name for name, tensor in self.tensors.items() if id(tensor) in written}

    @cached_property
    def calls(self) -> dict[str, Call]:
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
        """The axes of all that a module's own Python handles."""
        values = self._seen_in.get(key, ())
        return list({id(x): x for value in values for x in self.found.axes.get(value, ())}.values())

    def caller(self, key: str) -> str:
        """The nearest module around `key` that ran."""
        key = key.rpartition(".")[0]
        key = f"self.{key}" if key == hooks.OUTPUT else key
        return key if not key or key in self._seen_in else self.caller(key)

    def _mind_what_did_not_run(self) -> None:
        """Weights that the examples never used may be used on other inputs."""
        channels, stored = self.found.channels, self.found.stored
        for key, module in self.modules.items():
            tensors = (*module.parameters(False), *module.buffers(False))
            idle = [x for x in tensors if id(x) not in stored and x.is_floating_point() and x.ndim]
            ran = key in self._seen_in
            reason = f"'{key}' has weights that the example does not use"
            if idle and not ran and any(isinstance(x, nn.Parameter) for x in idle):
                for axis in self.visible(self.caller(key)):
                    channels.freeze(axis, reason)
            for tensor in idle if ran else ():
                alike = [axis for axis in self.visible(key) if len(axis) in tensor.shape]
                widths = [axis for axis in alike if channels.free(axis).size]
                if widths and tensor.numel() == len(widths[0]) and id(tensor) in self._own:
                    # One number for each channel, as a mask token has.
                    width = channels.tie(*(x for x in widths if len(x) == tensor.numel()))
                    own = [width if n > 1 else channels.fixed(1) for n in tensor.shape]
                    stored[id(tensor)] = own
                else:
                    for axis in widths:
                        channels.freeze(axis, reason)
