"""Route the inputs of a call to the student, and to each teacher."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distill import trees
from distill.arguments import Arguments
from distill.errors import InputError, nearest
from distill.routing import Signature

Source = str | Callable[..., Any]


@dataclass(frozen=True)
class Inputs:
    """The inputs of one call, each under its name."""

    values: dict[str, Any]
    # The name of the input at each position of the student's `forward`, given or not.
    positions: tuple[str, ...]
    # How many of them were given by position.
    count: int
    # Keywords that only a loss asked for. `**kwargs` does not catch them.
    reserved: Collection[str]

    @property
    def keywords(self) -> list[str]:
        return list(self.values)[self.count :]


def name_inputs(
    student: Signature, args: tuple[Any, ...], keywords: dict[str, Any], reserved: Collection[str]
) -> Inputs:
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


def _bind(
    declared: Signature, inputs: Inputs, given: dict[str, Any], taken: set[str], by_position: bool
) -> Arguments:
    """Fill the arguments that `given` leaves open: by name, else by position.

    Without `by_position`, only required arguments take an input by position.
    """
    values, given = inputs.values, dict(given)
    taken = taken | (set(declared.names) & values.keys())
    for position, name in enumerate(declared.names):
        source = inputs.positions[position] if position < len(inputs.positions) else None
        # An optional argument that the student also declares is simply one that was left out.
        wanting = name in declared.required or (by_position and name not in inputs.positions)
        if name in given:
            continue
        if name in values:
            given[name] = values[name]
        elif wanting and name in declared.positional and source in values and source not in taken:
            given[name] = values[source]
            taken.add(source)
    rest = [name for name in inputs.positions[: inputs.count] if name not in taken]
    if not declared.more_args:
        count = max(declared.positional_only, inputs.count)
        rest, spare = [], rest
    else:
        count, spare = len(declared.positional), []
    args = []
    for name in declared.positional[:count]:
        if name not in given:
            break
        args.append(given.pop(name))
    if declared.more_keywords:
        left = [name for name in inputs.keywords if name not in taken]
        # Arguments by position have no place in a `forward(self, **kwargs)` but under their names.
        left += [] if declared.positional else spare
        given = {name: values[name] for name in left if name not in inputs.reserved} | given
    return (*args, *(values[name] for name in rest)), given


class Feed:
    """Makes one teacher's arguments from the inputs of a call."""

    def __init__(self, role: str, teacher: nn.Module, sources: Mapping[str, Source]) -> None:
        self._role = role
        self._declared = Signature.of(teacher)
        self._sources = dict(sources)
        # The teacher's own device and dtype, where they are not the student's.
        self.placement: tuple[torch.device | str | None, torch.dtype | None] | None = None
        self._functions = {
            name: Signature.of(source) for name, source in sources.items() if callable(source)
        }
        for name, source in sources.items():
            if name not in self._declared.names and not self._declared.more_keywords:
                raise InputError(
                    f"data_name_map names '{name}', but the forward of {role} takes "
                    f"{list(self._declared.names)}. Its keys are the teacher's arguments."
                )
            if not isinstance(source, str) and not callable(source):
                raise InputError(f"data_name_map['{name}'] must be an input's name or a function.")

    @property
    def asks_for(self) -> set[str]:
        """The names of the inputs that it would take."""
        named = {source for source in self._sources.values() if isinstance(source, str)}
        return named.union(self._declared.names, *(f.names for f in self._functions.values()))

    def _computed(self, name: str, function: Callable[..., Any], inputs: Inputs) -> Any:
        declared = self._functions[name]
        if declared.names == ("inputs",) and "inputs" not in inputs.values:
            return function(dict(inputs.values))
        args, keywords = _bind(declared, inputs, {}, set(), by_position=False)
        self._require(
            declared, args, keywords, inputs, f"The function for '{name}' in data_name_map"
        )
        return function(*args, **keywords)

    def _require(
        self, declared: Signature, args: tuple[Any, ...], keywords: Any, inputs: Inputs, who: str
    ) -> None:
        if missing := declared.required - {*declared.positional[: len(args)], *keywords}:
            raise InputError(
                f"{who} needs '{min(missing)}', but the inputs are {list(inputs.values)}. Pass it "
                "by keyword, or say in data_name_map where it comes from."
            )

    def __call__(self, inputs: Inputs) -> Arguments:
        given, taken = {}, set()
        for name, source in self._sources.items():
            if not isinstance(source, str):
                with torch.no_grad():
                    given[name] = self._computed(name, source, inputs)
            elif source in inputs.values:
                given[name] = inputs.values[source]
                taken.add(source)
            elif source not in inputs.positions or name in self._declared.required:
                raise InputError(
                    f"data_name_map takes '{name}' from '{source}', but there is no such input. "
                    f"Nearest: {', '.join(nearest(source, inputs.values))}."
                )
        args, keywords = _bind(self._declared, inputs, given, taken, by_position=True)
        self._require(self._declared, args, keywords, inputs, f"The forward of {self._role}")
        return self.placed((args, keywords))

    def placed(self, arguments: Arguments) -> Arguments:
        if self.placement is None:
            return arguments
        device, dtype = self.placement
        moved: Arguments = trees.copy_tensors(
            arguments, lambda x: x.to(device, dtype if x.is_floating_point() else None)
        )
        return moved


def teachers_own(feeds: Iterable[Feed | None]) -> set[str]:
    """The inputs called `teacher_...` that data_name_map hands on. No `**kwargs` catches them."""
    named = (name for feed in feeds if feed is not None for name in feed.asks_for)
    return {name for name in named if name.startswith("teacher_")}
