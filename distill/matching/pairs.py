"""Pair two models' variables by their structure."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from distill.graph import Variable
from distill.matching import tokens
from distill.matching.endings import Ending
from distill.matching.patterns import by_depth
from distill.matching.survey import Survey, VariableGroup, resolution

Role = Literal["hint", "memory", "features", "output"]
# Whether two variables can be lined up.
Fits = Callable[[Variable, Variable], bool]

_WORDS = {"stage": "stage", "layer": "layer", "state": "loop state", "memory": "loop memory"}


@dataclass(frozen=True)
class Proposal:
    student: Variable
    teacher: Variable
    role: Role
    reason: str
    # For outputs: the kinds of the two endings.
    kinds: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Run:
    """Pairs that follow each other in depth, and the teacher's other choices for them."""

    proposals: list[Proposal]
    candidates: list[Variable]


def _stride(survey: Survey, variable: Variable) -> float:
    """How many times the image's side has been halved."""
    image = tokens.source_of(survey.model, variable)
    area = math.prod(sorted(image.shape[1:])[-2:]) if image is not None else 1
    return math.log2(area / math.prod(resolution(variable)[-2:])) / 2


def _size(variable: Variable) -> str:
    return "x".join(map(str, resolution(variable)))


def _by_resolution(
    surveys: tuple[Survey, Survey], ours: Sequence[Variable], theirs: Sequence[Variable]
) -> list[Proposal]:
    pairs, free = [], list(theirs[:-1])
    for student in ours[:-1]:
        gaps = [abs(_stride(surveys[0], student) - _stride(surveys[1], x)) for x in free]
        if gaps and min(gaps) < 0.5:
            pairs.append((student, free.pop(gaps.index(min(gaps)))))
    pairs = pairs or list(zip(ours[-2::-1], theirs[-2::-1], strict=False))[::-1]
    proposals = []
    for student, teacher in [*pairs, (ours[-1], theirs[-1])]:
        sizes = " and ".join(dict.fromkeys(map(_size, (student, teacher))))
        proposals.append(Proposal(student, teacher, "hint", f"stage ends at {sizes}"))
    return proposals


def by_order(ours: Sequence[Variable], theirs: Sequence[Variable], *words: str) -> list[Proposal]:
    count = min(len(ours), len(theirs))
    role: Role = "memory" if "loop memory" in words else "hint"
    return [
        Proposal(
            ours[i],
            theirs[j],
            role,
            f"by depth: {words[0]} {i + 1} of {len(ours)}, {words[1]} {j + 1} of {len(theirs)}",
        )
        for i, j in zip(*(by_depth(range(len(x)), count) for x in (ours, theirs)), strict=True)
    ]


def _partners(surveys: tuple[Survey, Survey]) -> list[tuple[VariableGroup, VariableGroup]]:
    """Each of the student's groups with the teacher's that is most like it, deepest first."""
    found: list[tuple[VariableGroup, VariableGroup]] = []

    def traits(survey: Survey, group: VariableGroup) -> tuple[object, ...]:
        last = group.variables[-1]
        source = tokens.source_of(survey.model, last)
        origin = last.origin
        return group.name, source is not None and source.shape, origin, last.layout.backwards

    pairs = [
        (ours, theirs)
        for ours in reversed(surveys[0].groups)
        for theirs in reversed(surveys[1].groups)
        if ours.family == theirs.family and (ours.kind == "memory") == (theirs.kind == "memory")
    ]

    def likeness(pair: tuple[VariableGroup, VariableGroup]) -> list[bool]:
        same = [a == b for a, b in zip(*map(traits, surveys, pair), strict=True)]
        return same[1:] + same[:1]

    for ours, theirs in sorted(pairs, key=likeness, reverse=True):
        if not any(ours is taken[0] or theirs is taken[1] for taken in found):
            found.append((ours, theirs))
    return sorted(found, key=lambda pair: surveys[0].groups.index(pair[0]))


def hints(surveys: tuple[Survey, Survey], fits: Fits) -> Iterator[Run]:
    for ours, theirs in _partners(surveys):
        if ours.kind == theirs.kind == "stage":
            found = _by_resolution(surveys, ours.variables, theirs.variables)
        else:
            found = by_order(
                ours.variables, theirs.variables, _WORDS[ours.kind], _WORDS[theirs.kind]
            )
        if usable := [x for x in found if fits(x.student, x.teacher)]:
            yield Run(usable, surveys[1].candidates(theirs))


def _outputs(ours: Ending, theirs: Ending) -> Proposal:
    kinds = frozenset((ours.kind, theirs.kind))
    return Proposal(ours.variable, theirs.variable, "output", "what the models return", kinds)


def ends(surveys: tuple[Survey, Survey], fits: Fits) -> Iterator[Proposal]:
    """What the heads take, and what the models return."""
    ours, theirs = (survey.ending for survey in surveys)
    if ours is None or theirs is None:
        return
    same_shape = ours.variable.shape == theirs.variable.shape
    # Of a model without a head, the output is itself the features.
    one_has_head = (ours.features is None) != (theirs.features is None) and not same_shape
    first, second = (x.features or (x.variable if one_has_head else None) for x in (ours, theirs))
    if first and second and fits(first, second):
        yield Proposal(first, second, "features", "what the heads take")
    if same_shape or (not one_has_head and fits(ours.variable, theirs.variable)):
        yield _outputs(ours, theirs)
    for name, other in list(surveys[0].endings.items())[1:]:
        twin = surveys[1].endings.get(name)
        if twin and twin is not theirs and twin.variable.shape == other.variable.shape:
            yield _outputs(other, twin)
