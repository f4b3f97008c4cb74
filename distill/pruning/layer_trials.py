"""Measure how much a model's outputs change when some of its layers are skipped."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill import trees
from distill.arguments import Arguments
from distill.batch import main_output
from distill.errors import InputError
from distill.graph import (
    Interception,
    Mark,
    Op,
    Program,
    Value,
    after_call,
    before_call,
    first_input,
    reads_a_size,
    values_in,
)
from distill.pruning.analysis import results_in
from distill.pruning.check import MISFITS, first_difference, trace_of

# Of a larger vocabulary, only this many classes are compared: the whole model's likeliest.
_CLASSES = 2048


def _with_first(output: Any, tensor: Tensor) -> Any:
    """A layer's output with `tensor` in place of its first."""
    first = trees.tensors_in(output)[0]
    return trees.map_tensors(lambda x: tensor if x is first else x, output, 0)


def _pass_through(stack: ExitStack, layer: nn.Module) -> None:
    """Replace the first tensor that `layer` gives by the first that it took."""
    taken: list[Tensor] = []
    before_call(stack, layer, lambda x: taken.append(trees.tensors_in(x)[0].clone()))
    handle = layer.register_forward_hook(lambda _, __, output: _with_first(output, taken.pop()))
    stack.callback(handle.remove)


def run_without(model: nn.Module, layers: Iterable[nn.Module], arguments: Arguments) -> Any:
    """The model's output where these layers hand on their inputs. They still run."""
    with ExitStack() as stack:
        for layer in layers:
            _pass_through(stack, layer)
        return Interception().run(model, arguments)


def _logits_in(output: Any) -> Tensor | None:
    """The main output if it has classes: it is named `logits`, or is a matrix returned bare."""
    try:
        main = main_output(output)
    except InputError:
        return None
    is_named = main is trees.pick(output, ["logits"])
    has_classes = main.ndim in (2, 3) if is_named else main is output and main.ndim == 2
    return main if has_classes and main.shape[-1] > 1 else None


def _compared(output: Any) -> list[Tensor]:
    """The logits; or without any, all floating-point results."""
    if (logits := _logits_in(output)) is not None:
        return [logits]
    return [x for x in trees.tensors_in(results_in(output)) if x.is_floating_point()]


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether the tensors are equal but for rounding, which differs with the size of a batch."""
    tolerance = max((math.sqrt(torch.finfo(x.dtype).eps) for x in expected), default=0)
    return first_difference(trace_of(expected), trace_of(actual), tolerance) is None


def _divergences(whole: Tensor, cut: Tensor) -> Tensor:
    """Each row's part of the mean KL divergence."""
    expected, actual = (x.flatten(0, -2).float().log_softmax(-1) for x in (whole, cut))
    terms = torch.where(expected.isneginf(), 0, expected.exp() * (expected - actual))
    return terms.sum(-1) / len(terms)


def _squared_errors(whole: Tensor, cut: Tensor | None) -> Tensor:
    """Each row's part of the relative squared error. A result of another shape is all error."""
    errors = whole.float() if cut is None or cut.shape != whole.shape else whole.float() - cut
    errors = errors.square() / whole.float().square().sum().clamp(min=1e-12)
    return errors.flatten(0, 1).sum(1) if errors.ndim == 3 else errors.sum().reshape(1)


def _are_isolated(layers: Collection[nn.Module], program: Program) -> bool:
    """Whether each layer's first output is all that the rest of the model gets from it."""
    makers: dict[Value, nn.Module] = {}
    running: nn.Module | None = None
    local: set[int] = set()
    for step in program.body.walk():
        if isinstance(step, Mark) and step.call.module in layers:
            running = step.call.module if step.side == "input" else None
            first_output = values_in(step.call.output)[0]
            makers.pop(first_output, None)
            local = {first_output.storage}
        elif isinstance(step, Op) and not reads_a_size(step.target):
            if any(makers.get(value, running) is not running for value in step.reads):
                return False
            if running is not None:
                if not step.writes <= local:
                    return False
                makers.update(dict.fromkeys(step.results, running))
                local |= {x.storage for x in step.results} - {x.storage for x in step.reads}
    return makers.keys().isdisjoint(values_in(results_in(program.calls[-1].output)))


