"""What one recording proves: for which calls it holds, and what their values depend on."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from distill.errors import GuardFailed
from distill.graph import (
    Checksums,
    Fingerprint,
    KeepGuards,
    KeptOps,
    Mark,
    Op,
    Program,
    Teacher,
    Value,
    autocast_state,
    drop_dead_ops,
    graph_of,
)
from distill.store.rows import SampleAxes, lengths_in, sample_keys
from distill.store.separation import BATCH, TOKENS, MixesSamples, Shape, SymbolSizes, separate
from distill.store.separation.padding import MaskCondition
from distill.store.separation.shapes import is_plain, plain, require

Subgraph = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class StoreRequest(NamedTuple):
    """The values that are asked of the store in one call, and how padding is marked."""

    names: tuple[str, ...]
    # The names whose heads' inputs are kept in place of their logits.
    deferred: tuple[str, ...]
    # The place of the input that marks padding, and the names that no loss reads at the padding.
    mask: int | None
    masked: frozenset[str]


class BatchKeys(NamedTuple):
    """The keys of one batch's entries, and how its values split into them."""

    # Hashes: of the ops; of those with the weights and the precision; and of each entry.
    ops: bytes
    teacher: bytes
    entries: list[bytes]
    lengths: Sequence[int | None]
    split: SampleAxes


class StoredHead(NamedTuple):
    """A head whose input is stored in place of its logits: that input's shape, and the head."""

    shape: torch.Size
    apply: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _KeyScheme:
    """One way to key a batch: as a whole, by sample, or by sample without padding."""

    fingerprint: bytes
    weights: Sequence[Tensor]
    # From the inputs to the tensors that make up the key.
    sources: Subgraph
    shapes: Sequence[Shape]
    split: SampleAxes
    count: int = 1
    mask: int | None = None
    conditions: Sequence[MaskCondition] = ()


def _subgraph(program: Program, ops: Collection[Op], results: Sequence[Value]) -> Subgraph:
    """Some ops as a function, which neither keeps the recording alive nor changes its inputs."""
    if not ops:
        places = list(map(program.body.inputs.index, results))
        return lambda inputs: [inputs[place] for place in places]
    forward, writes = graph_of(program, ops, results).forward, any(op.writes for op in ops)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            return forward(*(map(Tensor.clone, inputs) if writes else inputs))  # type: ignore[no-any-return]

    return run


def _whole_batch(program: Program, kept: KeptOps) -> _KeyScheme:
    """One key for the whole batch, which is right whatever the ops do. It hashes guards too."""
    fingerprint, inputs = Fingerprint(), program.body.inputs
    fingerprint.add([(value, tuple(value.shape)) for value in inputs])
    for step in program.body.walk():
        if isinstance(step, Mark):
            fingerprint.add(*kept.tapped.get(step, ()))
        elif step in kept.ops:
            fingerprint.add_op(step)
    shapes = [plain(value.shape) for value in inputs]
    return _KeyScheme(fingerprint.digest(), fingerprint.weights, list, shapes, SampleAxes())


def _by_sample(
    program: Program, kept: KeptOps, sizes: SymbolSizes, request: StoreRequest
) -> _KeyScheme:
    """A key for each sample; with `sizes.tokens`, without its padding. May raise `MixesSamples`."""
    place = None if sizes.tokens is None else request.mask
    separation = separate(
        program, kept, sizes, None if place is None else program.body.inputs[place]
    )
    axes, padded = {}, set()
    for name, shape in zip(request.names, separation.results, strict=True):
        if shape[:2] == ((BATCH,), (TOKENS,)) and len(shape) > 2 and name in request.masked:
            padded.add(name)
            shape = shape[:1] + shape[2:]
        require(shape.count((BATCH,)) == 1 and is_plain(x for x in shape if x != (BATCH,)))
        axes[name] = shape.index((BATCH,))
    return _KeyScheme(
        fingerprint=separation.fingerprint.digest(),
        weights=separation.fingerprint.weights,
        sources=_subgraph(program, separation.prologue, list(separation.sources)),
        shapes=list(separation.sources.values()),
        split=SampleAxes(axes, frozenset(padded), sizes.tokens or 0),
        count=sizes.batch,
        mask=place,
        conditions=separation.conditions,
    )


