"""A pruning plan: all that is needed to make the student from a model of the teacher's class."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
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
from distill.pruning.json_files import JsonFormat
from distill.pruning.parametrizations import keep_weights


@dataclass(repr=False)
class Plan:
    """What a student keeps of its teacher: indices of tensors, sizes and layers.

    All names but those in `layers` are the student's.
    """

    # State-dict key -> axis -> the indices that stay. A tensor that stays whole is left out.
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
        stacks = "".join(f", {len(kept)} layers left in {x}" for x, kept in self.layers.items())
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
        """The student of a plan that only drops layers. It shares the model's tensors."""
        return self._resized(self._without_layers(model)) if self.layers else model

    def _resized(self, model: AnyModule) -> AnyModule:
        waiting = {*self.sizes, *self.lists}

        def change(path: str, value: Any) -> Any:
            if path in self.sizes and (value is None or is_count(value)):
                value = self.sizes[path]
            elif path in self.lists and isinstance(value, list | tuple):
                if self.lists[path][-1] >= len(value):
                    raise InputError(f"The plan does not fit: '{path}' has {len(value)} entries.")
                value = type(value)(value[position] for position in self.lists[path])
            else:
                return value
            waiting.discard(path)
            return value

        rewrite_attributes(model, change)
        if waiting:
            raise InputError(f"The plan does not fit: the model has no size '{min(waiting)}'.")
        return model

    def apply(self, model: AnyModule) -> AnyModule:
        """The student, as a new model with the kept weights of `model`, which stays as it is."""
        check_model(model)
        shallow, cuts = self._without_layers(model), self.kept | self.unsaved
        tensors = tensors_of(shallow)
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

        student = deep_copy(shallow, cut)
        keep_weights(shallow, student, cuts)
        return self._resized(student)

    def to_json(self) -> str:
        return _FORMAT.dumps(vars(self))

    def save(self, path: str | Path) -> None:
        write_text(path, self.to_json())

    @classmethod
    def load(cls, path: str | Path) -> "Plan":
        """Read a saved plan. A damaged one is an `InputError`."""
        path = Path(path).expanduser()
        entries = _FORMAT.read(path)
        if fault := next(_faults(entries), None):
            raise _FORMAT.damaged(path, fault)
        plan = cls(**entries)
        for cuts in (plan.kept, plan.unsaved):
            for name, kept in cuts.items():
                cuts[name] = {int(axis): indices for axis, indices in kept.items()}
        return plan


_FORMAT = JsonFormat(
    name="distill.plan",
    version=1,
    keys=[entry.name for entry in fields(Plan)],
    title="pruning plan",
    remedy="Restore it from a copy, or prune the teacher again.",
)


def _are_counts(value: object) -> bool:
    return isinstance(value, list) and all(type(x) is int and x >= 0 for x in value)


def _are_indices(value: Any, size: float) -> bool:
    """Whether `value` is some rising indices below `size`."""
    return bool(value) and _are_counts(value) and value == sorted(set(value)) and value[-1] < size


def _faults(entries: Mapping[str, Any]) -> Iterator[str]:
    """What is wrong with a file's entries. Read only the first, on which the later ones build."""
    yield from (f"'{key}' is no mapping" for key, x in entries.items() if not isinstance(x, dict))
    plan = Plan(**entries)
    counts = [(name, [count]) for name, count in (*plan.sizes.items(), *plan.depths.items())]
    for name, numbers in (*counts, *plan.shapes.items()):
        if not _are_counts(numbers):
            yield f"'{name}' has a size that is no whole number from 0"
    for name, kept in (*plan.kept.items(), *plan.unsaved.items()):
        if name not in plan.shapes or not isinstance(kept, dict):
            yield f"'{name}' needs a shape, and a mapping of axes to indices"
        sizes = {str(axis): size for axis, size in enumerate(plan.shapes[name])}
        for axis, indices in kept.items():
            if not _are_indices(indices, sizes.get(str(axis), 0)):
                yield (
                    f"'{name}' of shape {plan.shapes[name]} keeps indices on axis {axis} that are "
                    "out of range, repeated or not rising whole numbers"
                )
    for name, positions in plan.layers.items():
        if not _are_indices(positions, plan.depths.get(name, 0)):
            yield f"'{name}' keeps the layers {positions}, not rising positions within its depth"
    for name, positions in plan.lists.items():
        if not _are_indices(positions, math.inf):
            yield f"'{name}' keeps the entries {positions}, not rising positions from 0"
