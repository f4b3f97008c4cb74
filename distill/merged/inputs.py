"""Route the inputs of a call to the student, and to each teacher."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from distill import trees
from distill.arguments import Arguments
from distill.batch import TEACHER
from distill.errors import InputError, nearest
from distill.routing import Inputs, Signature, bind

# Where a teacher's argument comes from: an input's name, or a function of the inputs.
Source = str | Callable[..., Any]


def name_inputs(
    student: Signature, args: tuple[Any, ...], keywords: dict[str, Any], reserved: Collection[str]
) -> Inputs:
    """Name each input of a call as the student's `forward` does."""
    extra = len(args) - len(student.positional)
    if extra > 0 and not student.more_args:
        raise InputError(
            f"The student's forward takes {len(student.positional)} inputs by position "
            f"({', '.join(student.positional)}), not {len(args)}. Give labels and masks by keyword."
        )
    positions = (*student.positional, *(f"arg{index}" for index in range(extra)))
    values = dict(zip(positions, args, strict=False))
    if twice := values.keys() & keywords.keys():
        raise InputError(f"The input '{min(twice)}' is given both by position and by keyword.")
    return Inputs(values | keywords, positions, len(args), reserved)


def student_arguments(student: Signature, inputs: Inputs) -> Arguments:
    """The inputs that the student's `forward` takes, passed as they were in the call."""
    if missing := student.required - inputs.values.keys():
        raise InputError(
            f"The student's forward needs '{min(missing)}', but the inputs are "
            f"{list(inputs.values)}. Several arguments go in a tuple or dict; one that is itself "
            "a tuple or dict goes in a tuple of its own."
        )
    keywords = {
        name: inputs.values[name]
        for name in inputs.keywords
        if name in student.names or (student.more_keywords and name not in inputs.reserved)
    }
    return tuple(inputs.values.values())[: inputs.count], keywords


def _check_complete(signature: Signature, arguments: Arguments, inputs: Inputs, who: str) -> None:
    args, keywords = arguments
    if missing := signature.required - {*signature.positional[: len(args)], *keywords}:
        raise InputError(
            f"{who} needs '{min(missing)}', but the inputs are {list(inputs.values)}. Pass it "
            "by keyword, or say in data_name_map where it comes from."
        )


class TeacherInputs:
    """Makes one teacher's arguments from the inputs of a call."""

    def __init__(self, role: str, teacher: nn.Module, sources: Mapping[str, Source]) -> None:
        self._role = role
        self._signature = Signature.of(teacher)
        self._sources = dict(sources)
        # The teacher's own device and dtype, where they are not the student's.
        self.placement: tuple[torch.device | str | None, torch.dtype | None] | None = None
        # What autocast lowers its ops to, where the student's are not.
        self.autocast_dtype: torch.dtype | None = None
        self._functions = {
            name: Signature.of(source) for name, source in sources.items() if callable(source)
        }
        for name, source in sources.items():
            if name not in self._signature.names and not self._signature.more_keywords:
                raise InputError(
                    f"data_name_map names '{name}', but the forward of {role} takes "
                    f"{list(self._signature.names)}. Its keys are the teacher's arguments."
                )
            if not isinstance(source, str) and not callable(source):
                raise InputError(f"data_name_map['{name}'] must be an input's name or a function.")

    @property
    def asks_for(self) -> set[str]:
        """The names of the inputs that it would take."""
        named = {source for source in self._sources.values() if isinstance(source, str)}
        return named.union(self._signature.names, *(f.names for f in self._functions.values()))

    def _computed(self, name: str, function: Callable[..., Any], inputs: Inputs) -> Any:
        signature = self._functions[name]
        if signature.names == ("inputs",) and "inputs" not in inputs.values:
            return function(dict(inputs.values))
        args, keywords = bind(signature, inputs, {}, (), fill_optional=False)
        who = f"The function for '{name}' in data_name_map"
        _check_complete(signature, (args, keywords), inputs, who)
        return function(*args, **keywords)

    def __call__(self, inputs: Inputs) -> Arguments:
        mapped, used = {}, set()
        for name, source in self._sources.items():
            if not isinstance(source, str):
                with torch.no_grad():
                    mapped[name] = self._computed(name, source, inputs)
            elif source in inputs.values:
                mapped[name] = inputs.values[source]
                used.add(source)
            elif source not in inputs.positions or name in self._signature.required:
                raise InputError(
                    f"data_name_map takes '{name}' from '{source}', but there is no such input. "
                    f"Nearest: {', '.join(nearest(source, inputs.values))}."
                )
        arguments = bind(self._signature, inputs, mapped, used, fill_optional=True)
        _check_complete(self._signature, arguments, inputs, f"The forward of {self._role}")
        return self.placed(arguments)

    def placed(self, arguments: Arguments) -> Arguments:
        """The arguments on the teacher's device and in its dtype."""
        if self.placement is None:
            return arguments
        device, dtype = self.placement
        moved: Arguments = trees.copy_tensors(
            arguments, lambda x: x.to(device, dtype if x.is_floating_point() else None)
        )
        return moved


def teacher_only_inputs(feeds: Iterable[TeacherInputs | None]) -> set[str]:
    """The inputs called `teacher_...` that data_name_map hands on. No `**kwargs` catches them."""
    named = (name for feed in feeds if feed is not None for name in feed.asks_for)
    return {name for name in named if name.startswith(TEACHER)}