def _vocabulary_head(program: Program) -> nn.Linear | None:
    """The last `nn.Linear`, if it has many classes and no later op looks any of them up."""
    for step in reversed(program.body.steps):
        if isinstance(step, Op) and not all(x.dtype.is_floating_point for x in step.reads):
            return None
        if isinstance(step, Mark) and type(head := step.call.module) is nn.Linear:
            return head if head.out_features > 2 * _CLASSES else None
    return None


@dataclass(eq=False)
class TrialBatch:
    """Some inputs, with what the whole model made of them."""

    arguments: Arguments
    expected: list[Tensor] = field(default_factory=list)
    has_logits: bool = False
    # The classes to which `expected` is narrowed, if it is.
    classes: Tensor | None = None
    # Each layer's latest output, with the earlier layers that were skipped then.
    outputs: dict[nn.Module, tuple[frozenset[nn.Module], Any]] = field(default_factory=dict)


def _cloned(output: Any) -> Any:
    return trees.map_tensors(Tensor.clone, output, 0)


def _halves(arguments: Arguments) -> list[Arguments]:
    """Each tensor cut in two along its first axis, if all have the same length there."""
    lengths = {len(x) if x.ndim else 0 for x in trees.tensors_in(arguments, 0)}
    if len(lengths) != 1 or (length := lengths.pop()) < 2:
        return [arguments]
    windows = slice(length // 2), slice(length // 2, None)
    return [trees.copy_tensors(arguments, itemgetter(window)) for window in windows]


class LayerTrials:
    """Runs a model's copy without some layers, and repeats no work that an earlier trial did.

    Where the recording shows that layers affect the rest only through their outputs, skipped
    layers do not run, nor do those before the first difference from an earlier trial. A head
    over a large vocabulary computes only its likeliest classes. Both shortcuts are compared with
    a plain run before they are used.

    Args:
        layers: Those that may be skipped, in the order in which they run.
        exact: Compare all classes, and keep batches whole.
    """

    def __init__(
        self,
        model: nn.Module,
        program: Program,
        layers: Sequence[nn.Module],
        batches: Sequence[Arguments],
        exact: bool,
    ) -> None:
        self._model, self._layers = model, list(layers)
        self._head = None if exact else _vocabulary_head(program)
        self._replays = _are_isolated(set(layers), program)
        self.batches = [TrialBatch(batch) for batch in batches] if exact else self._split(batches)
        self._keep_sound_shortcuts()

    def _split(self, batches: Sequence[Arguments]) -> list[TrialBatch]:
        """The batches in quarters, if their first axis proves to hold separate samples."""
        halves = [half for batch in batches for half in _halves(batch)]
        quarters = [TrialBatch(quarter) for half in halves for quarter in _halves(half)]
        pair = halves[0] if len(_halves(halves[0])) == 2 else batches[0]
        if len(_halves(pair)) == 2:
            with suppress(*MISFITS):
                together = _compared(run_without(self._model, (), pair))
                apart = [_compared(self._prepare(quarter)) for quarter in quarters[:2]]
                if _agree([torch.cat(parts) for parts in zip(*apart, strict=True)], together):
                    return quarters
        return [TrialBatch(batch) for batch in batches]

    def _prepare(self, batch: TrialBatch) -> Any:
        """Run the whole model on the batch, and return its output."""
        order: list[nn.Module] = []

        def keep(layer: nn.Module, output: Any) -> None:
            order.append(layer)
            batch.outputs[layer] = frozenset(), _cloned(output)

        with ExitStack() as stack:
            for layer in self._layers if self._replays else ():
                after_call(stack, layer, partial(keep, layer))
            output = run_without(self._model, (), batch.arguments)
        if order != self._layers:  # these inputs take another path than the example
            batch.outputs.clear()
        logits = _logits_in(output)
        batch.expected, batch.has_logits = _compared(output), logits is not None
        if logits is not None and self._head and logits.shape[-1] == self._head.out_features:
            mass = logits.flatten(0, -2).float().softmax(-1).sum(0)
            batch.classes = mass.topk(_CLASSES).indices
            batch.expected = [logits[..., batch.classes]]
        return output

    def _keep_sound_shortcuts(self) -> None:
        """Turn off each shortcut that does not give what a plain run gives."""
        batch, skipped = self.batches[0], {self._layers[len(self._layers) // 2]}
        if not batch.expected:
            self._prepare(batch)
        plain = run_without(self._model, skipped, batch.arguments)
        expected = self._narrowed(batch, plain)
        for head, replays in ((self._head, self._replays), (None, self._replays)):
            self._head, self._replays = head, replays
            with suppress(*MISFITS):
                if _agree(self._run(batch, skipped, skipped), expected):
                    return
        self._replays = False

    def _narrowed(self, batch: TrialBatch, output: Any) -> list[Tensor]:
        compared = _compared(output)
        return compared if batch.classes is None else [compared[0][..., batch.classes]]

    def _forwards(
        self, batch: TrialBatch, skipped: Collection[nn.Module], gone: Collection[nn.Module]
    ) -> Iterator[tuple[nn.Module, Any]]:
        """A `forward` for each layer that need not run, or whose output later trials can use."""

        def skip(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            taken = trees.tensors_in(first_input(layer, args, kwargs))[0]
            return _with_first(batch.outputs[layer][1], taken)

        def replay(layer: nn.Module, forward: Any, before: Any, /, *args: Any, **kw: Any) -> Any:
            if batch.outputs[layer][0] != before:
                batch.outputs[layer] = before, _cloned(forward(*args, **kw))
            return _cloned(batch.outputs[layer][1])

        before: frozenset[nn.Module] = frozenset()
        for layer in self._layers:
            if layer in skipped:
                yield layer, partial(skip, layer)
                before |= {layer}
            elif before.issubset(gone):
                yield layer, partial(replay, layer, layer.forward, before)

    def _run(
        self, batch: TrialBatch, skipped: Collection[nn.Module], gone: Collection[nn.Module]
    ) -> list[Tensor]:
        """The tensors to compare. It caches outputs up to the first skipped layer not `gone`."""
        replays = self._replays and bool(batch.outputs)
        forwards = dict(self._forwards(batch, skipped, gone)) if replays else {}
        if (head := self._head) is not None and batch.classes is not None:
            bias = None if head.bias is None else head.bias[batch.classes]
            weight = head.weight[batch.classes]
            forwards[head] = partial(functional.linear, weight=weight, bias=bias)
        with ExitStack() as stack:
            for module, forward in forwards.items():
                stack.callback(setattr, module, "forward", module.forward)
                module.forward = forward
            output = run_without(self._model, () if replays else skipped, batch.arguments)
        return _compared(output) if head in forwards else self._narrowed(batch, output)

    def harms(self, batch: TrialBatch, gone: Collection[nn.Module], layer: nn.Module) -> Tensor:
        """The change in each row of the outputs without `layer` and those `gone` before it.

        The rows add up to the KL divergence of logits, or else to a relative squared error.
        """
        if not batch.expected:
            self._prepare(batch)
        actual = self._run(batch, {*gone, layer}, gone)
        if batch.has_logits and actual[0].shape == batch.expected[0].shape:
            rows = [_divergences(batch.expected[0], actual[0])]
        else:
            pairs = zip_longest(batch.expected, actual[: len(batch.expected)])
            rows = [_squared_errors(*pair) for pair in pairs]
        if not rows:
            raise InputError(
                "Layers are chosen by the model's floating-point outputs, and it returns none. "
                "Give the positions to keep, or no batches."
            )
        return torch.cat([x.cpu() for x in rows]).double().nan_to_num(math.inf, math.inf)
