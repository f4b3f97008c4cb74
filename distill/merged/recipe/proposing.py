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
from distill.matching.pairs import Proposal, Run
from distill.matching.survey import Survey
from distill.merged.members import Member, Members
from distill.merged.terms.adapting import AdapterOptions, choose
from distill.merged.terms.pairing import unpacked
from distill.merged.views.pictures import Similarity

MOST_BATCHES = 16
# Runs both models on one batch. Gives the named variables, and the batch's mask if it has one.
Fetch = Callable[[list[str], Any], tuple[dict[str, Any], Tensor | None]]


@dataclass(frozen=True)
class Match:
    """The pairs between the student and one teacher."""

    teacher: Member
    surveys: tuple[Survey, Survey]
    proposals: list[Proposal]


def fits(members: Members, teacher: Member, loss: Loss, ours: Variable, theirs: Variable) -> bool:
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


def _by_patterns(student: Member, teacher: Member, ours: str, theirs: str) -> Run:
    sides = []
    for member, pattern in ((student, ours), (teacher, theirs)):
        names = member.expand(pattern)
        sides.append([x for name in names if (x := member.variable(name)) is not None])
    if teacher.origins is not None and ours == theirs:
        return _by_origin(teacher, sides[0], "hint")
    return Run(pairs.by_order(sides[0], sides[1], "layer", "layer"), sides[1])


def _by_origin(teacher: Member, variables: Iterable[Variable], role: pairs.Role) -> Run:
    """Each variable of a pruned student with the one that it was cut from."""
    assert teacher.origins is not None
    named = ((x, teacher.origins.plan.origin(x.name)) for x in variables)
    found = [(x, teacher.variable(name)) for x, name in named if teacher.knows(name)]
    proposals = [Proposal(x, theirs, role, "pruned from it") for x, theirs in found if theirs]
    return Run(proposals, [proposal.teacher for proposal in proposals])


def _samples(value: Any, variable: Variable, mask: Tensor | None) -> Tensor:
    """Batch first, and zero where it is padding."""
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
        mean = masks.zeroed(features.float(), keep).flatten(0, -2).sum(0) / keep.expand_as(
            features[..., :1]
        ).sum().clamp(min=1)
        features = masks.zeroed(features - mean, keep)
    return features


def _tallied(
    named: list[list[tuple[str, Variable]]], ours: list[int], batches: list[Any], fetch: Fetch
) -> list[cka.Similarity]:
    """For each list of variables, whose first so many are the student's."""
    tallies = [
        cka.Similarity(count, len(own) - count) for count, own in zip(ours, named, strict=True)
    ]
    enough = False
    for batch in batches:
        values, mask = fetch([name for own in named for name, _ in own], batch)
        for tally, own in zip(tallies, named, strict=True):
            samples = [_samples(values[name], variable, mask) for name, variable in own]
            if len(samples[0]) >= cka.LEAST_SAMPLES:
                tally.add(samples)
                enough = True
    if not enough:
        raise InputError(
            f"To measure similarity, a batch needs {cka.LEAST_SAMPLES} samples or more."
        )
    return tallies


def _by_similarity(
    runs: list[Run], teacher: Member, fit: pairs.Fits, batches: list[Any], fetch: Fetch
) -> Iterator[Run]:
    sides = [([x.student for x in run.proposals], run.candidates) for run in runs]
    named = [
        [*((x.name, x) for x in ours), *((teacher.prefix + x.name, x) for x in theirs)]
        for ours, theirs in sides
    ]
    tallies = _tallied(named, [len(ours) for ours, _ in sides], batches, fetch) if runs else []
    for run, (ours, theirs), tally in zip(runs, sides, tallies, strict=True):
        scores = tally.matrix().tolist()
        allowed = [
            [score if fit(x, y) else -torch.inf for score, y in zip(row, theirs, strict=True)]
            for row, x in zip(scores, ours, strict=True)
        ]
        chosen = zip(run.proposals, cka.best_in_order(allowed), scores, strict=True)
        yield replace(
            run,
            proposals=[
                replace(
                    x, teacher=theirs[column], reason=f"CKA {row[column]:.2f}, in order of depth"
                )
                for x, column, row in chosen
            ],
        )


def similarity(own: Survey, matches: list[Match], batches: Any, fetch: Fetch) -> Similarity:
    def layers(survey: Survey, prefix: str) -> list[tuple[str, Variable]]:
        found = (x for group in survey.groups for x in survey.candidates(group))
        return [(prefix + variable.name, variable) for variable in found]

    ours, theirs = (
        layers(own, ""),
        [x for m in matches for x in layers(m.surveys[1], m.teacher.prefix)],
    )
    if not (ours and theirs):
        raise InputError("To measure similarity, each model needs a layer before its head.")
    (tally,) = _tallied([ours + theirs], [len(ours)], _as_batches(batches), fetch)
    return Similarity([name for name, _ in ours], [name for name, _ in theirs], tally.matrix())


def _as_batches(batches: Any) -> list[Any]:
    if isinstance(batches, Tensor | Mapping):
        return [batches]
    found = list(islice(batches, MOST_BATCHES)) if isinstance(batches, Iterable) else []
    if not found or isinstance(batches, str):
        raise InputError("batches holds at least one batch, each like the example's inputs.")
    return found


def propose(
    members: Members, own: Survey, fetch: Fetch, batches: Any, ours: str | None, theirs: str | None
) -> list[Match]:
    student = members.student
    ours, theirs = ours or theirs, theirs or ours
    teachers = (
        dict.fromkeys(members.teachers, "") if theirs is None else members.find_teachers(theirs)
    )
    given = None if batches is None else _as_batches(batches)
    matches = []
    for teacher, pattern in teachers.items():
        surveys = own, Survey(teacher.model)
        fit = partial(fits, members, teacher, MSE())
        if ours is None:
            runs, ends = list(pairs.hints(surveys, fit)), list(pairs.ends(surveys, fit))
            if teacher.origins is not None:
                runs = [
                    _by_origin(teacher, x.variables, "memory" if x.kind == "memory" else "hint")
                    for x in own.groups
                ]
        else:
            runs, ends = [_by_patterns(student, teacher, ours, pattern)], []
            for proposal in runs[0].proposals:  # raises what add_loss would
                with torch.device("meta"):
                    models = student.model, teacher.model
                    choose(MSE(), models, proposal.student, proposal.teacher, AdapterOptions())
        if given is not None and teacher.origins is None:
            runs = list(_by_similarity(runs, teacher, fit, given, fetch))
        found = [proposal for run in runs for proposal in run.proposals]
        taken = {
            x.student.value
            for x in found
            if x.student.value and x.student.shape == x.student.value.shape
        }
        ends = [x for x in ends if x.role == "output" or x.student.value not in taken]
        matches.append(Match(teacher, surveys, found + ends))
    return matches
