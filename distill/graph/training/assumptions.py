"""What a traced step read beside its inputs, so that its graph knows when it is out of date."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from distill import trees
from distill.errors import GuardFailed
from distill.graph import attributes


def plain_attributes(model: nn.Module) -> dict[str, Any]:
    """The numbers, flags and texts that the model holds, by path."""
    held = attributes.attribute_values(model)
    return {path: value for path, value in held.items() if type(value) in trees.LITERALS}


@dataclass
class Assumptions:
    """The models' attributes and tensors, and the optimiser's options, as a graph assumed them."""

    models: Sequence[nn.Module]
    trained: nn.Module
    optimizer: Optimizer
    # The attributes that one step sets, such as a count of calls, with their new values.
    changes: Mapping[str, Any] = field(default_factory=dict)
    # The optimiser's state for each parameter that the step updates.
    states: Mapping[Tensor, Mapping[str, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._modes = self._current_modes()
        self._attributes = self._current_attributes()
        self._tensors = self._current_tensors()

    def _current_modes(self) -> list[bool]:
        return [module.training for module in self.trained.modules()]

    def _current_attributes(self) -> str:
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]
        groups = trees.map_tensors(Tensor.tolist, groups)
        return repr([groups, *map(plain_attributes, self.models)])  # as text, NaN equals NaN

    def _current_tensors(self) -> list[tuple[Any, ...]]:
        tensors = [x for model in self.models for x in (*model.parameters(), *model.buffers())]
        tensors += [x for state in self.optimizer.state.values() for x in trees.tensors_in(state)]
        return [(id(x), x.shape, x.dtype, x.device, x.requires_grad) for x in tensors]

    def are_current(self) -> bool:
        """Whether all is as it was traced. Raises if a module's mode has changed."""
        if self._modes != self._current_modes():
            raise GuardFailed(
                "This graph holds for the modules that the model had, in the modes that they "
                "were in. Call train() or eval() as then, or training_graph again."
            )
        same_attributes = self._attributes == self._current_attributes()
        return same_attributes and self._tensors == self._current_tensors()

    def finish_step(self) -> None:
        """Do what the step's Python would have done beside its ops."""
        if self.changes:
            attributes.rewrite_attributes(self.trained, self.changes.get)
        for parameter, state in self.states.items():
            if state:
                self.optimizer.state[parameter].update(state)
        self._tensors = self._current_tensors()
