"""Record the runs of a model that pruning follows: in both modes, and on random paths."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.arguments import Arguments
from distill.errors import DistillError, RecordingError
from distill.graph import (
    PINNED_DRAWS,
    Interception,
    Op,
    PinnedDraws,
    Program,
    RecordOptions,
    SizeTracer,
    after_call,
    before_call,
    draws_read_by_python,
    explain_error,
    generators_of,
    in_mode,
    input_tensors,
    map_inputs,
    python_random_state,
    reaches_control_flow,
    record,
    runnable_copy,
    seeded_draws,
    tensors_of,
)
from distill.pruning.parametrizations import has_power_iteration

BATCH_NORMS = nn.modules.batchnorm._BatchNorm
# How many seeds are tried where draws that cannot be pinned steer the model's Python.
_MOST_SEEDS = 8


@contextmanager
def probing(model: nn.Module, training: bool) -> Iterator[None]:
    """Run in this mode without gradients. BatchNorm and spectral norm keep their statistics."""
    with in_mode(model, training), torch.no_grad(), ExitStack() as undo:
        for module in model.modules() if training else ():
            if isinstance(module, BATCH_NORMS) or has_power_iteration(module):
                module.training = False
                undo.callback(setattr, module, "training", True)
        yield


@contextmanager
def _flattened(model: nn.Module, arguments: Arguments) -> Iterator[Arguments]:
    """Arguments in which the tensors inside objects, such as a graph's, are plain inputs too.

    The model is then handed new objects around them at each call, which it is free to change.
    """
    tensors = {id(tensor): tensor for tensor in input_tensors(arguments)}
    if tensors.keys() == set(map(id, trees.tensors_in(arguments, 0))):
        yield arguments
        return

    def rebuild(_: nn.Module, flat: tuple[Tensor, ...], __: Any) -> Any:
        stand_ins = dict(zip(tensors, flat, strict=True))
        return map_inputs(lambda tensor: stand_ins.get(id(tensor), tensor), arguments)

    with model.register_forward_pre_hook(rebuild, prepend=True, with_kwargs=True):
        yield tuple(tensors.values()), {}


def recorded(model: nn.Module, arguments: Arguments, sizes: SizeTracer | None = None) -> Program:
    """One run of a model's copy, in the mode that it is in."""
    options = RecordOptions(
        frozen=True,
        control_flow=reaches_control_flow(model),
        for_graph=True,
        debug=False,
        keep=(),
        sizes=sizes,
    )
    try:
        with _flattened(model, arguments) as flat:
            return record(model, flat, options)
    except DistillError:
        raise
    except Exception as error:
        raise RecordingError(
            f"The model fails on the example inputs: {explain_error(error, model)}"
        ) from error


@dataclass
class RecordedRun:
    """One recorded call of the model. An `Interception` with its seed takes the same path."""

    program: Program
    arguments: Arguments
    training: bool
    seed: int

    @cached_property
    def ops(self) -> list[Op]:
        return [step for step in self.program.body.walk() if isinstance(step, Op)]

    @cached_property
    def places(self) -> set[tuple[str, str]]:
        return {(op.scope, op.name) for op in self.ops}

    @cached_property
    def modules(self) -> set[str]:
        """The keys of the modules that ran."""
        return {call.key for call in self.program.calls if call.module is not None}


def written_by(runs: Sequence[RecordedRun], tensors: Mapping[str, Tensor]) -> set[str]:
    """The names of the tensors that a run writes to."""
    writes = {storage for run in runs for op in run.ops for storage in op.writes}
    stored = (x for run in runs for x in run.program.stored if x.storage in writes)
    written = {id(value.stored) for value in stored}
    return {name for name, tensor in tensors.items() if id(tensor) in written}


class RunRecorder:
    """Records the runs of a model's copy, and seeds the generators that it holds."""

    def __init__(self, model: nn.Module, sizes: SizeTracer) -> None:
        self._model, self._sizes = model, sizes
        self._generators = generators_of(model)
        self.runs: list[RecordedRun] = []
        # The keys of the modules that some draws run and others skip, as LayerDrop does.
        self.skipped: set[str] = set()

    def add(self, example: Arguments) -> None:
        """Record the example in eval mode, and in train mode where that may differ."""
        first = len(self.runs)
        self._add_paths(example, training=False, expected=set())
        evaluation = self.runs[first]
        # PyTorch's layers have the same channels in both modes.
        switches = any(type(x).train is not nn.Module.train for x in self._model.modules())
        if switches or "training" in evaluation.program.names_read:
            # A detector wants targets to train. Its layers for that then count as not run.
            with suppress(RecordingError):
                self._add_paths(example, training=True, expected=evaluation.modules)

    def _record(self, example: Arguments, training: bool, seed: int, pinned: bool) -> RecordedRun:
        with (
            probing(self._model, training),
            seeded_draws(seed, self._generators),
            PinnedDraws(seed) if pinned else ExitStack(),
        ):
            program = recorded(self._model, example, self._sizes)
        return RecordedRun(program, example, training, seed)

    def _draws_in_python(self, run: RecordedRun) -> bool:
        """Whether the run draws from Python's or NumPy's generators, which no op shows."""
        if run.program.obstacle is None:  # its ops are all that it does
            return False
        tensors = tensors_of(self._model)
        model = runnable_copy(self._model, written_by([run], tensors))
        generators, states = generators_of(model), list[list[Any]]()
        with ExitStack() as stack, probing(model, run.training):
            for watch in (before_call, after_call):
                watch(stack, model, lambda _: states.append(python_random_state(generators)))
            try:
                Interception(seed=run.seed).run(model, run.arguments)
            except Exception:  # it ran when it was recorded, so it has drawn another path
                return True
        return states[0] != states[-1]

    def _add_paths(self, example: Arguments, training: bool, expected: set[str]) -> None:
        """Record one mode: once, or with several seeds where random draws steer it.

        The seeds stop once each `expected` module has run, and some module has been skipped.
        """
        plain = self._record(example, training, seed=0, pinned=False)
        steering = draws_read_by_python(plain.program)
        needs_seeds = bool(steering - PINNED_DRAWS) or self._draws_in_python(plain)
        if not steering and not needs_seeds:
            self.runs.append(plain)
            return
        paths: list[RecordedRun] = []
        skipped: set[str] = set()
        # The first two seeds pin PyTorch's draws to the two ends of their ranges.
        for seed in range(_MOST_SEEDS if needs_seeds else 2):
            with suppress(RecordingError):
                run = self._record(example, training, seed, pinned=True)
                ran = run.modules.union(*(path.modules for path in paths))
                skipped |= {key for x in (run, *paths) for key in ran - x.modules}
                if not run.places <= set().union(*(path.places for path in paths)):
                    paths.append(run)
                if skipped and ran >= expected and (expected or not needs_seeds):
                    break
        # The first run is the one whose FLOPs are counted.
        self.runs += sorted(paths or [plain], key=lambda run: -len(run.ops))
        self.skipped |= skipped
