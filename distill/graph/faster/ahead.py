"""Run the rest of a loop ahead as one kernel, and answer each of its calls from that.

Once a layer has been given two neighbouring slices of one tensor, and a cell its own last state,
the remaining slices are its likely inputs. Each call is checked to be the expected one, so a wrong
guess only costs time.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.graph import hooks, modes, sites
from distill.graph.faster.deferred import Deferred
from distill.graph.faster.speedups import Thresholds
from distill.graph.program import Op, Program
from distill.graph.recording.tracker import is_ordinary

KINDS = {
    nn.LSTMCell: "lstm_cell",
    nn.GRUCell: "gru_cell",
    nn.Linear: "linear",
    nn.Embedding: "embedding",
}
# A loop may stop long before the end of what it slices, so this many steps are the first guess.
_FIRST_STRETCH = 128


def _is_plain(module: Any) -> bool:
    special = (getattr(module, x, None) for x in ("max_norm", "sparse", "scale_grad_by_freq"))
    return type(module) in KINDS and not any(special) and "forward" not in vars(module)


def looped_layers(program: Program) -> dict[str, nn.Module]:
    """The stock layers that a loop calls, if nothing hooks or changes what they give."""
    ops = [step for step in program.body.steps if isinstance(step, Op)]
    if program.obstacle or any(op.name in ("register_hook", "retain_grad") for op in ops):
        return {}
    calls = (x for x in program.calls if x.looped and x.module is not None and _is_plain(x.module))
    found = {call.key: call.module for call in calls if call.module is not None}
    written = {storage for op in ops for storage in op.writes}
    own = {x: op for op in ops if op.scope in found for x in op.results}
    for value, op in own.items():
        if value.storage in written or op.context:
            found.pop(op.scope, None)
    # A memory is handed on unseen. Whatever else reads it must be an op of PyTorch's own.
    for op in (op for op in ops if getattr(op.target, "__name__", "") == "apply"):
        for value in own.keys() & op.reads:
            found.pop(own[value].scope, None)
    return found


def _memories(
    steps: Tensor, outputs: Tensor, state: Sequence[Tensor], weights: Any
) -> list[Tensor]:
    """An LSTM's memory at each step, which its kernel does not give, from its states."""
    before = torch.cat([state[0].unsqueeze(0), outputs[:-1]])
    width, gates = outputs.shape[-1], 0
    for given, weight, bias in ((steps, *weights[::2]), (before, *weights[1::2])):
        gates += functional.linear(
            given, weight[: 3 * width], None if bias is None else bias[: 3 * width]
        )  # type: ignore[assignment]
    let_in, keep, new = gates.chunk(3, -1)  # type: ignore[attr-defined]
    memories = [state[1]]
    for added, kept in zip(let_in.sigmoid() * new.tanh(), keep.sigmoid(), strict=True):
        memories.append(torch.addcmul(added, kept, memories[-1]))
    return memories[1:]


def _run(kind: str, steps: Tensor, state: Any, weights: Sequence[Any]) -> tuple[Tensor, list[Any]]:
    """All outputs, and what each call returns."""
    if kind in ("linear", "embedding"):
        whole: Tensor = getattr(functional, kind)(steps, *weights)
        return whole, list(whole.unbind(0))
    own = [weight for weight in weights if weight is not None]
    settings = own, len(own) > 2, 1, 0.0, torch.is_grad_enabled(), False, False
    with warnings.catch_warnings(action="ignore"):  # cuDNN's, that it has to gather the weights
        if kind == "gru_cell":
            whole = torch.gru(steps, state.unsqueeze(0), *settings)[0]
            return whole, list(whole.unbind(0))
        whole, _, last = torch.lstm(steps, [part.unsqueeze(0) for part in state], *settings)
    memories, shape = cache(partial(_memories, steps, whole, state, weights)), whole.shape[1:]
    later = [
        Deferred.like(shape, whole.dtype, whole, whole.requires_grad, lambda k=k: memories()[k])
        for k in range(len(whole) - 1)
    ]
    return whole, list(zip(whole.unbind(0), [*later, last[0]], strict=True))


class _Slice(NamedTuple):
    base: Tensor | None
    offset: int
    # All else about it, which must be the same from step to step.
    kind: tuple[Any, ...]

    @classmethod
    def of(cls, x: Tensor) -> "_Slice":
        kind = x.shape, x.stride(), x.dtype, x.requires_grad, x._version, torch.is_grad_enabled()
        return cls(x._base, x.storage_offset(), kind)  # type: ignore[arg-type]

    def follows(self, other: "_Slice") -> bool:
        return self.base is not None and self.base is other.base and self.kind == other.kind


