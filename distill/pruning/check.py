"""Check a pruned model by value, against the original with the removed channels masked.

Masked means that no layer reads them, and that norms and means leave them out. Both models run
their own Python. Every module's output is compared, since a fault may fade before the last.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distill import trees
from distill.arguments import Arguments
from distill.graph import (
    Interception,
    Op,
    Size,
    Value,
    cast_copy,
    copied_inputs,
    runnable_copy,
    values_in,
)
from distill.pruning.analysis import results_in
from distill.pruning.indices import selected, spread
from distill.pruning.removal import Removal
from distill.pruning.runs import RecordedRun, probing

# Against the largest entry. Rounding stays far below this, or else the check is made in float64.
TOLERANCE = 1e-4
# For a model whose code refuses float64: in float32, and in half precision.
_SINGLE_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_SAMPLED = 2048
# What a model fails with when its sizes do not fit.
MISFITS = (RuntimeError, ValueError, AssertionError, IndexError, TypeError, KeyError)

# Each module's key and turn, with the shapes and some entries of what it returned.
Trace = dict[tuple[str, int], list[tuple[torch.Size, Tensor] | None]]


class Mismatch(NamedTuple):
    """Where and how a pruned model differs from the masked original."""

    # The module in which it showed.
    key: str
    what: str


def paired(recorded: Any, live: Any, change: Callable[[Any, Any], Any]) -> Any:
    """An op's live arguments, each replaced by `change` of its recorded value and itself."""
    if isinstance(live, tuple | list) and isinstance(recorded, tuple | list):
        pairs = zip(recorded, live, strict=False)
        return type(live)([paired(*pair, change) for pair in pairs])
    if isinstance(live, dict) and isinstance(recorded, dict):
        return {key: paired(recorded.get(key), x, change) for key, x in live.items()}
    return change(recorded, live)


