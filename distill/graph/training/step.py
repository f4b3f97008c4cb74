"""The training graph: what it holds, its costs, running it, and its JSON."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distill import trees
from distill.arguments import Arguments
from distill.errors import GuardFailed
from distill.files import write_text
from distill.graph import modes, operators
from distill.graph.running import guards
from distill.graph.training.assumptions import Assumptions

FORMAT, VERSION = "distill.training_graph", 1
PHASES = ("forward", "backward", "weight_gradient", "update")
# The op at which Python read a tensor's values, and went on from them.
READ = "distill.read"
# A constant of up to this many elements is written out.
_MAX_WRITTEN = 64


@dataclass(eq=False)
class TracedTensor(trees.Leaf):
    """A tensor of the step."""

    index: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # The number of its memory, which views share.
    storage: int
    # "input", "parameter", "buffer", "state" (the optimiser's), "constant" or "value".
    kind: str = "value"
    name: str = ""

    @property
    def bytes(self) -> int:
        """Its size, without the elements that broadcasting repeats."""
        sizes = zip(self.shape, self.strides, strict=True)
        return math.prod(size for size, stride in sizes if stride or not size) * self.dtype.itemsize


@dataclass(eq=False)
class Kernel:
    """One op of the step."""

    # PyTorch's name for it, such as `aten.convolution.default`.
    name: str
    phase: str
    # Whose it is: "student", a teacher's prefix without its last "_", "losses" or "optimizer".
    model: str
    # The module, loss or parameter that it is for, and the line of the model's code.
    origin: str
    source: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[TracedTensor]
    outputs: list[TracedTensor]
    # Those of matrix products, convolutions and attention. A multiply-add is two.
    flops: int = 0
    # Read and written. A view has none.
    bytes: int = 0
    # For an op that gives Python a value: what that was.
    expected: Any = None
    target: Any = field(default=None, repr=False)


@dataclass
class Allocation:
    """One storage of the step: its size, and when it is allocated and freed."""

    bytes: int
    # The ops during which it exists. None for what outlasts the step.
    first: int | None = None
    last: int | None = None


def _plain(value: Any) -> Any:
    """An argument as JSON."""
    if isinstance(value, TracedTensor):
        return {"tensor": value.index}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return {type(value).__name__: str(value).removeprefix("torch.")}


@dataclass(repr=False)
class TrainingGraph:
    """One training step as a list of kernels, which can be costed, saved as JSON and run."""

    ops: list[Kernel]
    tensors: list[TracedTensor]
    storages: list[Allocation]
    inputs: list[TracedTensor]
    loss: TracedTensor
    # The tensors that outlast the step: the models' own, and the optimiser's state.
    held: dict[TracedTensor, Tensor]
    # The trainable parameters that no loss reaches.
    unreached: list[str]
    _signature: guards.InputSpec
    _assumptions: Assumptions
    _trace_again: Callable[[Arguments], "TrainingGraph"]
    # Called when `run` has updated the model. A merged program counts its steps with it.
    after_step: Callable[[], None] | None = None

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.ops)

    @property
    def held_bytes(self) -> int:
        """The memory of weights, buffers, the optimiser's state and the inputs."""
        return sum(memory.bytes for memory in self.storages if memory.first is None)

    @property
    def peak_bytes(self) -> int:
        """`held_bytes`, plus the most that the step's own tensors take at once in PyTorch."""
        changes = [0] * (len(self.ops) + 1)
        for memory in self.storages:
            if memory.first is not None:
                changes[memory.first] += memory.bytes
                changes[-1 if memory.last is None else memory.last + 1] -= memory.bytes
        return self.held_bytes + max(accumulate(changes))

    def costs(self) -> dict[tuple[str, str], dict[str, int]]:
        """The `ops`, `flops` and `bytes` of each (model, phase)."""
        totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for op in self.ops:
            totals[op.model, op.phase].update(ops=1, flops=op.flops, bytes=op.bytes)
        return {key: dict(totals[key]) for key in sorted(totals, key=lambda x: PHASES.index(x[1]))}

    def __repr__(self) -> str:
        width = max(len(model) for model, _ in [*self.costs(), ("model", "")])
        lines = [f"{'model':<{width}}  {'phase':<15} {'ops':>7} {'MFLOPs':>13} {'MB moved':>11}"]
        for (model, phase), cost in self.costs().items():
            sizes = f"{cost['ops']:>7,} {cost['flops'] / 1e6:>13,.1f} {cost['bytes'] / 1e6:>11,.1f}"
            lines.append(f"{model:<{width}}  {phase:<15} {sizes}")
        held, peak = self.held_bytes / 1e6, self.peak_bytes / 1e6
        return "\n".join([*lines, f"peak memory {peak:,.1f} MB, of which {held:,.1f} MB is held"])

    def run(self, /, *args: Any, **keywords: Any) -> Tensor:
        """Run one step on inputs like the first ones. It updates the model, and returns the loss.

        Where a learning rate or an attribute has changed, the graph first becomes that of the step
        as it is now.
        """
        inputs = guards.check_inputs((args, keywords), self._signature, "training_graph")
        if not self._assumptions.are_current():
            vars(self).update(vars(self._trace_again((args, keywords))), after_step=self.after_step)
        pairs = zip(self.inputs, inputs, strict=True)
        values = self.held | {slot: _with_traced_strides(slot, tensor) for slot, tensor in pairs}
        last_use = {slot: op for op in self.ops for slot in (*op.outputs, *op.inputs)}
        buffers = {x: x.clone() for slot, x in self.held.items() if slot.kind == "buffer"}
        try:
            with torch.no_grad():
                for op in self.ops:
                    modes.run_within(modes.NO_AUTOCAST, _run, op, values)
                    for slot in (*op.inputs, *op.outputs):
                        if last_use[slot] is op and slot is not self.loss:
                            values.pop(slot, None)
        except GuardFailed:  # which is before any update
            for buffer, before in buffers.items():
                buffer.copy_(before)
            raise
        self._assumptions.finish_step()
        if self.after_step is not None:
            self.after_step()
        return values[self.loss]

    def to_json(self) -> str:
        def op(kernel: Kernel) -> dict[str, Any]:
            names = "name phase model origin source flops bytes".split()
            return {name: getattr(kernel, name) for name in names} | {
                "args": _plain(kernel.args),
                "kwargs": {key: _plain(value) for key, value in kernel.kwargs.items()},
                "outputs": [slot.index for slot in kernel.outputs],
                "expected": _plain(kernel.expected),
            }

        def tensor(slot: TracedTensor) -> dict[str, Any]:
            small = slot.kind == "constant" and math.prod(slot.shape) <= _MAX_WRITTEN
            contents = {"values": _plain(self.held[slot].tolist())} if small else {}
            return vars(slot) | {"dtype": str(slot.dtype).removeprefix("torch.")} | contents

        entries = {
            "format": FORMAT,
            "version": VERSION,
            "ops": list(map(op, self.ops)),
            "tensors": list(map(tensor, self.tensors)),
            "storages": list(map(vars, self.storages)),
            "inputs": [slot.index for slot in self.inputs],
            "loss": self.loss.index,
            "peak_bytes": self.peak_bytes,
        }
        return json.dumps(entries, separators=(",", ":"))

    def save(self, path: str | Path) -> None:
        write_text(path, self.to_json())


def _with_traced_strides(slot: TracedTensor, tensor: Tensor) -> Tensor:
    if 0 in slot.strides:
        return tensor.detach()
    copy = torch.empty_strided(slot.shape, slot.strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())


def _run(op: Kernel, values: dict[TracedTensor, Tensor]) -> None:
    args, kwargs = trees.abstract(
        lambda x: values[x] if isinstance(x, TracedTensor) else x, (op.args, op.kwargs), 0
    )
    result = op.target(*args, **kwargs)
    if not op.outputs and op.expected is not None:
        guards.check_value(result, op.expected, op.source)
    for slot, (_, tensor) in zip(op.outputs, operators.results_of(result), strict=True):
        if tensor.shape != slot.shape:
            guards.check_value(list(tensor.shape), list(slot.shape), f"{op.name} at {op.source}")
        values[slot] = tensor
