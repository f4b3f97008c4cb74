"""Run the rest of a loop ahead as one kernel, and answer each of its calls from that.

Once a layer has been given two neighbouring slices of one tensor, and a cell its own last state,
the remaining slices are its likely inputs. Each call is checked to be the expected one, so a wrong
guess only costs time. The answers are tensors of their own, which the model may change in place.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.graph import modes, private, sites
from distill.graph.recording.tracker import is_ordinary
from distill.graph.speedups.deferred import Deferred
from distill.graph.speedups.selection import Thresholds

# The ops that can run ahead, by their names.
FUSIBLE_OPS = frozenset({"lstm_cell", "gru_cell", "linear", "embedding"})
# A loop may stop long before the end of what it slices, so this many steps are the first guess.
_FIRST_CHUNK = 128
_UNUSUAL_EMBEDDINGS = ("max_norm", "sparse", "scale_grad_by_freq")
# A layer's input: the tensor that it is a part of, its offset, and all else about it, which must
# be the same from step to step.
_Slice = tuple[Tensor | None, int, tuple[Any, ...]]


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _cell_states(
    steps: Tensor, outputs: Tensor, state: Sequence[Tensor], weights: Sequence[Any]
) -> Tensor:
    """An LSTM's cell state at each step but the last, which its kernel does not give."""
    before, width = torch.cat([state[0].unsqueeze(0), outputs[:-1]]), outputs.shape[-1]
    from_input, from_state = (
        functional.linear(
            source[:-1], weight[: 3 * width], bias if bias is None else bias[: 3 * width]
        )
        for source, weight, bias in ((steps, *weights[::2]), (before, *weights[1::2]))
    )
    input_gate, forget_gate, candidate = (from_input + from_state).chunk(3, -1)
    cell_states = [state[1]]
    for added, kept in zip(
        input_gate.sigmoid() * candidate.tanh(), forget_gate.sigmoid(), strict=True
    ):
        cell_states.append(torch.addcmul(added, kept, cell_states[-1]))
    return torch.stack(cell_states[1:])


def _split_steps(steps: Tensor) -> Sequence[Tensor]:
    """Each step as a tensor that autograd takes for no view, in the memory of `steps`."""
    return steps.flatten(0, 1).unsafe_split(steps.shape[1])


def _remaining_steps(first: Tensor, source: Tensor, stride: int, max_steps: int) -> Tensor | None:
    """A copy of `first` and the slices after it, along the axis of `source` with this stride."""
    sizes = (
        n for n, step in zip(source.shape, source.stride(), strict=True) if step == abs(stride)
    )
    size = max(sizes, default=0)
    if not size or source.dtype != first.dtype or source.requires_grad != first.requires_grad:
        return None
    index = (first.storage_offset() - source.storage_offset()) // abs(stride) % size
    count = min(size - index if stride > 0 else index + 1, max_steps)
    start = first.storage_offset() + min(stride * (count - 1), 0)
    extent = sum((n - 1) * step for n, step in zip(first.shape, first.stride(), strict=True))
    reach = start + abs(stride) * (count - 1) + extent
    if count < Thresholds.steps or reach >= source.untyped_storage().nbytes() // source.itemsize:
        return None
    steps = source.as_strided((count, *first.shape), (abs(stride), *first.stride()), start)
    return steps.clone(memory_format=torch.contiguous_format) if stride > 0 else steps.flip(0)


def can_run_ahead(kind: str, weight: Tensor) -> bool:
    """Whether a layer of this kind may run ahead on its device, in the present modes."""
    if private.is_any_autocast_on():
        return False
    if weight.is_cpu:
        return True
    # cuDNN's TF32 is coarser than what a cell computes in.
    coarse = weight.is_cuda and "cell" in kind and torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
    # Indices, and steps that a gradient passes, must be looked at, which would wait for the device.
    return not (coarse or weight.is_meta or kind == "embedding" or torch.is_grad_enabled())


def _is_harmless(kind: str, steps: Tensor, weights: Sequence[Any]) -> bool:
    """Whether steps that are never asked for can neither fail nor spoil a gradient with NaN."""
    if not steps.numel():
        return False
    if kind == "embedding":
        return bool((steps.min() >= 0) & (steps.max() < len(weights[0])))
    return not torch.is_grad_enabled() or math.isfinite(steps.detach().sum())


