"""Record a model as a `Program`, leaving no trace on it, its inputs or the random state."""

import math
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distill.graph import hooks, modes, trees
from distill.graph.arguments import Arguments
from distill.graph.opened import control
from distill.graph.program import Program
from distill.graph.recording.recorder import Options, Recorder
from distill.graph.recording.state import State
from distill.graph.recording.structure import find_blocks


def distinct_tensors(arguments: Any) -> list[Tensor]:
    """The tensors of a call, each once, in the order of a program's inputs."""
    return list({id(tensor): tensor for tensor in trees.tensors_in(arguments, 0)}.values())


def record(model: nn.Module, arguments: Arguments, options: Options) -> Program:
    """Run `model` as it stands, and undo whatever the run changed."""
    frozen = options.frozen

    def copy(tensor: Tensor) -> Tensor:
        # Not a leaf, so that the model may write to it wherever it could write to the original.
        return tensor.detach().clone().requires_grad_(tensor.requires_grad and not frozen).clone()

    with ExitStack() as undo:
        undo.enter_context(modes.preserved_random_state())
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(not frozen))
        if options.control_flow or modes.compiler_is_loaded():
            undo.enter_context(control.intercepting())
        run = partial(_record_once, model, undo, options)
        program, may_settle = run(trees.copy_tensors(arguments, copy))
        if may_settle and (options.for_graph or not hooks.user_hook(model)):
            # Filling a cache on the first call is not the same as keeping state.
            second, _ = run(trees.copy_tensors(arguments, copy))
            if second.obstacle is None:
                second.settles = True
                return second
    return program


def _numpy_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), *state[2:]


def _record_once(
    model: nn.Module, undo: ExitStack, options: Options, arguments: Arguments
) -> tuple[Program, bool]:
    """Returns the program, and whether a change of Python state is all that obstructs it."""
    state = State(model, arguments)
    recorder = Recorder(model, state, sys._getframe(), options)
    tracker = recorder.tracker
    undo.callback(state.restore)
    undo.callback(tracker.restore)
    tracker.body.inputs = [tracker.bind(tensor) for tensor in distinct_tensors(arguments)]
    numpy_state = _numpy_state()

    with ExitStack() as stack:
        for module, key in hooks.first_keys(hooks.module_keys(model)).items():
            hooks.on_call(stack, module, partial(recorder.enter_module, key, module))
            hooks.after_call(stack, module, recorder.leave_module, always=True)
        _watch_fused_encoders(stack, model, recorder, options.frozen)
        with recorder, recorder.watcher.installed():
            output = model(*arguments[0], **arguments[1])
    recorder.finish(output)
    del output, arguments  # the recorder refers to this frame, which so outlives the call

    if numpy_state != _numpy_state():
        recorder.obstruct("draws NumPy random numbers")
        recorder.effects.last = math.inf
    for origin in state.drop_tallies():
        recorder.obstruct(f"collects tensors in {origin.path}")
    for origin, what in state.opaque:
        if origin.attribute in state.read:
            recorder.obstruct(f"uses {what}, {origin.path}")
            recorder.effects.last = math.inf
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        recorder.obstruct("has a TorchScript module")
    if options.frozen:
        for name in tracker.changed():
            recorder.obstruct(f"writes to {name}")
            recorder.effects.last = math.inf
    changes = state.changes()
    may_settle = bool(changes) and recorder.obstacle is None
    used = {id(value.stored) for value in tracker.stored}
    for change in changes:
        # A tensor put aside, as in `self.attention = weights`, is only there to be looked at.
        put_aside = isinstance(change.before, Tensor) and id(change.before) not in used
        if not (options.for_graph and put_aside):
            recorder.obstruct(f"changes {change.origin.path} as it runs")
        if change.origin.attribute in state.read_outside_hooks:
            recorder.effects.changed(change.holder)

    state_holds, tensors_hold = state.guard(), tracker.guard()
    program = Program(
        body=tracker.body,
        calls=recorder.calls,
        blocks=find_blocks(recorder.calls, recorder.reads, recorder.loops),
        stored=tracker.stored,
        loops=recorder.loops,
        holds=lambda: state_holds() and tensors_hold(),
        obstacle=recorder.obstacle,
        kept=recorder.kept,
        names_read=state.read,
        last_effect=recorder.effects.last,
    )
    return program, may_settle


def _watch_fused_encoders(
    stack: ExitStack, model: nn.Module, recorder: Recorder, frozen: bool
) -> None:
    """Under a function mode `nn.TransformerEncoder` leaves its fused path, which zeroes padding."""

    def check(encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        if given.get("src_key_padding_mask") is not None and given.get("mask") is None:
            recorder.obstruct("runs nn.TransformerEncoder on nested tensors (enable_nested_tensor)")

    for module in model.modules():
        if frozen and isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
            stack.callback(module.register_forward_pre_hook(check, with_kwargs=True).remove)
