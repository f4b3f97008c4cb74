"""The record of one run of a model: blocks of ops, and the calls that give variables names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from distill import trees
from distill.graph.modes import Context
from distill.graph.sites import LoopKinds, Site
from distill.layout import Order

CallSide = Literal["input", "output"]
BlockKind = Literal["main", "loop", "branch"]


class TokenLayout(NamedTuple):
    """The layout of a sequence: its learned tokens at either end, and its patches' grid."""

    before: int
    after: int
    grid: tuple[int, int] | None


@dataclass(eq=False, slots=True)
class SequenceSlice:
    """A frame or a run of frames that was picked from a sequence, as by one trip of a loop."""

    source: "Value"
    axis: int
    index: int
    # The step that the source was itself made from.
    within: "SequenceSlice | None" = None
    # It stands for each of the slices that `scan` or `map` takes in turn.
    is_scanned: bool = False
    # When it was first used. The times of the steps that it lies within come first.
    first_use: tuple[int, ...] = ()


@dataclass(slots=True)
class Meaning:
    """What a value's axes and positions mean, by the ops that made it. See `infer_layouts`."""

    # The model's input that its positions come from. None if no input reaches it.
    origin: int | None = None
    # Its axes, where known: the batch and the features.
    batch: int | None = None
    features: int | None = None
    tokens: TokenLayout | None = None
    # Its axes whose positions are not in the input's order.
    orders: tuple[Order, ...] = ()
    # It is the sequence of a stock RNN's states.
    stepwise: bool = False
    # It comes from a packed sequence, which had this length before it was packed.
    padded: int | None = None
    # It comes from a product of two activations; and it is the softmax of one.
    scores: bool = False
    attention: bool = False
    # In a loop: the step of the input that was read last on the way to it.
    step: SequenceSlice | None = None
    # It is made from buffers and numbers alone.
    fixed: bool = False


_NO_MEANING = Meaning()


class Value(trees.Leaf):
    """A tensor as the program sees it: an input, a stored tensor, or a result of an op."""

    __slots__ = ("body", "dtype", "dynamic", "meaning", "name", "shape", "storage", "stored")

    def __init__(self, shape: torch.Size, dtype: torch.dtype, body: "Body | None" = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.body = body
        # Values with the same number share memory.
        self.storage = id(self)
        # Its shape may depend on the inputs' contents.
        self.dynamic = False
        self.meaning = _NO_MEANING
        # A parameter, buffer or other tensor that outlives the run, and its name.
        self.stored: Tensor | None = None
        self.name = ""


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Value)]


@dataclass(frozen=True)
class Guard:
    """The value or length that Python read from an op's result, which a replay must meet too."""

    expected: Any
    of_length: bool = False


@dataclass(eq=False)
class Op:
    """One call of a PyTorch function. Its arguments hold `Value`s in place of tensors."""

    target: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: str
    site: Site
    reads: list[Value]
    # Each resulting value, with the indices that lead to it in what the target returns.
    results: dict[Value, tuple[int, ...]] = field(default_factory=dict)
    writes: set[int] = field(default_factory=set)
    random: bool = False
    # It is an extension's op, which may do anything.
    opaque: bool = False
    context: Context | None = None
    guard: Guard | None = None
    # For a fused RNN: each layer's steps, and the order that restores a packed batch.
    layers: list[Value] = field(default_factory=list)
    order: Value | None = None
    # For fused attention: its query, key, value and map.
    parts: dict[str, Value] = field(default_factory=dict)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """An argument, whether it was passed by position or by name."""
        if len(self.args) > position:
            return self.args[position]
        return self.kwargs.get(name, self.kwargs.get("axis", default) if name == "dim" else default)

    @property
    def bodies(self) -> list["Body"]:
        return [argument for argument in self.args if isinstance(argument, Body)]


@dataclass(eq=False)
class Block:
    """A model's main block, or a loop or branch in it."""

    name: str
    kind: BlockKind
    parent: "Block | None" = None
    origin: str = ""

    @property
    def looped(self) -> bool:
        return self.kind == "loop" or (self.parent is not None and self.parent.looped)


@dataclass(eq=False)
class ModuleCall:
    """One call of a module or of a named op."""

    key: str
    site: Site
    parent: "ModuleCall | None"
    module: torch.nn.Module | None = None
    input: Any = None
    output: Any = None
    # All its arguments, in words. Only the example's recording has them.
    takes: str = ""
    # Readings of the recorder's clock.
    start: int = 0
    end: int = 0
    # It lies in a body that the example did not reach, traced only for its shapes.
    speculative: bool = False
    # It is an inner layer of a fused RNN.
    fused: bool = False
    # It is a part of fused attention, computed only where it is tapped.
    derived: bool = False
    # It is one step of a loop; a fused layer holds all its steps at once, and so is not.
    looped: bool = False
    block: Block | None = None


@dataclass(eq=False)
class Mark:
    """The point in a body at which a call's input or output has its named value."""

    call: ModuleCall
    side: CallSide


class Body:
    """A straight run of ops: the whole model, or a function given to a control-flow op.

    A Python loop is unrolled here. Its `Block` and its calls' `looped` make it one loop again.
    """

    def __init__(self, parent: "Body | None" = None) -> None:
        self.parent = parent
        self.inputs: list[Value] = []
        self.steps: list[Op | Mark] = []
        # None where the function could not be traced.
        self.outputs: list[Any] | None = None

    def within(self, other: "Body | None") -> bool:
        """Whether this body is `other`, or is nested in it."""
        return other is self or (self.parent is not None and self.parent.within(other))

    def walk(self) -> Iterator[Op | Mark]:
        """Every step, those of sub-blocks included."""
        for step in self.steps:
            yield step
            if isinstance(step, Op):
                for body in step.bodies:
                    yield from body.walk()


@dataclass(eq=False)
class Program:
    """One recorded run of a model: its ops, calls and blocks, and when they can stand for it."""

    body: Body
    calls: list[ModuleCall]
    blocks: list[Block]
    stored: list[Value]
    loops: LoopKinds
    # Whether the Python state and the stored tensors are still as they were recorded.
    holds: Callable[[], bool]
    # Makes a test like `holds`, for the same state as it is now. It may be given a comparison.
    new_guard: Callable[..., Callable[[], bool]]
    # Why its ops cannot stand in for the model's Python, if they cannot.
    obstacle: str | None
    # The real values that the recorder was asked to keep.
    kept: dict[tuple[ModuleCall, CallSide], Any]
    # The attributes and variables that the model's own code names.
    names_read: set[str]
    # The run filled a cache. This is the program of a second run, which changed nothing.
    filled_cache: bool = False
    # The model hands work to other threads, in which nothing is recorded or tapped.
    starts_threads: bool = False