def _is_inference(tensor: Tensor) -> bool:
    """Whether a tensor, or what is made from it now, has no version counter."""
    return tensor.is_inference() or torch.is_inference_mode_enabled()


class SliceSources:
    """A record of the larger tensors that one run's slices were taken from."""

    def __init__(self, starts_early: bool) -> None:
        # By the id of the first of a row of slices: that slice, and the distance to the next.
        self.firsts: dict[int, tuple[Tensor, int]] = {}
        self._starts_early = starts_early
        # By a slice's id: the slice, its gradient's node when it was made, and its source.
        self._sources: dict[int, tuple[Tensor, Any, Tensor]] = {}
        # Inputs and states that the gradient does not pass through, though by hand it would.
        self.bypassed: dict[int, weakref.ref[Tensor]] = {}

    def note(self, source: Tensor, slices: Sequence[Tensor]) -> None:
        for part in slices:
            self._sources[id(part)] = part, part.grad_fn, source

    def note_row(self, slices: Sequence[Tensor]) -> None:
        """Note all the slices of a tensor in order, which a cell is then expected to follow."""
        if self._starts_early and len(slices) > 1 and is_ordinary(first := slices[0]):
            self.firsts[id(first)] = first, int(slices[1].storage_offset() - first.storage_offset())

    def source_of(self, part: Tensor) -> Tensor | None:
        """The tensor that `part` is a part of, and that its gradient goes straight to."""
        _, node, source = self._sources.get(id(part), (None, None, None))
        if source is not None:
            return source if part.grad_fn is node else None
        return None if part.requires_grad else private.view_base(part)


class _CellStates:
    """An LSTM's cell states over some fused steps, computed when one is first read."""

    def __init__(self, make: Callable[[], Tensor], storages: set[int]) -> None:
        """`make` computes them all. Their storage is then added to `storages`."""
        self._make, self._storages = make, storages
        self._parts: Sequence[Tensor] | None = None

    def part(self, step: int) -> Tensor:
        if self._parts is None:
            cell_states = self._make()
            self._storages.add(storage_of(cell_states))
            self._parts = _split_steps(cell_states)
        return self._parts[step]


