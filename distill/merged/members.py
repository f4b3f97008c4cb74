"""The models of a merged program, and the merged names that span them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from distill.errors import ALL_VARIABLES, InputError, NameClash, UnknownVariable, nearest
from distill.graph import (
    BlockKind,
    Model,
    Teacher,
    Variable,
    described_by_sibling,
    distinct_tensors,
)
from distill.matching import lookup
from distill.merged.inputs import TeacherInputs
from distill.pruning.origins import Origins


@dataclass(frozen=True)
class BlockInfo:
    """A model's main block, or a loop or branch in it."""

    name: str
    kind: BlockKind
    # Whether it runs as the model's own Python, and not as copied ops.
    live: bool
    why: str
    parent: str | None = None
    # The `file:line` of a loop or branch, or the class of a stock RNN.
    origin: str = ""

    def __repr__(self) -> str:
        place = f" in {self.parent}" if self.parent else ""
        if self.origin:
            place += f", at {self.origin}"
        state = "live" if self.live else "copied"
        return f"{self.name}: {self.kind} block{place}, {state} ({self.why})"


@dataclass(frozen=True, eq=False)
class MergedModel:
    """One model of a merged program. The student has no prefix and needs no feed."""

    model: Model
    prefix: str = ""
    feed: TeacherInputs | None = None
    # Its key in a dict of teachers.
    key: str = ""
    # If the student was pruned from this teacher.
    origins: Origins | None = None

    def variables(self) -> Iterator[Variable]:
        for variable in self.model.names.variables().values():
            yield replace(
                variable, name=self.prefix + variable.name, block=self.prefix + variable.block
            )

    def blocks(self) -> Iterator[BlockInfo]:
        live, why = self.model.live, self.model.why
        for block in self.model.names.blocks.values():
            parent = self.prefix + block.parent.name if block.parent else None
            yield BlockInfo(self.prefix + block.name, block.kind, live, why, parent, block.origin)

    def knows(self, name: str) -> bool:
        """Whether a name or a pattern is about something of this model's."""
        names = self.model.names
        return bool(lookup.matches(name, names)) if lookup.is_pattern(name) else names.has(name)

    def expand(self, name: str) -> list[str]:
        """The names that a pattern stands for, in either mode; or the name alone."""
        if lookup.is_pattern(name) and lookup.misses_layers(name, self.model.names):
            self.model.try_other_mode()
        return lookup.expand(name, self.model.names)

    def variable(self, name: str) -> Variable | None:
        """A variable of this model's, looked for in both modes and then at a layer's siblings."""
        try:
            variable = self.model.names.variable(name)
        except UnknownVariable:
            if not self.model.try_other_mode():
                raise
            variable = self.model.names.variable(name)
        if variable is None and self.model.try_other_mode():
            variable = self.model.names.variable(name)
        return variable or described_by_sibling(name, self.model.names)


class MergedModels:
    """The student and its teachers, and the look-up of merged names in them.

    It is not a module, which keeps the teachers out of `parameters()` and `state_dict()`.
    """

    def __init__(self, student: MergedModel, teachers: list[MergedModel]) -> None:
        self.student, self.teachers = student, teachers
        self._owners: dict[str, tuple[MergedModel, str]] = {}
        self._listing: tuple[int, dict[str, Variable]] = 0, {}
        self._give_examples()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._give_examples()  # the models of a copy are recorded anew

    def _give_examples(self) -> None:
        for member in self:
            member.model.names.inputs = distinct_tensors(member.model.example)

    def __iter__(self) -> Iterator[MergedModel]:
        """The models in the order that they run: the teachers, then the student."""
        return iter((*self.teachers, self.student))

    def variables(self) -> dict[str, Variable]:
        known = sum(len(member.model.names) for member in self)
        if known != self._listing[0]:
            members = (self.student, *self.teachers)
            self._listing = known, {x.name: x for member in members for x in member.variables()}
        return self._listing[1]

    def keep_live(self, to_the_end: bool) -> None:
        for member in self.teachers:
            assert isinstance(member.model, Teacher)
            member.model.keep_live("keep_live() was called")
            member.model.may_stop = not to_the_end

    def plan_run(self) -> None:
        """Have the teachers fold their weights from the first step, where they will at all.

        A resumed run's first steps then round as they did in the unbroken one.
        """
        for member in self.teachers:
            assert isinstance(member.model, Teacher)
            member.model.is_planned = True

    def check_names(self) -> None:
        """Raise if two models would share a merged name."""
        owners: dict[str, MergedModel] = {}
        for member in self:
            for name in (member.prefix + name for name in member.model.names.stems()):
                other = owners.setdefault(name, member)
                if other is not member:
                    raise NameClash(
                        f"'{name}' would name a variable of both {other.model.role} and "
                        f"{member.model.role}. Choose another name_prefix."
                    )

    def owner(self, name: str) -> tuple[MergedModel, str] | None:
        """The model that a merged name is about, and the name as that model knows it."""
        for member in self:
            local_name = name.removeprefix(member.prefix)
            if name.startswith(member.prefix) and member.model.names.has(local_name):
                return member, local_name
        return None

    def find(self, name: str) -> tuple[MergedModel, str]:
        """The model that a merged name is about, and its name there. An unknown name raises."""
        if not isinstance(name, str):
            raise InputError(f"A variable's name is a string such as 'layer2', not {name!r}.")
        if name not in self._owners:
            owner = self.owner(name)
            if owner is None and self.student.model.try_other_mode():
                owner = self.owner(name)
            if owner is None:
                raise self._unknown(name, self, "the merged program")
            try:
                owner[0].model.names.tap(owner[1])
            except UnknownVariable:
                owner[0].model.try_other_mode()
                owner[0].model.names.tap(owner[1])
            self._owners[name] = owner
        return self._owners[name]

    def find_teachers(self, name: str) -> dict[MergedModel, str]:
        """The teachers meant by an own name, a merged name or `key.name`, with their own names."""
        if not isinstance(name, str):
            raise InputError(f"A variable's name is a string such as 'layer2', not {name!r}.")
        owners = {member: name for member in self.teachers if member.knows(name)}
        if len(owners) == 1:
            return owners
        for member in self.teachers:
            for prefix in (member.prefix, f"{member.key}."):
                if name.startswith(prefix) and member.knows(name[len(prefix) :]):
                    return {member: name[len(prefix) :]}
        if owners:
            return owners
        if len(self.teachers) == 1:
            return {self.teachers[0]: name}  # whose own error lists the nearest names
        raise self._unknown(name, self.teachers, "the teachers")

    @staticmethod
    def _unknown(name: str, members: Iterable[MergedModel], where: str) -> UnknownVariable:
        known = {x.name: x for m in members for x in m.variables() if x.kind in ("module", "op")}
        listed = ", ".join(str(known[near]) for near in nearest(name, known))
        return UnknownVariable(
            f"There is no variable '{name}' in {where}.\nNearest: {listed}. {ALL_VARIABLES}"
        )

    def wanted(self, names: Iterable[str]) -> dict[MergedModel, dict[str, str]]:
        """For each model, its own name of each merged name that is its."""
        wanted: dict[MergedModel, dict[str, str]] = {member: {} for member in self}
        for name in names:
            member, local_name = self.find(name)
            wanted[member][name] = local_name
        return wanted
