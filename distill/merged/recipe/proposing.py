"""`merged.match()`: pairs of variables by structure, by patterns, or by similarity on data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from distill.errors import InputError, ShapeMismatch
from distill.graph import Variable
from distill.losses import MSE, Loss, masks
from distill.matching import cka, pairs, tokens
from distill.matching.pairs import PairSequence, Proposal
from distill.matching.survey import Survey
from distill.merged.members import MergedModel, MergedModels
from distill.merged.terms.adapting import AdapterOptions, choose
from distill.merged.terms.pairing import unpacked
from distill.merged.views.pictures import Similarity

MOST_BATCHES = 16
# Runs both models on one batch. Gives the named variables, and the batch's mask if it has one.
Fetch = Callable[[list[str], Any], tuple[dict[str, Any], Tensor | None]]


@dataclass(frozen=True)
class TeacherMatch:
    """The pairs between the student and one teacher."""

    teacher: MergedModel
    surveys: tuple[Survey, Survey]
    proposals: list[Proposal]


def fits(
    members: MergedModels, teacher: MergedModel, loss: Loss, ours: Variable, theirs: Variable
) -> bool:
    """Whether `add_loss` would take the pair, and its positions mean the same on both sides."""
    models = members.student.model, teacher.model
    if len(ours.shape) > 2 and tokens.compare(models, (ours, theirs)).differ:
        return False
    try:
        with torch.device("meta"):
            choose(loss, models, ours, theirs, AdapterOptions())
    except ShapeMismatch:
        return False
    return True


def _by_patterns(
    student: MergedModel, teacher: MergedModel, ours: str, theirs: str
) -> PairSequence:
    sides = []
    for member, pattern in ((student, ours), (teacher, theirs)):
        names = member.expand(pattern)
        sides.append([x for name in names if (x := member.variable(name)) is not None])
    if teacher.origins is not None and ours == theirs:
        return _by_origin(teacher, sides[0], "hint")
    return PairSequence(pairs.by_order(sides[0], sides[1], "layer", "layer"), sides[1])


def _by_origin(
    teacher: MergedModel, variables: Iterable[Variable], role: pairs.PairRole
) -> PairSequence:
    """Each variable of a pruned student with the one that it was cut from."""
    assert teacher.origins is not None
    named = ((x, teacher.origins.plan.origin(x.name)) for x in variables)
    origins = [(x, teacher.variable(name)) for x, name in named if teacher.knows(name)]
    proposals = [Proposal(x, theirs, role, "pruned from it") for x, theirs in origins if theirs]
    return PairSequence(proposals, [proposal.teacher for proposal in proposals])


def _role(kind: str) -> pairs.PairRole:
    return "memory" if kind == "memory" else "hint"


def _samples(value: Any, variable: Variable, mask: Tensor | None) -> Tensor:
    """A variable's value with its batch first, and zero where it is padding."""
    features = unpacked(value)[0]
    if not isinstance(features, Tensor):
        raise InputError(f"A batch did not reach '{variable.name}'. Match on batches that do.")
    layout = variable.layout
    features = features.permute(layout.axes.index("b"), *layout.positions, layout.axes.index("c"))
    if (
        mask is not None
        and mask.ndim > 1
        and mask.shape == features.shape[: mask.ndim][: features.ndim - 1]
    ):
        keep = masks.spread(mask, features, features.ndim - 1)
        # Centred first. Else the samples' lengths would make every pair of layers look alike.
        count = keep.expand_as(features[..., :1]).sum().clamp(min=1)
        mean = masks.zeroed(features.float(), keep).flatten(0, -2).sum(0) / count
        features = masks.zeroed(features - mean, keep)
    return features


def _measure_cka(
    groups: list[list[tuple[str, Variable]]],
    student_counts: list[int],
    batches: list[Any],
    fetch: Fetch,
) -> list[cka.CKAAccumulator]:
    """The CKA within each group, between its first `student_counts` variables and the rest."""
    measures = [
        cka.CKAAccumulator(count, len(group) - count)
        for count, group in zip(student_counts, groups, strict=True)
    ]
    enough = False
    for batch in batches:
        values, mask = fetch([name for group in groups for name, _ in group], batch)
        for measure, group in zip(measures, groups, strict=True):
            samples = [_samples(values[name], variable, mask) for name, variable in group]
            if len(samples[0]) >= cka.LEAST_SAMPLES:
                measure.add(samples)
                enough = True
    if not enough:
        raise InputError(
            f"To measure similarity, a batch needs {cka.LEAST_SAMPLES} samples or more."
        )
    return measures


