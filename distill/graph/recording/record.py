"""Record a model as a `Program`, leaving no trace on it, its inputs or the random state."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distill import trees
from distill.arguments import Arguments
from distill.graph import hooks, modes, private
from distill.graph.ops import control
from distill.graph.program import Program
from distill.graph.recording.recorder import Recorder, RecordOptions
from distill.graph.recording.snapshot import Equality, Origin, Snapshot, same
from distill.graph.recording.state import ReachableState
from distill.graph.recording.structure import find_blocks
from distill.graph.recording.tracker import guard_kinds


def distinct_tensors(arguments: Any) -> list[Tensor]:
    """The tensors of a call, each once, in the order of a program's inputs."""
    return list({id(tensor): tensor for tensor in trees.tensors_in(arguments, 0)}.values())


class _Recording(NamedTuple):
    """One recording, and whether a second one might fare better."""

    program: Program
    # Its only obstacle is a change of Python state, which may be a cache that was filled.
    may_settle: bool
    # It filled a `functools` cache, so a second run would skip code that this one ran.
    filled_cache: bool


def record(model: nn.Module, arguments: Arguments, options: RecordOptions) -> Program:
    """Run `model` as it stands, and undo whatever the run changed."""
    may_repeat = options.for_graph or not hooks.user_hook(model)
    run = _record_and_undo(model, arguments, options, may_repeat)
    if run.filled_cache and may_repeat and (options.frozen or options.for_graph):
        run = _record_and_undo(model, arguments, options, may_repeat)
    return run.program


def _record_and_undo(
    model: nn.Module, arguments: Arguments, options: RecordOptions, may_repeat: bool
) -> _Recording:
    def copy(tensor: Tensor) -> Tensor:
        # Not a leaf, so that the model may write to it wherever it could write to the original.
        gradient = tensor.requires_grad and not options.frozen
        return trees.with_attributes(
            tensor, tensor.detach().clone().requires_grad_(gradient).clone()
        )

    with ExitStack() as undo:
        undo.enter_context(modes.preserved_random_state())
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(not options.frozen))
        if options.control_flow:
            undo.enter_context(control.intercepting())
        elif private.compiler_is_loaded():
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        first = _record_once(model, undo, options, trees.copy_tensors(arguments, copy))
        if first.may_settle and may_repeat:
            # Filling a cache on the first call is not the same as keeping state.
            second = _record_once(model, undo, options, trees.copy_tensors(arguments, copy))
            if second.program.obstacle is None:
                second.program.filled_cache = True
                return second
    return first


def _numpy_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), *state[2:]


def _guard(
    snapshot: Snapshot, tensors: list[Tensor], is_same: Equality = same
) -> Callable[[], bool]:
    """A test that the state and the tensors are as now. It keeps no recording alive."""
    state_holds, tensors_hold = snapshot.guard(is_same), guard_kinds(tensors)
    return lambda: state_holds() and tensors_hold()


def _record_once(
    model: nn.Module, undo: ExitStack, options: RecordOptions, arguments: Arguments
) -> _Recording:
    state = ReachableState(model)
    objects = [leaf for leaf in trees.leaves(arguments, 0) if not isinstance(leaf, Tensor)]
    kinds = [type(container) for container, _ in trees.containers(arguments)]
    state.watch((*objects, *kinds), Origin("inputs", "inputs"))
    recorder = Recorder(model, state, sys._getframe(), options)
    tracker = recorder.tracker
    undo.callback(state.restore, recorder.python_tracer.thread_writes.may_have_made)
    undo.callback(tracker.restore)
    if options.leaves_out is not None:
        undo.callback(state.clear_caches_of_fake_tensors)
    tracker.body.inputs = [tracker.bind(tensor) for tensor in distinct_tensors(arguments)]
    numpy_state = _numpy_state()

    with ExitStack() as stack:
        for module, key in hooks.first_keys(hooks.module_keys(model)).items():
            hooks.on_call(stack, module, partial(recorder.enter_module, key, module))
            hooks.after_call(stack, module, recorder.leave_module, always=True)
        _watch_fused_encoders(stack, model, recorder, options.frozen and options.equals_fused_path)
        with recorder, recorder.python_tracer.installed():
            output = model(*arguments[0], **arguments[1])
    recorder.finish(output)
    del output, arguments  # the recorder refers to this frame, which so outlives the call

    state.finish()
    if numpy_state != _numpy_state():
        recorder.note_obstacle("draws NumPy random numbers")
    _note_unguarded(model, state, recorder)
    if options.frozen and (written := tracker.changed()):
        recorder.note_obstacle(f"writes to {written[0]}")
    changes = state.snapshot.changes()
    may_settle = bool(changes) and recorder.obstacle is None
    used = {id(value.stored) for value in tracker.stored}
    for change in changes:
        # A tensor put aside, as in `self.attention = weights`, is only there to be looked at.
        put_aside = isinstance(change.before, Tensor) and id(change.before) not in used
        if not (options.for_graph and put_aside):
            recorder.note_obstacle(f"changes {change.origin.path} as it runs")

    new_guard = partial(
        _guard, state.snapshot, [x.stored for x in tracker.stored if x.stored is not None]
    )
    program = Program(
        body=tracker.body,
        calls=recorder.calls,
        blocks=find_blocks(recorder.calls, recorder.reads, recorder.loops),
        stored=tracker.stored,
        loops=recorder.loops,
        holds=new_guard(),
        new_guard=new_guard,
        obstacle=recorder.obstacle,
        kept=recorder.kept,
        names_read=state.read,
        starts_threads=recorder.python_tracer.starts_threads,
    )
    return _Recording(program, may_settle, bool(state.filled_caches()))


def _note_unguarded(model: nn.Module, state: ReachableState, recorder: Recorder) -> None:
    """Note an obstacle if the run could read anything that its guards do not cover."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        recorder.note_obstacle("has a TorchScript module")
    for origin in state.drop_write_only():
        recorder.note_obstacle(f"collects tensors in {origin.path}")
    for origin, what in state.opaque:
        recorder.note_obstacle(f"uses {what}, {origin.path}")
    if (code := state.unguarded_code()) is not None:
        recorder.note_obstacle(f"runs {code.co_qualname}, which no guard covers")


def _watch_fused_encoders(
    stack: ExitStack, model: nn.Module, recorder: Recorder, frozen: bool
) -> None:
    """Note an obstacle where a teacher's `nn.TransformerEncoder` would use nested tensors.

    Under a function mode `nn.TransformerEncoder` leaves its fused path, which zeroes padding.
    """

    def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        if arguments.get("src_key_padding_mask") is not None and arguments.get("mask") is None:
            recorder.note_obstacle(
                "runs nn.TransformerEncoder on nested tensors (enable_nested_tensor)"
            )

    for module in model.modules():
        if frozen and isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
            hooks.on_call(stack, module, check)
