"""Run the rest of a loop ahead as one kernel, and answer each of its calls from that.

Once a layer has been given two neighbouring slices of one tensor, and a cell its own last state,
the remaining slices are its likely inputs. Each call is checked to be the expected one, so a wrong
guess only costs time. The answers are tensors of their own, which the model may change in place.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distill.graph import modes, private, sites
from distill.graph.faster.deferred import Deferred
from distill.graph.faster.speedups import Thresholds
from distill.graph.recording.tracker import is_ordinary

# The ops that can run ahead, by their names.
KINDS = frozenset({"lstm_cell", "gru_cell", "linear", "embedding"})
# A loop may stop long before the end of what it slices, so this many steps are the first guess.
_FIRST_STRETCH = 128


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _memories(steps: Tensor, outputs: Tensor, state: Sequence[Tensor], weights: Any) -> Tensor:
    """An LSTM's memory at each step but the last, which its kernel does not give."""
    before, width = torch.cat([state[0].unsqueeze(0), outputs[:-1]]), outputs.shape[-1]
    from_input, from_state = (
        functional.linear(
            given[:-1], weight[: 3 * width], bias if bias is None else bias[: 3 * width]
        )
        for given, weight, bias in ((steps, *weights[::2]), (before, *weights[1::2]))
    )
    let_in, keep, new = (from_input + from_state).chunk(3, -1)
    memories = [state[1]]
    for added, kept in zip(let_in.sigmoid() * new.tanh(), keep.sigmoid(), strict=True):
        memories.append(torch.addcmul(added, kept, memories[-1]))
    return torch.stack(memories[1:])


def _apart(steps: Tensor) -> Sequence[Tensor]:
    """Each step as a tensor that autograd takes for no view, in the memory of `steps`."""
    return steps.flatten(0, 1).unsafe_split(steps.shape[1])


class _Slice(NamedTuple):
    """A layer's input, as a part of a larger tensor."""

    source: Tensor | None
    offset: int
    # All else about it, which must be the same from step to step.
    kind: tuple[Any, ...]

    def distance_from(self, other: "_Slice") -> int:
        is_alike = (
            self.source is not None and self.source is other.source and self.kind == other.kind
        )
        return self.offset - other.offset if is_alike else 0


def _rest(x: Tensor, source: Tensor, stride: int, most: int) -> Tensor | None:
    """A copy of `x` and the slices after it, along the axis of `source` that has this stride."""
    sizes = (
        n for n, step in zip(source.shape, source.stride(), strict=True) if step == abs(stride)
    )
    size = max(sizes, default=0)
    if not size or source.dtype != x.dtype or source.requires_grad != x.requires_grad:
        return None
    index = (x.storage_offset() - source.storage_offset()) // abs(stride) % size
    count = min(size - index if stride > 0 else index + 1, most)
    start = x.storage_offset() + min(stride * (count - 1), 0)
    extent = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    reach = start + abs(stride) * (count - 1) + extent
    if count < Thresholds.steps or reach >= source.untyped_storage().nbytes() // source.itemsize:
        return None
    steps = source.as_strided((count, *x.shape), (abs(stride), *x.stride()), start)
    return steps.clone(memory_format=torch.contiguous_format) if stride > 0 else steps.flip(0)


def _is_harmless(kind: str, steps: Tensor, weights: Sequence[Any]) -> bool:
    """A step that is never asked for must not fail, nor spoil a gradient with its NaN."""
    if steps.is_meta or not steps.numel():
        return False
    if kind == "embedding":
        return bool((steps.min() >= 0) & (steps.max() < len(weights[0])))
    # cuDNN's TF32 is coarser than what a cell computes in.
    coarse = steps.is_cuda and "cell" in kind and torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return not coarse and bool(steps.detach().sum().isfinite())


def _stamp(tensors: Sequence[Any]) -> list[Any]:
    """What changes when one of them is written by an op, or gets another gradient."""
    plain = (x for x in tensors if isinstance(x, Tensor) and not isinstance(x, Deferred))
    return [(private.version(x), x.requires_grad) for x in plain]


class Slices:
    """The parts of larger tensors that one run has made."""

    def __init__(self) -> None:
        # By a slice's id: the slice, its gradient's node when it was made, and its source.
        self._sources: dict[int, tuple[Tensor, Any, Tensor]] = {}
        # Inputs and states that the gradient does not pass through, though by hand it would.
        self.bypassed: list[Tensor] = []

    def note(self, source: Tensor, slices: Sequence[Tensor]) -> None:
        self._sources |= {id(x): (x, x.grad_fn, source) for x in slices}

    def source_of(self, x: Tensor) -> Tensor | None:
        """The tensor that `x` is a part of, and that its gradient goes straight to."""
        _, node, source = self._sources.get(id(x), (None, None, None))
        if source is not None:
            return source if x.grad_fn is node else None
        return None if x.requires_grad else private.view_base(x)


