"""A pruning plan: all that is needed to make the student from a model of the teacher's class."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from distill.errors import InputError
from distill.files import write_text
from distill.graph import (
    AnyModule,
    deep_copy,
    is_count,
    rewrite_attributes,
    sharing_copy,
    tensor_like,
    tensors_of,
)
from distill.pruning.analysis import check_model
from distill.pruning.indices import Kept, selected
from distill.pruning.parametrizations import keep_weights

_FORMAT, VERSION = "distill.plan", 1


def _are_indices(value: Any) -> bool:
    if not isinstance(value, list) or not value or any(type(x) is not int for x in value):
        return False
    return value[0] >= 0 and value == sorted(set(value))


@dataclass(repr=False)
class Plan:
    """All names but those in `layers` are the student's."""

    # State-dict key -> axis -> the indices that stay. What keeps all of its own is left out.
    kept: dict[str, Kept] = field(default_factory=dict)
    # The same, for tensors outside the state dict.
    unsaved: dict[str, Kept] = field(default_factory=dict)
    # The teacher's shape of each of those tensors.
    shapes: dict[str, list[int]] = field(default_factory=dict)
    # The path of each size that Python holds -> the student's.
    sizes: dict[str, int] = field(default_factory=dict)
    # A container of repeated layers -> the positions of those that stay.
    layers: dict[str, list[int]] = field(default_factory=dict)
    # How many layers each of those has in the teacher.
    depths: dict[str, int] = field(default_factory=dict)
    # Like `layers`, for a list with an entry for each layer.
    lists: dict[str, list[int]] = field(default_factory=dict)

    def __repr__(self) -> str:
        stacks = "".join(f", {len(own)} layers left in {x}" for x, own in self.layers.items())
        return f"Plan({len(self.kept)} tensors cut, {len(self.sizes)} sizes changed{stacks})"

    def origin(self, name: str) -> str:
        """The teacher's name for one of the student's modules, variables or tensors."""
        for stack, positions in self.layers.items():
            rest = name.removeprefix(f"{stack}." if stack else "")
            digits = len(rest) - len(rest.lstrip("0123456789"))
            if (rest != name or not stack) and digits and int(rest[:digits]) < len(positions):
                return f"{name.removesuffix(rest)}{positions[int(rest[:digits])]}{rest[digits:]}"
        return name

    def _without_layers(self, model: AnyModule) -> AnyModule:
        model = sharing_copy(model) if self.layers else model
        for name, positions in self.layers.items():
            stack = dict(model.named_modules()).get(name)
            if stack is None or len(stack._modules) != self.depths[name]:
                depth = self.depths[name]
                raise InputError(f"The plan does not fit: '{name}' should have {depth} layers.")
            layers = [list(stack._modules.items())[position] for position in positions]
            stack._modules.clear()
            for index, (key, layer) in enumerate(layers):
                stack._modules[str(index) if key.isdecimal() else key] = layer
        return model

    def shallower(self, model: AnyModule) -> AnyModule:
        """For a plan that only drops layers: the student, with the model's own tensors."""
        return self._resized(self._without_layers(model)) if self.layers else model

    def _resized(self, made: AnyModule) -> AnyModule:
        waiting = {*self.sizes, *self.lists}

        def change(path: str, value: Any) -> Any:
            if path in self.sizes and (value is None or is_count(value)):
                value = self.sizes[path]
            elif path in self.lists and isinstance(value, list | tuple):
                value = type(value)(x for i, x in enumerate(value) if i in self.lists[path])
            else:
                return value
            waiting.discard(path)
            return value

        rewrite_attributes(made, change)
        if waiting:
            raise InputError(f"The plan does not fit: the model has no size '{min(waiting)}'.")
        return made

    def apply(self, model: AnyModule) -> AnyModule:
        """The student, as a new model with the kept weights of `model`, which stays as it is."""
        check_model(model)
        made, cuts = self._without_layers(model), self.kept | self.unsaved
        tensors = tensors_of(made)
        for name in cuts:
            # A cache that the teacher had filled need not be there.
            if name in tensors or name in self.kept:
                shape = list(tensors[name].shape) if name in tensors else "missing"
                if shape != self.shapes[name]:
                    raise InputError(
                        f"The plan does not fit: '{name}' is {shape}, not {self.shapes[name]}. "
                        "Give a model that is built as the teacher was."
                    )

        def cut(name: str, tensor: Tensor) -> Tensor:
            data = tensor.detach()
            return tensor_like(tensor, selected(data, cuts[name]) if name in cuts else data.clone())

        student = deep_copy(made, cut)
        keep_weights(made, student, cuts)
        return self._resized(student)

    def to_json(self) -> str:
        entries = {"format": _FORMAT, "version": VERSION, **vars(self)}
        return json.dumps(entries, separators=(",", ":"))

    def save(self, path: str | Path) -> None:
        write_text(path, self.to_json())

    @classmethod
    def load(cls, path: str | Path) -> "Plan":
        entries = read_versioned(Path(path).expanduser(), _FORMAT, VERSION, "pruning plan")
        try:
            plan = cls(**entries)
            for cuts in (plan.kept, plan.unsaved):
                cuts |= {x: {int(axis): own for axis, own in cuts[x].items()} for x in cuts}
            fault = plan._fault()
        except (TypeError, ValueError, AttributeError, KeyError, IndexError) as error:
            fault = f"{type(error).__name__}: {error}"
        if fault:
            raise InputError(f"The pruning plan '{path}' is damaged: {fault}.")
        return plan

    def _fault(self) -> str | None:
        for name, kept in (self.kept | self.unsaved).items():
            for axis, own in kept.items():
                if axis < 0 or not _are_indices(own) or own[-1] >= self.shapes[name][axis]:
                    return f"'{name}' keeps indices that it does not have"
        wrong = [x for x, own in (self.layers | self.lists).items() if not _are_indices(own)]
        wrong = wrong or [x for x, own in self.layers.items() if own[-1] >= self.depths[x]]
        wrong += [x for x, size in self.sizes.items() if type(size) is not int or size < 0]
        return f"'{wrong[0]}' has a value that it cannot have" if wrong else None


def read_versioned(path: Path, format: str, version: int, title: str) -> dict[str, Any]:
    """The entries of a JSON file of ours, less its format and version."""
    try:
        entries = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the {title} '{path}': {error}") from error
    if not isinstance(entries, dict) or entries.pop("format", None) != format:
        raise InputError(f"'{path}' is no {title}.")
    if (found := entries.pop("version", None)) != version:
        raise InputError(
            f"'{path}' has format version {found!r}, but this distill reads {version}. Upgrade it."
        )
    return entries
