"""What one recording proves: for which calls it holds, and what their values depend on."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from distill.errors import GuardFailed
from distill.graph import (
    Fingerprint,
    Keep,
    KeptOps,
    Mark,
    Op,
    Program,
    Tap,
    Value,
    autocast_state,
    drop_dead_ops,
    find_head,
    graph_of,
)
from distill.store.rows import Split, lengths_in, sample_keys
from distill.store.separation import BATCH, TOKENS, Mixes, Shape, Sizes, separate
from distill.store.separation.padding import Condition
from distill.store.separation.shapes import is_plain, plain, require

Part = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Request(NamedTuple):
    """What is asked of the store, beside the inputs."""

    names: tuple[str, ...]
    # The names whose heads' inputs are kept in place of their logits.
    deferred: tuple[str, ...]
    # The place of the input that marks padding, and the names that no loss reads at the padding.
    mask: int | None
    masked: frozenset[str]


class Keys(NamedTuple):
    """The entries of one batch."""

    # Hashes: of the ops; of those with the weights and the precision; and of each entry.
    ops: bytes
    teacher: bytes
    entries: list[bytes]
    lengths: Sequence[int | None]
    split: Split


class StoredHead(NamedTuple):
    """A head whose input is kept."""

    shape: torch.Size
    apply: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Layout:
    """One way to key a batch."""

    fingerprint: bytes
    weights: Sequence[Tensor]
    # From the inputs to the tensors that make up the key.
    sources: Part
    shapes: Sequence[Shape]
    split: Split
    count: int = 1
    mask: int | None = None
    conditions: Sequence[Condition] = ()


def _part(program: Program, ops: Collection[Op], results: Sequence[Value]) -> Part:
    """Some ops as a function, which neither holds the recording nor changes its inputs."""
    if not ops:
        places = list(map(program.body.inputs.index, results))
        return lambda inputs: [inputs[place] for place in places]
    forward, writes = graph_of(program, ops, results).forward, any(op.writes for op in ops)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            return forward(*(map(Tensor.clone, inputs) if writes else inputs))  # type: ignore[no-any-return]

    return run


def _whole_batch(program: Program, plan: KeptOps) -> _Layout:
    """One entry for the batch, which is right whatever the ops do. It names the guards too."""
    fingerprint, inputs = Fingerprint(), program.body.inputs
    fingerprint.add([(value, tuple(value.shape)) for value in inputs])
    for step in program.body.walk():
        if isinstance(step, Mark):
            fingerprint.add(*plan.tapped.get(step, ()))
        elif step in plan.ops:
            fingerprint.add_op(step)
    shapes = [plain(value.shape) for value in inputs]
    return _Layout(fingerprint.digest(), fingerprint.weights, list, shapes, Split())


def _by_sample(program: Program, plan: KeptOps, sizes: Sizes, request: Request) -> _Layout:
    """Raises `Mixes` unless samples are apart; with `sizes.tokens`, from their padding too."""
    place = None if sizes.tokens is None else request.mask
    separation = separate(
        program, plan, sizes, None if place is None else program.body.inputs[place]
    )
    axes, padded = {}, set()
    for name, shape in zip(request.names, separation.results, strict=True):
        if shape[:2] == ((BATCH,), (TOKENS,)) and len(shape) > 2 and name in request.masked:
            padded.add(name)
            shape = shape[:1] + shape[2:]
        require(shape.count((BATCH,)) == 1 and is_plain(x for x in shape if x != (BATCH,)))
        axes[name] = shape.index((BATCH,))
    return _Layout(
        separation.fingerprint.digest(),
        separation.fingerprint.weights,
        _part(program, separation.prologue, list(separation.sources)),
        list(separation.sources.values()),
        Split(axes, frozenset(padded), sizes.tokens or 0),
        sizes.batch,
        place,
        separation.conditions,
    )


def sizes_of(inputs: Sequence[Any], batch_axis: int, mask: int | None) -> Sizes:
    """A guess at the number of samples in some tensors or values, and at their length."""
    shapes = [x.shape for x in inputs]
    batch = next((shape[batch_axis] for shape in shapes if len(shape) > batch_axis), 0)
    marked: Sequence[int] = () if mask is None else shapes[mask]
    is_padded = len(marked) == 2 and marked[0] == batch and marked[1] > 1 and not batch_axis
    return Sizes(batch, marked[1] if is_padded else None, batch_axis)


def _precision(device: torch.device) -> str:
    backends: Any = torch.backends
    on_cuda = backends.cuda.matmul, backends.cudnn.conv
    kernels = on_cuda if device.type == "cuda" else (backends.mkldnn.matmul,)
    versions = torch.__version__, sys.version_info[:2]
    ambient = device.type, autocast_state(), torch.get_default_dtype()
    return repr((versions, ambient, [kernel.fp32_precision for kernel in kernels]))


class Proof:
    """The way to key the calls that take one recording's path. It does not hold the recording."""

    def __init__(
        self, program: Program, taps: Mapping[str, Tap], request: Request, batch_axis: int
    ) -> None:
        self.holds, self._taps = program.holds, [(x.looped, x.step) for x in taps.values()]
        self.heads: dict[str, StoredHead] = {}
        hidden = {}
        for name in request.deferred:
            if (head := find_head(program, taps[name])) and head.is_large(head.hidden.shape):
                self.heads[name] = StoredHead(head.hidden.shape, head.from_hidden())
                hidden[name] = head.op
        checks = drop_dead_ops(program, ()).ops
        # Whether the path can be told without most of the teacher's work.
        self.is_checkable = not any(
            op.bodies or isinstance(value.stored, nn.Parameter)
            for op in checks
            for value in op.reads
        )
        self._check = _part(program, checks, ()) if self.is_checkable else None
        listed = list(taps.values())
        self._layouts: list[_Layout] = []
        sizes = sizes_of(program.body.inputs, batch_axis, request.mask)
        if self.is_checkable and sizes.batch:
            plan = drop_dead_ops(program, listed, Keep.NO_GUARDS, hidden)
            for tried in dict.fromkeys([sizes, replace(sizes, tokens=None)]):
                with suppress(Mixes):
                    self._layouts.append(_by_sample(program, plan, tried, request))
        if not self._layouts or self._layouts[-1].conditions:
            self._layouts.append(
                _whole_batch(program, drop_dead_ops(program, listed, Keep.GUARDS, hidden))
            )
        self.fingerprint = self._layouts[0].fingerprint
        self.device = next((x.stored.device for x in program.stored if x.stored is not None), None)

    def admits(self, inputs: Sequence[Tensor]) -> bool:
        """False if Python would take another path. If it is not checkable, that may still be so."""
        try:
            if self._check is not None:
                self._check(inputs)
        except (GuardFailed, RuntimeError, IndexError, ValueError):
            return False
        return True

    def keys(self, inputs: Sequence[Tensor], checksum: Callable[[Sequence[Tensor]], bytes]) -> Keys:
        """By the finest layout whose conditions these inputs meet."""
        for layout in self._layouts:
            sources = [tensor.cpu() for tensor in layout.sources(inputs)]
            lengths: Sequence[int | None] = [None] * layout.count
            if layout.mask is None:
                break
            ends, size = lengths_in(inputs[layout.mask]), layout.split.tokens
            lengths = ends.tolist()
            if all(condition.is_met(sources, ends, size) for condition in layout.conditions):
                break
        setting = _precision(self.device or inputs[0].device) + repr(self._taps)
        teacher = xxhash.xxh3_128_digest(
            layout.fingerprint + checksum(layout.weights) + setting.encode()
        )
        return Keys(
            layout.fingerprint,
            teacher,
            sample_keys(teacher, sources, layout.shapes, lengths),
            lengths,
            layout.split,
        )