def _by_similarity(
    runs: list[PairSequence],
    teacher: MergedModel,
    fit: pairs.Fits,
    batches: list[Any],
    fetch: Fetch,
) -> Iterator[PairSequence]:
    sides = [([x.student for x in run.proposals], run.candidates) for run in runs]
    named = [
        [*((x.name, x) for x in ours), *((teacher.prefix + x.name, x) for x in theirs)]
        for ours, theirs in sides
    ]
    measures = _measure_cka(named, [len(ours) for ours, _ in sides], batches, fetch) if runs else []
    for run, (ours, theirs), measure in zip(runs, sides, measures, strict=True):
        scores = measure.matrix().tolist()
        allowed = [
            [score if fit(student, x) else -torch.inf for score, x in zip(row, theirs, strict=True)]
            for row, student in zip(scores, ours, strict=True)
        ]
        chosen = zip(run.proposals, cka.best_in_order(allowed), scores, strict=True)
        proposals = []
        for pair, column, row in chosen:
            reason = f"CKA {row[column]:.2f}, in order of depth"
            proposals.append(replace(pair, teacher=theirs[column], reason=reason))
        yield replace(run, proposals=proposals)


def similarity(
    student: Survey, matches: list[TeacherMatch], batches: Any, fetch: Fetch
) -> Similarity:
    """The CKA of each of the student's layers with each of the teachers'."""

    def layers(survey: Survey, prefix: str) -> list[tuple[str, Variable]]:
        variables = (x for group in survey.groups for x in survey.candidates(group))
        return [(prefix + variable.name, variable) for variable in variables]

    ours = layers(student, "")
    theirs = [x for match in matches for x in layers(match.surveys[1], match.teacher.prefix)]
    if not (ours and theirs):
        raise InputError("To measure similarity, each model needs a layer before its head.")
    (measure,) = _measure_cka([ours + theirs], [len(ours)], _as_batches(batches), fetch)
    return Similarity([name for name, _ in ours], [name for name, _ in theirs], measure.matrix())


def _as_batches(batches: Any) -> list[Any]:
    if isinstance(batches, Tensor | Mapping):
        return [batches]
    first_batches = list(islice(batches, MOST_BATCHES)) if isinstance(batches, Iterable) else []
    if not first_batches or isinstance(batches, str):
        raise InputError("batches holds at least one batch, each like the example's inputs.")
    return first_batches


def propose(
    members: MergedModels,
    survey: Survey,
    fetch: Fetch,
    batches: Any,
    ours: str | None,
    theirs: str | None,
) -> list[TeacherMatch]:
    """The pairs for each teacher: by the patterns `ours` and `theirs`, or else by structure."""
    student = members.student
    ours, theirs = ours or theirs, theirs or ours
    teachers = (
        dict.fromkeys(members.teachers, "") if theirs is None else members.find_teachers(theirs)
    )
    samples = None if batches is None else _as_batches(batches)
    matches = []
    for teacher, pattern in teachers.items():
        surveys = survey, Survey(teacher.model)
        fit = partial(fits, members, teacher, MSE())
        if ours is None:
            runs, outputs = list(pairs.hints(surveys, fit)), list(pairs.ends(surveys, fit))
            if teacher.origins is not None:
                runs = [
                    _by_origin(teacher, group.variables, _role(group.kind))
                    for group in survey.groups
                ]
        else:
            runs, outputs = [_by_patterns(student, teacher, ours, pattern)], []
            for proposal in runs[0].proposals:  # raises what add_loss would
                with torch.device("meta"):
                    models = student.model, teacher.model
                    choose(MSE(), models, proposal.student, proposal.teacher, AdapterOptions())
        if samples is not None and teacher.origins is None:
            runs = list(_by_similarity(runs, teacher, fit, samples, fetch))
        inner = [proposal for run in runs for proposal in run.proposals]
        paired = [proposal.student for proposal in inner]
        taken = {x.value for x in paired if x.value and x.shape == x.value.shape}
        outputs = [x for x in outputs if x.role == "output" or x.student.value not in taken]
        matches.append(TeacherMatch(teacher, surveys, inner + outputs))
    return matches