def sizes_of(
    inputs: Sequence[Tensor] | Sequence[Value], batch_axis: int, mask: int | None
) -> SymbolSizes:
    """A guess at the number of samples in some tensors or values, and at their length."""
    shapes = [x.shape for x in inputs]
    batch = next((shape[batch_axis] for shape in shapes if len(shape) > batch_axis), 0)
    marked: Sequence[int] = () if mask is None else shapes[mask]
    is_padded = len(marked) == 2 and marked[0] == batch and marked[1] > 1 and not batch_axis
    return SymbolSizes(batch, marked[1] if is_padded else None, batch_axis)


def _precision(device: torch.device) -> str:
    """A text of all that decides a result's last digits, beside the ops and weights."""
    backends: Any = torch.backends
    on_cuda = backends.cuda.matmul, backends.cudnn.conv
    kernels = on_cuda if device.type == "cuda" else (backends.mkldnn.matmul,)
    versions = torch.__version__, sys.version_info[:2]
    ambient = device.type, autocast_state(), torch.get_default_dtype()
    return repr((versions, ambient, [kernel.fp32_precision for kernel in kernels]))


class PathProof:
    """Makes the keys of the calls that take one recording's path. It keeps no recording alive."""

    def __init__(self, teacher: Teacher, program: Program, request: StoreRequest) -> None:
        taps = teacher.resolve(request.names)[0]
        self.holds, self._taps = program.holds, [(tap.looped, tap.step) for tap in taps]
        self.heads: dict[str, StoredHead] = {}
        head_ops = {}
        for name, head in teacher.heads_in(program, request.deferred).items():
            if head.is_large(head.hidden.shape):
                self.heads[name] = StoredHead(head.hidden.shape, head.from_hidden())
                head_ops[name] = head.op
        checks = drop_dead_ops(program, ()).ops
        # Whether the path can be told without most of the teacher's work.
        self.is_checkable = not any(
            op.bodies or isinstance(value.stored, nn.Parameter)
            for op in checks
            for value in op.reads
        )
        self._check = _subgraph(program, checks, ()) if self.is_checkable else None
        self._schemes: list[_KeyScheme] = []
        sizes = sizes_of(program.body.inputs, teacher.names.batch_axis, request.mask)
        if self.is_checkable and sizes.batch:
            kept = drop_dead_ops(program, taps, KeepGuards.NO_GUARDS, head_ops)
            for tried in dict.fromkeys([sizes, replace(sizes, tokens=None)]):
                with suppress(MixesSamples):
                    self._schemes.append(_by_sample(program, kept, tried, request))
        if not self._schemes or self._schemes[-1].mask is not None:
            kept = drop_dead_ops(program, taps, KeepGuards.GUARDS, head_ops)
            self._schemes.append(_whole_batch(program, kept))
        self.fingerprint = self._schemes[0].fingerprint
        self.device = next((x.stored.device for x in program.stored if x.stored is not None), None)

    def admits(self, inputs: Sequence[Tensor]) -> bool:
        """Whether these inputs may take this path. If it `is_checkable`, they then surely do."""
        try:
            if self._check is not None:
                self._check(inputs)
        except (GuardFailed, RuntimeError, IndexError, ValueError):
            return False
        return True

    def keys(
        self, inputs: Sequence[Tensor], checksums: Checksums, read_padding: Sequence[Tensor]
    ) -> BatchKeys:
        """The keys of a batch, by the finest scheme whose conditions its inputs meet.

        `read_padding` has a boolean for each loss that may read the padding on this call.
        """
        for scheme in self._schemes:
            lengths: Sequence[int | None] = [None] * scheme.count
            if scheme.mask is None:
                checksum, sources = checksums.of(scheme.weights, scheme.sources(inputs))
                break
            is_read = torch.stack(
                [inputs[scheme.mask].new_zeros((), dtype=torch.bool), *read_padding]
            )
            carried = inputs[scheme.mask], is_read, *scheme.sources(inputs)
            checksum, (mask, is_read, *sources) = checksums.of(scheme.weights, carried)
            ends, size = lengths_in(mask), scheme.split.tokens
            lengths = ends.tolist()
            if not is_read.any() and all(x.is_met(sources, ends, size) for x in scheme.conditions):
                break
        setting = _precision(self.device or inputs[0].device) + repr(self._taps)
        teacher = xxhash.xxh3_128_digest(scheme.fingerprint + checksum + setting.encode())
        entries = sample_keys(teacher, sources, scheme.shapes, lengths)
        return BatchKeys(scheme.fingerprint, teacher, entries, lengths, scheme.split)
