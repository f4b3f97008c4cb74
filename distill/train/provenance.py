"""Make a run's record from its data and models, and hold them to the record that it has."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from distill.data.classes import class_names
from distill.data.fingerprints import digest, fingerprint
from distill.data.preprocess import describe
from distill.train.devices.hardware import DTYPES
from distill.train.files import record
from distill.train.files.folder import RunFolder
from distill.train.objective import role_of
from distill.train.spec import RunSpec


class Provenance:
    """Keeps `run.json`. A run from before there were records is neither checked nor given one."""

    def __init__(self, spec: RunSpec, folder: RunFolder, teachers: Mapping[str, nn.Module]) -> None:
        self._spec, self._folder, self._teachers = spec, folder, teachers

    def _preprocess(self) -> dict[str, dict[str, Any] | None]:
        forms = self._spec.batches.preprocessing
        teachers = {role_of(name): forms.of_teacher(name) for name in self._teachers}
        return {role: describe(x) for role, x in ({"student": forms.student} | teachers).items()}

    def _data(self) -> dict[str, dict[str, Any]]:
        described = {}
        for split, samples in self._spec.batches.data.by_name().items():
            length = len(samples) if hasattr(samples, "__len__") else None
            described[split] = {"samples": length, "fingerprint": fingerprint(samples)}
        return described

    def _teacher_fingerprint(self, name: str, student: nn.Module) -> str:
        """As the teacher runs, in its own precision; without what trains as part of the student."""
        dtype = DTYPES[self._spec.settings.teacher_precision]
        shared = set(map(id, student.state_dict(keep_vars=True).values()))
        weights = (
            digest(x.to(dtype) if dtype and x.is_floating_point() else x)
            for x in self._teachers[name].state_dict(keep_vars=True).values()
            if isinstance(x, Tensor) and id(x) not in shared
        )
        return digest(*weights)

    def about_student(self) -> dict[str, Any]:
        """What whoever deploys the student needs to know."""
        classes, preprocess = class_names(self._spec.batches.data), self._preprocess()["student"]
        return {"task": self._spec.task.name, "classes": classes, "preprocess": preprocess}

    def begin(self) -> None:
        """Write a new run's record; or check that a resumed one has the same data and inputs."""
        folder, ranks = self._folder, self._spec.ranks
        if folder.predates_records():
            return
        saved, data = folder.read_record(), ranks.by_the_leader(self._data)
        if saved is not None:
            self.check_inputs(of_teachers=True)
            saved.check_data(data, folder.path)
            return
        classes, roles = class_names(self._spec.batches.data), map(role_of, self._teachers)
        made = record.RunRecord(
            self._spec.task.name, classes, self._preprocess(), data, dict.fromkeys(roles)
        )
        folder.save_text(record.FILE, made.to_json())

    def check_inputs(self, of_teachers: bool) -> None:
        """That the task and the preprocessing are the run's. Its classes were applied earlier."""
        if (saved := self._folder.read_record()) is not None:
            saved.check_task(self._spec.task.name, self._folder.path)
            for role, preprocess in self._preprocess().items():
                if of_teachers or role == "student":
                    saved.check_preprocess(role, preprocess, self._folder.path)

    def check_teachers(self, student: nn.Module, save: bool) -> None:
        """That they are the run's. With `save`, a record that has none yet takes these."""
        if (saved := self._folder.read_record()) is None:
            return
        fingerprints: dict[str, str | None] = {}
        for name in self._teachers:
            now = self._spec.ranks.by_the_leader(partial(self._teacher_fingerprint, name, student))
            saved.check_teacher(role_of(name), now, self._folder.path)
            fingerprints[role_of(name)] = now
        if save and fingerprints != saved.teachers:
            self._folder.save_text(record.FILE, replace(saved, teachers=fingerprints).to_json())
