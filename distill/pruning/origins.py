"""Find which of a teacher's channels each variable of its pruned student came from."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from distill.errors import DistillError, InputError
from distill.graph import Model, Names, Variable
from distill.pruning.analysis import Analysis, check_model
from distill.pruning.cells import Cells
from distill.pruning.indices import Kept
from distill.pruning.plan import Plan
from distill.pruning.removal import kept_of


def misfit(plan: Plan, teacher: Model, student: Model) -> str | None:
    """Why `plan` cannot have made this student from this teacher, if it cannot."""
    teacher_tensors, student_tensors = teacher.names.stored(), student.names.stored()
    for name, tensor in student_tensors.items():
        source, kept = teacher_tensors.get(plan.origin(name)), plan.kept.get(name)
        if source is None and kept is None:
            continue  # a part that the user has added
        if source is None or (kept and list(source.shape) != plan.shapes[name]):
            return f"{teacher.role} has no '{plan.origin(name)}' of shape {plan.shapes[name]}"
        if any(len(indices) != tensor.shape[axis] for axis, indices in (kept or {}).items()):
            return f"the student's '{name}' is {list(tensor.shape)}, which the plan does not make"
    if plan.kept and plan.kept.keys().isdisjoint(student_tensors):
        return "the student has none of its tensors"
    return None


class Origins:
    """Maps a pruned student's variables to the teacher's channels that they keep.

    A plan only tells of weights, so the teacher's channels are followed again, when needed.
    """

    def __init__(self, plan: Plan, teacher: Model) -> None:
        self.plan, self._teacher = plan, teacher

    def __reduce__(self) -> tuple[object, ...]:
        return Origins, (self.plan, self._teacher)

    @cached_property
    def _followed(self) -> tuple[Analysis, Names, NDArray[np.bool_]] | None:
        teacher = self._teacher
        analysis = Analysis(check_model(teacher.module), [teacher.example])
        facts = analysis.facts
        Cells(facts)  # it ties the pieces that pruning tied
        gone, cuts = np.zeros(facts.channels.count, bool), []
        for name, kept in self.plan.kept.items():
            if axes := facts.stored.get(id(analysis.tensors.get(self.plan.origin(name)))):
                cuts.append((axes, kept))
                for place, indices in kept.items():
                    gone[facts.channels.free(np.delete(axes[place], indices))] = True
        if any(kept_of(analysis, gone, axes) != kept for axes, kept in cuts):
            return None  # on this example, the channels hang together otherwise
        return analysis, Names(analysis.model, teacher.role, analysis.runs[0].program), gone

    def _kept(self, name: str) -> Kept | None:
        if not self.plan.kept or self._followed is None:
            return None if self.plan.kept else {}
        analysis, names, gone = self._followed
        try:
            variable = names.variable(name)
        except DistillError:
            return None
        if variable is None or variable.value is None:
            return None
        # A loop's steps, or a packed batch, add an axis after the first.
        added = len(variable.shape) - len(variable.value.shape)
        kept = kept_of(analysis, gone, analysis.facts.axes.get(variable.value, ()))
        is_vector = len(variable.value.shape) == 1
        return {axis + added if axis or is_vector else axis: kept[axis] for axis in kept}

    def between(self, student: Variable, teacher: Variable) -> Kept | None:
        """The indices that make the teacher's variable the student's, if there are any."""
        kept = self._kept(teacher.name)
        if kept is None or kept != self._kept(self.plan.origin(student.name)):
            return None
        shape = [len(kept[axis]) if axis in kept else n for axis, n in enumerate(teacher.shape)]
        return kept if shape == list(student.shape) else None


def origins_for(plan: object, teachers: list[Model], student: Model) -> list[Origins | None]:
    """`Origins` for the first teacher that the plan fits, and None for each of the others."""
    origins: list[Origins | None] = [None] * len(teachers)
    if plan is None:
        return origins
    if not isinstance(plan, Plan):
        raise InputError(f"plan is the .plan that prune() returns, not a {type(plan).__name__}.")
    faults = [misfit(plan, teacher, student) for teacher in teachers]
    if None not in faults:
        raise InputError(f"The plan is not of these two models: {faults[0]}.")
    origins[faults.index(None)] = Origins(plan, teachers[faults.index(None)])
    return origins
