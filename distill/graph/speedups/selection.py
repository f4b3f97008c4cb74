"""Which of the ways to go faster a merged program may take, and when they are worth taking."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

from distill.errors import InputError
from distill.graph.program import Op
from distill.graph.speedups.compiled_blocks import Compiler


@dataclass(frozen=True)
class Speedups:
    """The speed-ups that a merged program may take."""

    # Serve a teacher's values from a store once its inputs repeat.
    store: bool = True
    # Run a loop over a stock cell, or over a layer that needs no state, as one kernel.
    loops: bool = True
    # Compute a large head together with the losses on it.
    heads: bool = True
    # Fold a teacher's BatchNorm and constants, and pick its convolutions' layout.
    fold: bool = True
    # Give a teacher's large matrix products to oneDNN, on the CPUs where that is faster.
    products: bool = True
    # Run once what is frozen, and in both models.
    share: bool = True
    # On CUDA: run the teachers beside the student, and a copied teacher as one CUDA graph.
    overlap: bool = False
    graphs: bool = False
    compile: Compiler | None = None

    def names(self) -> list[str]:
        """The names of those that are on, as `optimize` takes them."""
        return [name for name, is_on in vars(self).items() if is_on and name != "compile"]

    @classmethod
    def of(cls, optimize: object, compile: object) -> "Speedups":
        """The user's `optimize` and `compile` arguments, checked."""
        known = [field.name for field in fields(cls) if field.name != "compile"]
        names = optimize
        if isinstance(optimize, bool):
            names = [name for name in known if optimize and getattr(cls, name)]
        elif isinstance(optimize, str):
            names = known if optimize == "all" else [optimize]
        if not isinstance(names, list | tuple | set) or any(x not in known for x in names):
            raise InputError(f"optimize is True, False, 'all' or some of {known}: {optimize!r}.")
        if not isinstance(compile, bool) and compile != "auto":
            raise InputError(f"compile is True, False or 'auto', not {compile!r}.")
        compiler = Compiler(is_optional=compile == "auto") if compile else None
        return cls(**{name: name in names for name in known}, compile=compiler)


class Thresholds:
    """The sizes below which a speed-up costs about as much as it saves."""

    # A teacher's estimated microseconds, for folding; and over the store's own, for storing.
    folding = 3000.0
    storing = 4.0
    # How often a teacher runs before it is folded, unless the run is known to be long.
    replays = 4
    # How many of a teacher's recent calls had a shape, before it is recorded at that shape.
    repeats = 2
    # The most estimated microseconds an op, for a CUDA graph.
    capturing = 30.0
    # The steps that a loop has left.
    steps = 8
    # The weights of a looped layer, for it to run ahead in a teacher on a CPU.
    looped_weights = 2**15
    # The weights and the rows of a product, for oneDNN.
    weights = 2**17
    rows = 16
    # The classes, and all the logits, of a head.
    classes = 1024
    logits = 2**22


# Rough rates, so that no choice depends on a clock and a run can be repeated to the bit.
_MICROSECONDS_AN_OP = 8
_PRODUCTS = ("conv", "linear", "mm", "matmul", "lstm", "gru", "attention")
_PRODUCTS_A_MICROSECOND = {"cpu": 5e4, "cuda": 5e7}


def microseconds(ops: Iterable[Op]) -> float:
    """An estimate of the time that ops take, from their number and their weights' sizes."""
    total = 0.0
    for op in ops:
        total += _MICROSECONDS_AN_OP
        weights = [x.stored for x in op.reads if x.stored is not None and len(x.shape) > 1]
        shape = next((result.shape for result in op.results), ())
        if weights and len(shape) > 1 and any(word in op.name for word in _PRODUCTS):
            positions = math.prod(shape) / max(shape[1 if "conv" in op.name else -1], 1)
            rate = _PRODUCTS_A_MICROSECOND.get(weights[0].device.type, 5e6)
            total += positions * sum(weight.numel() for weight in weights) / rate
    return total
