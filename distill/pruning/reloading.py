"""Check that a Hugging Face student comes back the same from its config and its weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from distill import trees
from distill.arguments import Arguments
from distill.graph import Interception, copied_inputs, runnable_copy
from distill.pruning import huggingface
from distill.pruning.analysis import results_in
from distill.pruning.check import Trace, first_difference, sample
from distill.pruning.runs import probing

# The same kernels run on the same weights, so this only allows for threads and atomic adds.
_TOLERANCE = 1e-5


def _ties(model: nn.Module) -> list[str]:
    """The further names of parameters that have several."""
    first_names = dict(model.named_parameters())
    return [x for x, _ in model.named_parameters(remove_duplicate=False) if x not in first_names]


def _rebuilt(student: nn.Module) -> nn.Module | None:
    """What `from_pretrained` would give, sharing the student's weights."""
    rebuilt = huggingface.built_without_weights(student, huggingface.saved_config(student))
    weights = student.state_dict()
    shapes = {key: weight.shape for key, weight in rebuilt.state_dict().items()}
    if shapes != {key: x.shape for key, x in weights.items()} or _ties(rebuilt) != _ties(student):
        return None
    rebuilt.load_state_dict(weights, assign=True)
    buffers = dict(student.named_buffers(remove_duplicate=False))
    for name, buffer in list(rebuilt.named_buffers(remove_duplicate=False)):
        owner, _, key = name.rpartition(".")
        setattr(rebuilt.get_submodule(owner), key, buffer.to(buffers.get(name, buffer)))
    return rebuilt


def _settings(model: nn.Module, names: Collection[str]) -> dict[tuple[str, str], Any]:
    """The plain, public attributes of these names that the model's modules hold."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name in names and name != "training" and not name.startswith("_")
        if type(value) in trees.LITERALS
    }


def _trace(model: nn.Module, arguments: Arguments) -> Trace:
    trace = Trace()

    def observe(key: str, output: Any) -> None:
        trace[key, len(trace)] = list(map(sample, trees.tensors_in(results_in(output))))

    with probing(model, training=False):
        observe("", Interception().run(model, arguments, observe))
    return trace


@dataclass(frozen=True)
class ReloadCheck:
    """Rebuilds a student from its config, and compares the two module by module.

    A constructor may derive a number from a size or from a layer's place, as Gemma's embedding
    scale is. The student holds the teacher's number, and a reloaded one would not.
    """

    examples: Sequence[Arguments]
    # The attributes that the model's code names. An example need not show their effect: it may
    # be shorter than a sliding window, say.
    names_read: Collection[str]

    def passes(self, student: nn.Module) -> bool:
        if huggingface.config_of(student) is None:
            return False
        student = runnable_copy(student)
        try:
            rebuilt = _rebuilt(student)
            return rebuilt is not None and self._agree(student, runnable_copy(rebuilt))
        except Exception:  # each config and each model refuses wrong sizes with another error
            return False

    def _agree(self, student: nn.Module, rebuilt: nn.Module) -> bool:
        for example in self.examples:
            arguments = _moved_like(student, example)
            expected, actual = (_trace(model, arguments) for model in (student, rebuilt))
            if first_difference(expected, actual, _TOLERANCE) is not None:
                return False
        held, derived = (_settings(model, self.names_read) for model in (student, rebuilt))
        return all(held.get(key, value) == value for key, value in derived.items())


def _moved_like(student: nn.Module, arguments: Arguments) -> Any:
    """The arguments on the student's device and in its dtype, which may have changed since."""
    weight = next(student.parameters())
    return copied_inputs(
        arguments, lambda x: x.to(weight if x.is_floating_point() else weight.device)
    )
