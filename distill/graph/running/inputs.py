"""Copy a call's arguments, with the objects among them that hold tensors, such as a graph."""

import copy
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill import trees


class _Replacing(TorchFunctionMode):
    """A function mode under which `deepcopy` replaces each tensor by what `function` gives."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._function, self.met_a_tensor = function, False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        self.met_a_tensor = True
        return self._function(args[0])


def map_inputs(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with `function` applied to each tensor, those inside objects included."""
    if isinstance(value, Tensor):
        return function(value)
    if (parts := trees.parts_of(value, 0)) is not None:
        return trees.rebuild(value, {key: map_inputs(function, x) for key, x in parts.items()})
    if trees.is_plain(value) or isinstance(value, nn.Module):
        return value
    try:
        with _Replacing(function) as replacing:
            copied = copy.deepcopy(value)
    except (TypeError, copy.Error, pickle.PicklingError):  # it holds a lock or a file, say
        return trees.map_tensors(function, value)
    return copied if replacing.met_a_tensor else value


def input_tensors(value: Any) -> list[Tensor]:
    """The tensors that `map_inputs` reaches, each once."""
    tensors: dict[int, Tensor] = {}
    map_inputs(lambda tensor: tensors.setdefault(id(tensor), tensor), value)
    return list(tensors.values())


def copied_inputs(value: Any, copier: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    """A copy that a model may change. A tensor that is given twice is still one tensor."""
    copies = {id(tensor): copier(tensor) for tensor in input_tensors(value)}
    return map_inputs(lambda tensor: copies.get(id(tensor), tensor), value)