def _rest(x: Tensor, stride: int, most: int) -> Tensor | None:
    """`x` and the slices after it, along the axis of its base that has this stride."""
    base = x._base
    assert base is not None
    sizes = (n for n, own in zip(base.shape, base.stride(), strict=True) if own == abs(stride))
    size = max(sizes, default=0)
    if not stride or not size or base.dtype != x.dtype or base.requires_grad != x.requires_grad:
        return None
    index = (x.storage_offset() - base.storage_offset()) // abs(stride) % size
    count = min(size - index if stride > 0 else index + 1, most)
    start = x.storage_offset() + min(stride * (count - 1), 0)
    reach = (
        start
        + abs(stride) * (count - 1)
        + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    )
    if count < Thresholds.steps or reach >= base.untyped_storage().nbytes() // base.itemsize:
        return None
    steps = base.as_strided((count, *x.shape), (abs(stride), *x.stride()), start)
    return steps if stride > 0 else steps.flip(0)


def _is_harmless(kind: str, steps: Tensor, weights: Sequence[Any]) -> bool:
    """A step that is never asked for must not fail, nor spoil a gradient with its NaN."""
    if steps.is_meta or not steps.numel():
        return False
    if kind == "embedding":
        return bool((steps.min() >= 0) & (steps.max() < len(weights[0])))
    # cuDNN's TF32 is coarser than what a cell computes in.
    coarse = steps.is_cuda and "cell" in kind and torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return not coarse and bool(steps.detach().sum().isfinite())


class _Track:
    """One layer in one run."""

    def __init__(self) -> None:
        self._last: _Slice | None = None
        self._gave: Any = None
        self._answers: list[Any] = []
        self._whole: Tensor | None = None
        self._stride, self._stretch = 0, _FIRST_STRETCH

    def _carries(self, state: Any) -> bool:
        if isinstance(state, tuple | list):
            return state[0] is self._gave[0] and state[1] is self._gave[1]
        return state is None or state is self._gave

    def call(self, kind: str, x: Tensor, state: Any, weights: Any, plain: Callable[[], Any]) -> Any:
        last, own = self._last, _Slice.of(x)
        stride = (
            own.offset - last.offset if last and own.follows(last) and self._carries(state) else 0
        )
        if self._answers and (stride != self._stride or self._whole._version):  # type: ignore[union-attr]
            self._answers, self._stretch = [], 0
        elif stride and self._stretch and not self._answers:
            steps = _rest(x, stride, self._stretch)
            self._stretch *= 2 * (steps is not None)
            usable = not modes.autocast_state() and not sites.is_checkpointed()
            if steps is not None and usable and _is_harmless(kind, steps, weights):
                self._whole, answers = _run(kind, steps, state, weights)
                self._answers, self._stride = answers[::-1], stride
            else:
                self._stretch = 0
        self._last, self._gave = own, self._answers.pop() if self._answers else plain()
        return self._gave


class Ahead:
    """Clear it after each run."""

    def __init__(self) -> None:
        self._tracks: dict[int, _Track] = {}

    def clear(self) -> None:
        self._tracks.clear()

    def call(self, kind: str, x: Any, state: Any, weights: Any, plain: Callable[[], Any]) -> Any:
        if not isinstance(x, Tensor) or not is_ordinary(x) or x.is_inference():
            return plain()
        if (track := self._tracks.get(id(weights[0]))) is None:
            track = self._tracks[id(weights[0])] = _Track()
        if "cell" in kind and (state is None or x.ndim != 2):
            state = object()  # which carries nothing on
        return track.call(kind, x, state, weights, plain)

    def op(self, kind: str, target: Any, x: Tensor, *rest: Any) -> Any:
        """In place of a copied op."""
        state, weights = (rest[0], rest[1:]) if "cell" in kind else (None, rest)
        return self.call(kind, x, state, weights, partial(target, x, *rest))

    def _forward(self, layer: Any) -> Callable[..., Any]:
        kind, own = KINDS[type(layer)], layer.forward
        names = {"linear": ("weight", "bias"), "embedding": ("weight", "padding_idx")}
        weights = [
            getattr(layer, x)
            for x in names.get(kind, ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        ]

        def forward(input: Tensor, *args: Any, **kwargs: Any) -> Any:
            state = args[0] if args else kwargs.get("hx")
            return self.call(kind, input, state, weights, partial(own, input, *args, **kwargs))

        return forward

    @contextmanager
    def within(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """For a live model. A hook might change a layer's weights, or hook its results."""
        usable = (
            x
            for x in layers
            if _is_plain(x) and not hooks.user_hook(x) and not hooks.user_hook(x, True)
        )
        try:
            with hooks.replaced_forwards({layer: self._forward(layer) for layer in usable}):
                yield
        finally:
            self.clear()