class _FusedLayer:
    """One looped layer in one run: its last call, and the results that it has computed ahead."""

    def __init__(
        self, slices: SliceSources, kind: str, weights: Sequence[Any], defers: bool
    ) -> None:
        self._slices, self._kind, self.weights, self._defers = slices, kind, weights, defers
        self._tensors = [weight for weight in weights if isinstance(weight, Tensor)]
        self._last: _Slice = None, 0, ()
        # The state that it last gave, and the versions that this and the weights then had.
        self._state: Sequence[Tensor] = ()
        self._watched: list[Tensor] = []
        self._versions: list[int] = []
        self._results: list[Any] = []
        self._stride, self._chunk = 0, _FIRST_CHUNK
        # The storages that the waiting answers depend on, or lie in.
        self.storages: set[int] = set()
        self._deferred: list[weakref.ref[_CellStates]] = []
        if not all(is_ordinary(x) and not x.is_inference() for x in self._tensors):
            self.stop()

    def stop(self) -> None:
        self._results, self._chunk = [], 0

    def settle(self) -> None:
        """Stop, and compute the cell states that are still held, before the weights change."""
        self.stop()
        self._state, self._watched = (), []
        for cell_states in filter(None, (reference() for reference in self._deferred)):
            cell_states.part(0)
        self._deferred.clear()

    def _place(self, step: Tensor, state: Sequence[Tensor]) -> tuple[_Slice, int]:
        """An input as a slice, and its distance from the last; 0 unless the call continues that."""
        source, offset = self._slices.source_of(step), int(step.storage_offset())
        version = private.version(step)
        kind = (
            step.shape,
            step.stride(),
            step.dtype,
            step.requires_grad,
            torch.is_grad_enabled(),
            version,
        )
        last_source, last_offset, last_kind = self._last
        continues = (
            source is last_source is not None
            and kind == last_kind
            and all(map(is_, state, self._state))
            and private.versions(self._watched) == self._versions
            and not private.is_any_autocast_on()
        )
        return (source, offset, kind), offset - last_offset if continues else 0

    def _fits(self, step: Tensor, state: Sequence[Tensor]) -> bool:
        """Whether a cell would take these operands. The loop's kernel does not check them all."""
        if step.ndim != 2 or len(state) != {"lstm_cell": 2, "gru_cell": 1}.get(self._kind):
            return False
        width = state[0].shape[-1]
        gates = (2 + len(state)) * width
        shapes = [*[(len(step), width)] * len(state), (gates, step.shape[1]), (gates, width)]
        expected = zip([*state, *self._tensors], [*shapes, (gates,), (gates,)], strict=False)
        return all(
            (tensor.shape, tensor.dtype, tensor.device) == (shape, step.dtype, step.device)
            for tensor, shape in expected
        )

    def _take_result(self, step: Tensor, state: Sequence[Tensor]) -> Any:
        if state or step.requires_grad:
            for part in (step, *state):
                self._slices.bypassed[id(part)] = weakref.ref(part)
        return self._results.pop()

    def call(self, step: Tensor, state: Sequence[Tensor]) -> Any:
        """This call's result if it was computed ahead, or None. Call `note_result` either way."""
        self._last, stride = self._place(step, state)
        if not self._state and id(step) in self._slices.firsts and self._fits(step, state):
            stride = self._slices.firsts[id(step)][1]
        if self._results and stride != self._stride:
            self.stop()
        elif stride and (source := self._last[0]) is not None and not self._results:
            self._look_ahead(step, source, stride, state)
        return self._take_result(step, state) if self._results else None

    def waiting_result(self, step: Tensor, state: Sequence[Tensor]) -> Any:
        """This call's result if that is waiting. If not, it gives None and changes nothing."""
        if not self._results or len(state) != len(self._state):
            return None
        place, stride = self._place(step, state)
        if stride != self._stride:
            return None
        self._last, result = place, self._take_result(step, state)
        self.note_result(result)
        return result

    def note_result(self, result: Any) -> None:
        """Note a call's result, which a cell is expected to take back as its next state."""
        self._state = result if self._kind == "lstm_cell" else (result,)
        self._watched = [x for x in self._state if type(x) is Tensor] + self._tensors
        self._versions = private.versions(self._watched)

    def has(self, weights: Sequence[Any]) -> bool:
        return len(weights) == len(self.weights) and all(map(is_, weights, self.weights))

    @property
    def is_stopped(self) -> bool:
        return not self._chunk

    def _look_ahead(
        self, step: Tensor, source: Tensor, stride: int, state: Sequence[Tensor]
    ) -> None:
        usable = all(map(is_ordinary, state)) and self._tensors[0].ndim == 2
        usable = usable and can_run_ahead(self._kind, self._tensors[0])
        usable = usable and (not state or step.ndim == 2) and not sites.is_checkpointed()
        steps = _remaining_steps(step, source, stride, self._chunk) if usable else None
        if steps is None or not _is_harmless(self._kind, steps, self.weights):
            self.stop()
            return
        self.storages.update(map(storage_of, [source, *self._tensors]))
        self._results = self._run(steps, [part.clone() for part in state])[::-1]
        self._stride, self._chunk = stride, 2 * self._chunk

    def _handed_out(self, steps: Tensor) -> Sequence[Tensor]:
        parts = _split_steps(steps)
        self.storages.add(storage_of(steps))
        self._slices.note(steps, parts)
        self._slices.note_row(parts)
        return parts

    def _run(self, steps: Tensor, state: Sequence[Tensor]) -> list[Any]:
        """Run the layer on all the steps. Returns the result of each call."""
        if self._kind in ("linear", "embedding"):
            return list(self._handed_out(getattr(functional, self._kind)(steps, *self.weights)))
        has_bias = len(self._tensors) > 2
        # By position, as function modes expect: one layer, no dropout, one direction, steps first.
        settings = self._tensors, has_bias, 1, 0.0, torch.is_grad_enabled(), False, False
        start = [part.unsqueeze(0) for part in state]
        # cuDNN warns that it has to gather the weights.
        with warnings.catch_warnings(action="ignore") if steps.is_cuda else nullcontext():
            if self._kind == "gru_cell":
                outputs = torch.gru(steps, start[0], *settings)[0]
            else:
                outputs, _, last = torch.lstm(steps, start, *settings)
        # A copy, since the kernel needs its outputs for the backward pass.
        states = self._handed_out(outputs.clone(memory_format=torch.contiguous_format))
        if self._kind == "gru_cell":
            return list(states)
        cell_states = [*self._cell_states(steps, outputs, state), last[0].clone()]
        return list(zip(states, cell_states, strict=True))

    def _cell_states(self, steps: Tensor, outputs: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """An LSTM's cell states, deferred where they can be, since most loops never read them."""
        context = modes.Context(gradients=outputs.requires_grad, autocast=())
        make = partial(modes.run_within, context, _cell_states, steps, outputs, state, self.weights)
        cell_states, places = _CellStates(make, self.storages), range(len(steps) - 1)
        if (outputs.requires_grad and not self._defers) or not private.has_wrapper_tensors():
            return list(map(cell_states.part, places))
        self._deferred.append(weakref.ref(cell_states))
        like = partial(Deferred.like, outputs.shape[1:], outputs.dtype, outputs)
        return [like(outputs.requires_grad, partial(cell_states.part, step)) for step in places]


class LoopFuser:
    """Computes the remaining steps of a run's looped layers in one kernel each.

    It does not see a write through `.data`. Its user either rules those out, or reports them.
    """

    def __init__(self, defers: bool = True, starts_early: bool = False) -> None:
        """`defers` says that all the model's code can take a `Deferred` with a gradient.

        With `starts_early`, a cell runs ahead from the first of a row of slices.
        """
        self._layers: dict[int, _FusedLayer] = {}
        self.slices, self._defers = SliceSources(starts_early), defers
        self._is_stopped = False

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        """Drop the answers that would not be right after a write to these."""
        storages = {storage_of(tensor) for tensor in tensors if is_ordinary(tensor)}
        for layer in self._layers.values():
            if not storages.isdisjoint(layer.storages):
                layer.settle()

    def stop(self) -> None:
        """Run step by step from here on."""
        self._is_stopped = True
        for layer in self._layers.values():
            layer.settle()

    def op(self, kind: str, target: Any, step: Any, *rest: Any, **options: Any) -> Any:
        """Return `target(step, *rest, **options)`, for an op of one of the `FUSIBLE_OPS`."""
        state: Sequence[Tensor] = ()
        if kind == "embedding":
            weights = (rest[0], options.get("padding_idx"))
            is_usual = len(rest) == 1 and not any(map(options.get, _UNUSUAL_EMBEDDINGS))
        elif kind == "linear":
            weights, is_usual = rest, not options
        else:
            weights, is_usual = rest[1:], not options and len(rest) == 5
            state = rest[0] if kind == "lstm_cell" else rest[:1]
        layer = self._layer(kind, weights) if is_usual and not self._is_stopped else None
        if layer is None or not is_ordinary(step) or not step.ndim or _is_inference(step):
            return target(step, *rest, **options)
        ready = layer.call(step, state)
        result = target(step, *rest, **options) if ready is None else ready
        layer.note_result(result)
        return result

    def waiting_result(self, weights: Sequence[Any], step: Any, state: Sequence[Any]) -> Any:
        """What `op` would give for a cell, if that is computed already. Otherwise None."""
        layer = self._layers.get(id(weights[0]))
        if layer is None or not layer.has(weights) or type(step) is not Tensor:
            return None
        return (
            layer.waiting_result(step, state)
            if is_ordinary(step) and not _is_inference(step)
            else None
        )

    def _layer(self, kind: str, weights: Sequence[Any]) -> _FusedLayer | None:
        layer = self._layers.get(id(weights[0]))
        if layer is None:
            layer = _FusedLayer(self.slices, kind, weights, self._defers)
            self._layers[id(weights[0])] = layer
        return layer if layer.has(weights) and not layer.is_stopped else None