class _Track:
    """One layer in one run."""

    def __init__(self, slices: Slices, kind: str, weights: Sequence[Any]) -> None:
        self._slices, self._kind, self.weights = slices, kind, weights
        self._last: _Slice | None = None
        # The state that it last gave, and how that and the weights then were.
        self._state: Sequence[Tensor] = ()
        self._stamp: list[Any] = []
        self._answers: list[Any] = []
        self._stride, self._stretch = 0, _FIRST_STRETCH
        # The storages that the waiting answers depend on, or lie in.
        self.storages: set[int] = set()

    def stop(self) -> None:
        self._answers, self._stretch, self.storages = [], 0, set()

    def call(self, x: Tensor, state: Sequence[Tensor], plain: Callable[[], Any]) -> Any:
        if not (self._stretch or self._answers):
            return plain()
        facts = x.shape, x.stride(), x.dtype, x.requires_grad, torch.is_grad_enabled()
        source = self._slices.source_of(x)
        now = _Slice(source, int(x.storage_offset()), (*facts, *_stamp([source])))
        goes_on = (
            self._last is not None
            and all(map(is_, state, self._state))
            and _stamp([*state, *self.weights]) == self._stamp
            and not torch.is_autocast_enabled(x.device.type)
        )
        stride = now.distance_from(self._last) if goes_on and self._last else 0
        if self._answers and stride != self._stride:
            self.stop()
        elif stride and source is not None and not self._answers:
            self._look_ahead(x, source, stride, state)
        if self._answers:
            self._slices.bypassed += [x, *state]
        result = self._answers.pop() if self._answers else plain()
        self._last = now
        self._state = () if not state else result if self._kind == "lstm_cell" else (result,)
        self._stamp = _stamp([*self._state, *self.weights])
        return result

    def _look_ahead(self, x: Tensor, source: Tensor, stride: int, state: Sequence[Tensor]) -> None:
        weights = [weight for weight in self.weights if isinstance(weight, Tensor)]
        usable = all(map(is_ordinary, [*weights, *state])) and weights[0].ndim == 2
        usable = usable and not modes.autocast_state() and not sites.is_checkpointed()
        steps = _rest(x, source, stride, self._stretch) if usable else None
        if steps is None or not _is_harmless(self._kind, steps, self.weights):
            self.stop()
            return
        self.storages = set(map(storage_of, [source, *weights]))
        self._answers = self._run(steps, [part.clone() for part in state], weights)[::-1]
        self._stride, self._stretch = stride, 2 * self._stretch

    def _handed_out(self, steps: Tensor) -> Sequence[Tensor]:
        parts = _apart(steps)
        self.storages.add(storage_of(steps))
        self._slices.note(steps, parts)
        return parts

    def _run(self, steps: Tensor, state: Sequence[Tensor], weights: list[Tensor]) -> list[Any]:
        """What each call returns."""
        if self._kind in ("linear", "embedding"):
            return list(self._handed_out(getattr(functional, self._kind)(steps, *self.weights)))
        settings = weights, len(weights) > 2, 1, 0.0, torch.is_grad_enabled(), False, False
        start = [part.unsqueeze(0) for part in state]
        with warnings.catch_warnings(action="ignore"):  # cuDNN's, that it has to gather the weights
            if self._kind == "gru_cell":
                outputs = torch.gru(steps, start[0], *settings)[0]
            else:
                outputs, _, last = torch.lstm(steps, start, *settings)
        # A copy, since the kernel needs its outputs for the backward pass.
        states = self._handed_out(outputs.clone(memory_format=torch.contiguous_format))
        if self._kind == "gru_cell":
            return list(states)
        memories = [*self._memories(steps, outputs, state), last[0].clone()]
        return list(zip(states, memories, strict=True))

    def _memories(
        self, steps: Tensor, outputs: Tensor, state: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Most loops only hand them on. Without gradients, they can wait until they are read."""
        if outputs.requires_grad or not private.has_wrapper_tensors():
            return self._handed_out(_memories(steps, outputs, state, self.weights))
        weights = [x if x is None else x.detach().clone() for x in self.weights]
        storages = self.storages

        @cache
        def every() -> Sequence[Tensor]:
            memories = modes.run_within(
                modes.Context(None, ()), _memories, steps, outputs, state, weights
            )
            storages.add(storage_of(memories))
            return _apart(memories)

        return [
            Deferred.like(outputs.shape[1:], outputs.dtype, outputs, False, lambda k=k: every()[k])
            for k in range(len(steps) - 1)
        ]


class LoopFuser:
    """Computes the remaining steps of a run's looped layers in one kernel each.

    It does not see a write through `.data`. Its user either rules those out, or reports them.
    """

    def __init__(self) -> None:
        self._tracks: dict[int, _Track] = {}
        self.slices = Slices()
        self._is_stopped = False

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        """Drop the answers that would not be right after a write to these."""
        storages = {storage_of(tensor) for tensor in tensors if is_ordinary(tensor)}
        for track in self._tracks.values():
            if not storages.isdisjoint(track.storages):
                track.stop()

    def stop(self) -> None:
        """Run step by step from here on."""
        self._is_stopped = True

    def op(self, kind: str, target: Any, x: Any, *rest: Any, **options: Any) -> Any:
        """In place of `target(x, *rest, **options)`, an op of one of the `KINDS`."""

        def plain() -> Any:
            return target(x, *rest, **options)

        if kind == "embedding":
            weights = (rest[0], options.get("padding_idx"))
            is_usual = len(rest) == 1 and not any(
                map(options.get, ("max_norm", "sparse", "scale_grad_by_freq"))
            )
            state: Sequence[Tensor] = ()
        elif kind == "linear":
            weights, state, is_usual = rest, (), not options
        else:
            weights, is_usual = rest[1:], not options and len(rest) == 5
            state = rest[0] if kind == "lstm_cell" else rest[:1]
        if self._is_stopped or not is_usual or not is_ordinary(x) or not x.ndim or x.is_inference():
            return plain()
        track = self._tracks.get(id(weights[0]))
        if track is None:
            track = self._tracks[id(weights[0])] = _Track(self.slices, kind, weights)
        is_same = len(weights) == len(track.weights) and all(map(is_, weights, track.weights))
        return track.call(x, state, plain) if is_same else plain()
