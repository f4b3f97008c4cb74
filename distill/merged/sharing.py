"""A frozen module that is in both the student and a teacher runs once, in the teacher."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.errors import DistillError
from distill.graph import (
    Fingerprint,
    InputSpec,
    Mark,
    ModuleCall,
    Op,
    Program,
    RecordOptions,
    Value,
    WeightsWatch,
    all_modules,
    before_call,
    input_spec,
    record,
    replaced_forwards,
    user_hook,
    why_unguardable,
)
from distill.merged.members import MergedModel


@dataclass(frozen=True)
class _Proof:
    """Evidence that a call in the teacher's recording is what the module does when alone."""

    alone: Program
    signature: InputSpec


def _outermost(module: nn.Module, theirs: Mapping[nn.Module, str]) -> Iterator[nn.Module]:
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        yield from [child] if child in theirs and is_called else _outermost(child, theirs)


def _ops_of(program: Program, call: ModuleCall) -> list[Op]:
    steps = program.body.steps
    marks = [i for i, step in enumerate(steps) if isinstance(step, Mark) and step.call is call]
    return [step for step in steps[marks[0] : marks[-1]] if isinstance(step, Op)] if marks else []


def _fingerprint(first_input: Any, ops: Sequence[Op], output: Any) -> tuple[bytes, list[int]]:
    fingerprint = Fingerprint()
    fingerprint.add(first_input)
    fingerprint.add_ops(ops)
    fingerprint.add(output)
    return fingerprint.digest(), list(map(id, fingerprint.weights))


def _only_call(program: Program, module: nn.Module) -> ModuleCall | None:
    """The module's call, if there is just one, and it only computes from its first input."""
    calls = [call for call in program.calls if call.module is module]
    if len(calls) != 1 or not isinstance(calls[0].input, Value):
        return None
    first_input, ops = calls[0].input, _ops_of(program, calls[0])
    results = {value for op in ops for value in op.results}
    reads = {x for op in ops for x in op.reads if x.stored is None} - results
    outside = {first_input.storage, *(value.storage for value in program.stored)}
    is_steady = not any(op.random or op.opaque or op.bodies or op.writes & outside for op in ops)
    aliases = any(
        leaf.storage in outside for leaf in trees.leaves(calls[0].output) if isinstance(leaf, Value)
    )
    return calls[0] if reads == {first_input} and is_steady and not aliases else None


class SharedModule:
    """A module in both models, with the student's name for it and the teacher's."""

    def __init__(self, module: nn.Module, students_key: str, teachers_key: str) -> None:
        self.module, self._students_key = module, students_key
        # The teacher's variables for the module's input and output.
        self.variables = f"{teachers_key}:input", teachers_key
        self._proved: tuple[Program, _Proof | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedModule, (self.module, self._students_key, self.variables[1])

    def is_frozen(self, wanted: Sequence[str] = ()) -> bool:
        """Whether the student would run it just as the teacher does, and taps nothing inside it."""
        module, key = self.module, self._students_key
        inside = any(name.startswith((f"{key}.", f"{key}/")) for name in wanted)
        trains = any(x.requires_grad for x in module.parameters()) and torch.is_grad_enabled()
        is_eval = not any(part.training for part in all_modules(module))
        return is_eval and not (inside or trains or user_hook(module))

    def _prove(self, program: Program, input_tensor: Tensor) -> _Proof | None:
        call = _only_call(program, self.module)
        if call is None:
            return None
        try:
            alone = record(self.module, ((input_tensor,), {}), RecordOptions(frozen=True))
        except Exception:  # it needs more arguments
            return None
        ops = [step for step in alone.body.steps if isinstance(step, Op)]
        ours = _fingerprint(alone.body.inputs[0], ops, alone.calls[-1].output)
        theirs = _fingerprint(call.input, _ops_of(program, call), call.output)
        if (
            alone.obstacle
            or alone.filled_cache
            or "is_grad_enabled" in alone.names_read
            or ours != theirs
        ):
            return None
        return _Proof(alone, input_spec(input_tensor, strides=False))

    def output_for_student(
        self, program: Program | None, input_tensor: Any, output: Any
    ) -> "SharedOutput | None":
        """The teacher's output for the student to reuse, if that is proved safe.

        `program` is the recording that the teacher has just followed, if that is known.
        """
        if program is None or not isinstance(input_tensor, Tensor):
            return None
        if self._proved is None or self._proved[0] is not program:
            self._proved = program, self._prove(program, input_tensor)
        proof = self._proved[1]
        is_proved = proof is not None and proof.alone.holds()
        return (
            SharedOutput(self.module, proof, input_tensor, output) if proof and is_proved else None
        )


class SharedOutput:
    """The teacher's result for a shared module, which the student gets if all is still the same."""

    def __init__(self, module: nn.Module, proof: _Proof, input_tensor: Tensor, output: Any) -> None:
        self._module, self._proof, self._input, self._output = module, proof, input_tensor, output
        self._weights = WeightsWatch([x.stored for x in proof.alone.stored if x.stored is not None])
        self._is_unchanged: Callable[[], bool] = lambda: False

    def offer(self, stack: ExitStack, student: nn.Module) -> None:
        """Give the output to the student's next run, until `stack` closes."""
        stack.enter_context(replaced_forwards({self._module: self._forward}))
        before_call(stack, student, self._watch_state)

    def _watch_state(self, _: Any) -> None:
        """Start to guard the module's state, now that the run's own hooks are all in place."""
        self._is_unchanged = self._proof.alone.new_guard()

    def _forward(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first, *rest = *args, *kwargs.values()
        is_same = (
            not rest
            and isinstance(first, Tensor)
            and not (first.requires_grad or why_unguardable(first))
            and input_spec(first, strides=False) == self._proof.signature
            and self._is_unchanged()
            and self._weights.holds(also=(first == self._input).all())
        )
        return trees.map_tensors(Tensor.clone, self._output) if is_same else plain(*args, **kwargs)


def shared_modules(student: MergedModel, teacher: MergedModel) -> list[SharedModule]:
    """The student's modules that the teacher also has, and calls once, on one tensor."""
    names, shared = teacher.model.names, []
    if teacher.model.program.obstacle or student.model.program.obstacle:
        return []
    for module in _outermost(student.model.module, names.keys):
        key = names.keys[module]
        if list(module.parameters()) and _only_call(names.program, module):
            try:
                names.variable(f"{key}:input")
            except DistillError:
                continue
            shared.append(SharedModule(module, student.model.names.keys[module], key))
    return shared