class _Masking:
    """Runs an op of the original as if the removed channels were not there."""

    def __init__(self, removal: Removal) -> None:
        self._removal, self._facts = removal, removal.analysis.facts

    def __call__(
        self, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        removal, summed = self._removal, self._facts.masked.get(op, [])

        def masked(value: Any, live: Any) -> Any:
            for axis in {axis for operand, axis in summed if operand is value}:
                if (kept := removal.kept_in(value).get(axis)) is not None:
                    gone = sorted(set(range(value.shape[axis])).difference(kept))
                    live = live.index_fill(axis, torch.tensor(gone, device=live.device), 0)
            return live

        def narrowed(value: Any, live: Any) -> Any:
            if isinstance(value, Size):
                return removal.number(value.formula)
            return selected(live, removal.kept_in(value)) if isinstance(value, Value) else live

        narrows = op in self._facts.narrowed
        args, kwargs = paired((op.args, op.kwargs), (args, kwargs), narrowed if narrows else masked)
        result, values = function(*args, **kwargs), iter(op.results)
        if not narrows:
            return result
        return trees.map_tensors(
            lambda x: spread(x, removal.kept_in(value := next(values)), value.shape), result
        )


def sample(tensor: Tensor) -> tuple[torch.Size, Tensor] | None:
    """A tensor's shape and some of its entries. None if it is sparse, nested or complex."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
        return None
    places = torch.arange(min(tensor.numel(), _SAMPLED)) * 1_000_003 % max(tensor.numel(), 1)
    return tensor.shape, tensor.take(places.to(tensor.device)).cpu().double()


def trace_of(output: Any) -> Trace:
    """The trace of a model's output alone."""
    return {("", 0): list(map(sample, trees.tensors_in(results_in(output))))}


def first_difference(
    expected: Trace, actual: Trace, tolerance: float, floor: float = 0
) -> Mismatch | None:
    """The first module whose outputs differ by over `tolerance` of their scale, plus `floor`."""
    for (key, turn), expected_samples in expected.items():
        actual_samples = actual.get((key, turn), [])
        if len(expected_samples) != len(actual_samples):
            return Mismatch(key, "it does not give the same tensors")
        for one, other in zip(expected_samples, actual_samples, strict=True):
            if one is None or other is None:
                continue
            (shape, entries), (other_shape, other_entries) = one, other
            if shape != other_shape:
                return Mismatch(key, f"it gives {list(other_shape)} in place of {list(shape)}")
            # Masks are written as the most negative number, and are no measure of scale.
            sizes = entries.abs().nan_to_num(0, 0)
            scale = max(sizes[sizes < 1e30].tolist(), default=0)
            slack = tolerance * scale + floor
            if not torch.allclose(other_entries, entries, tolerance, slack, equal_nan=True):
                return Mismatch(key, "it gives other values")
    return None


def _first_failure(
    traces: list[tuple[Trace, Trace]], tolerance: float, floor: float = 0
) -> Mismatch | None:
    return next(filter(None, (first_difference(*pair, tolerance, floor) for pair in traces)), None)


@contextmanager
def _default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class StudentCheck:
    """Compares a student with the masked original, on the runs of one analysis.

    A run in train mode that adds no op is left out.
    """

    def __init__(self, removal: Removal, student: nn.Module) -> None:
        self._removal, self._student = removal, student
        analysis = removal.analysis
        runs, self._facts = analysis.runs, analysis.facts
        seen = set().union(*(run.places for run in runs if not run.training))
        self._runs = [run for run in runs if not (run.training and run.places <= seen)]

    def _trace(
        self,
        model: nn.Module,
        run: RecordedRun,
        arguments: Arguments,
        interception: Interception,
        masked: bool,
    ) -> Trace:
        recorded: dict[str, list[list[Value]]] = defaultdict(list)
        for call in run.program.calls:
            if call.module is not None and not call.speculative:
                recorded[call.key].append(values_in(results_in(call.output)))
        trace, turns = Trace(), Counter[str]()

        def observe(key: str, output: Any) -> None:
            tensors = trees.tensors_in(results_in(output))
            values = recorded[key][turns[key] % len(recorded[key])] if recorded[key] else []
            trace[key, turns[key]] = [
                sample(selected(tensor, self._removal.kept_in(value)) if masked else tensor)
                for value, tensor in zip(values, tensors, strict=False)
                if value in self._facts.axes and value not in self._facts.unchecked
            ]
            turns[key] += 1

        with probing(model, run.training):
            output = interception.run(model, arguments, observe)
        return trace | trace_of(output)

    def _traces(self, dtype: torch.dtype | None) -> list[tuple[Trace, Trace]] | Mismatch:
        facts, traces = self._facts, []
        models = self._removal.analysis.model, self._student
        original, student = (
            runnable_copy(model, self._removal.analysis.written, dtype) for model in models
        )
        for run in self._runs:
            names = {op.name for op in run.ops if op in facts.masked or op in facts.narrowed}
            ops = (op for op in run.ops if op.name in names)
            masking = Interception(ops, _Masking(self._removal), run.seed)
            arguments = copied_inputs(run.arguments, lambda x: cast_copy(x, dtype))
            pair = []
            for model, interception in (
                (original, masking),
                (student, Interception(seed=run.seed)),
            ):
                masked = model is original
                try:
                    with _default_dtype(dtype):
                        pair.append(self._trace(model, run, arguments, interception, masked))
                except MISFITS as error:
                    cause = f"{type(error).__name__}: {error}".splitlines()[0]
                    return Mismatch(interception.scopes[-1], f"it fails with {cause}")
            traces.append((pair[0], pair[1]))
        return traces

    def failure(self) -> Mismatch | None:
        """The first mismatch, if any. One that may be rounding is tried again in a wider dtype."""
        if isinstance(traces := self._traces(None), Mismatch):
            return traces
        if _first_failure(traces, TOLERANCE) is None:
            return None
        if not isinstance(wide := self._traces(torch.float64), Mismatch):
            return _first_failure(wide, TOLERANCE, floor=math.ulp(1e6))
        weights = (x for x in self._student.parameters() if x.is_floating_point())
        if any(weight.dtype.itemsize < 4 for weight in weights):
            if isinstance(wide := self._traces(torch.float32), Mismatch):
                return _first_failure(traces, _HALF_TOLERANCE)
            traces = wide
        return _first_failure(traces, _SINGLE_TOLERANCE)
