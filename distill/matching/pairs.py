"""Pair two models' variables by their structure."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from distill.graph import Variable
from distill.matching import tokens
from distill.matching.endings import Ending
from distill.matching.lookup import by_depth
from distill.matching.survey import Survey, VariableGroup, resolution

PairRole = Literal["hint", "memory", "features", "output"]
# Whether two variables can be lined up.
Fits = Callable[[Variable, Variable], bool]

_WORDS = {"stage": "stage", "layer": "layer", "state": "loop state", "memory": "loop memory"}


@dataclass(frozen=True)
class Proposal:
    """A student's variable and a teacher's to put a loss on, and why."""

    student: Variable
    teacher: Variable
    role: PairRole
    reason: str
    # For outputs: the kinds of the two endings.
    kinds: frozenset[str] = frozenset()


@dataclass(frozen=True)
class PairSequence:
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
    surveys: tuple[Survey, Survey], students: Sequence[Variable], teachers: Sequence[Variable]
) -> list[Proposal]:
    pairs, free = [], list(teachers[:-1])
    for student in students[:-1]:
        gaps = [abs(_stride(surveys[0], student) - _stride(surveys[1], x)) for x in free]
        if gaps and min(gaps) < 0.5:
            pairs.append((student, free.pop(gaps.index(min(gaps)))))
    pairs = pairs or list(zip(students[-2::-1], teachers[-2::-1], strict=False))[::-1]
    proposals = []
    for student, teacher in [*pairs, (students[-1], teachers[-1])]:
        sizes = " and ".join(dict.fromkeys(map(_size, (student, teacher))))
        proposals.append(Proposal(student, teacher, "hint", f"stage ends at {sizes}"))
    return proposals


def by_order(
    students: Sequence[Variable], teachers: Sequence[Variable], *words: str
) -> list[Proposal]:
    """Pair two lists at even depths. `words` say what each side's variables are, for the reason."""
    count = min(len(students), len(teachers))
    role: PairRole = "memory" if "loop memory" in words else "hint"
    positions = (by_depth(range(len(side)), count) for side in (students, teachers))
    proposals = []
    for i, j in zip(*positions, strict=True):
        depths = f"{words[0]} {i + 1} of {len(students)}, {words[1]} {j + 1} of {len(teachers)}"
        proposals.append(Proposal(students[i], teachers[j], role, f"by depth: {depths}"))
    return proposals


def _partners(surveys: tuple[Survey, Survey]) -> list[tuple[VariableGroup, VariableGroup]]:
    """Each of the student's groups with the teacher's that is most like it, deepest first."""
    partners: list[tuple[VariableGroup, VariableGroup]] = []

    def traits(survey: Survey, group: VariableGroup) -> tuple[object, ...]:
        last = group.variables[-1]
        source = tokens.source_of(survey.model, last)
        origin = last.origin
        return group.name, source is not None and source.shape, origin, last.layout.backwards

    pairs = [
        (student, teacher)
        for student in reversed(surveys[0].groups)
        for teacher in reversed(surveys[1].groups)
        if student.family == teacher.family
        and (student.kind == "memory") == (teacher.kind == "memory")
    ]

    def likeness(pair: tuple[VariableGroup, VariableGroup]) -> list[bool]:
        same = [a == b for a, b in zip(*map(traits, surveys, pair), strict=True)]
        return same[1:] + same[:1]

    for student, teacher in sorted(pairs, key=likeness, reverse=True):
        if not any(student is taken[0] or teacher is taken[1] for taken in partners):
            partners.append((student, teacher))
    return sorted(partners, key=lambda pair: surveys[0].groups.index(pair[0]))


def hints(surveys: tuple[Survey, Survey], fits: Fits) -> Iterator[PairSequence]:
    """The pairs of inner variables that can be lined up, for each two groups that are alike."""
    for student, teacher in _partners(surveys):
        if student.kind == teacher.kind == "stage":
            proposals = _by_resolution(surveys, student.variables, teacher.variables)
        else:
            proposals = by_order(
                student.variables, teacher.variables, _WORDS[student.kind], _WORDS[teacher.kind]
            )
        if usable := [x for x in proposals if fits(x.student, x.teacher)]:
            yield PairSequence(usable, surveys[1].candidates(teacher))


def _outputs(student: Ending, teacher: Ending) -> Proposal:
    kinds = frozenset((student.kind, teacher.kind))
    return Proposal(student.variable, teacher.variable, "output", "what the models return", kinds)


def ends(surveys: tuple[Survey, Survey], fits: Fits) -> Iterator[Proposal]:
    """The pairs of what the heads take, and of what the models return."""
    student, teacher = (survey.ending for survey in surveys)
    if student is None or teacher is None:
        return
    same_shape = student.variable.shape == teacher.variable.shape
    # Of a model without a head, the output is itself the features.
    one_has_head = (student.features is None) != (teacher.features is None) and not same_shape
    first, second = (
        end.features or (end.variable if one_has_head else None) for end in (student, teacher)
    )
    if first and second and fits(first, second):
        yield Proposal(first, second, "features", "what the heads take")
    if same_shape or (not one_has_head and fits(student.variable, teacher.variable)):
        yield _outputs(student, teacher)
    for name, other in list(surveys[0].endings.items())[1:]:
        namesake = surveys[1].endings.get(name)
        if namesake and namesake is not teacher and namesake.variable.shape == other.variable.shape:
            yield _outputs(other, namesake)
