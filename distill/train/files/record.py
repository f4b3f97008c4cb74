"""`run.json`: what a run learned on, so that no later use of its folder can mean something else."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from distill.errors import ConfigError, DataError, InputError

FILE = "run.json"
_FORMAT, VERSION = "distill.run", 1


def new_run_advice(folder: Path) -> str:
    weights = shlex.quote(f"student.weights={folder / 'student.safetensors'}")
    return f"To train on from its student, start a new run with {weights} in place of resume=."


def _compared(preprocess: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Without where a tokeniser was loaded from, which changes when a folder is moved."""
    if preprocess is None:
        return None
    return {key: value for key, value in preprocess.items() if key != "source"}


@dataclass(frozen=True)
class RunRecord:
    """A run's task, classes and preprocessing, with fingerprints of its data and its teachers."""

    task: str
    # Their names in the order of the student's outputs, if the data has any.
    classes: list[str] | None
    # By role: "student", "teacher", or "teacher_<name>".
    preprocess: dict[str, dict[str, Any] | None]
    # By split: its number of `samples`, if it has a length, and its `fingerprint`.
    data: dict[str, dict[str, Any]]
    # By role: a fingerprint of the weights. One that the run trains has none until then.
    teachers: dict[str, str | None]

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": VERSION, **asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str, path: Path) -> "RunRecord":
        try:
            fields = json.loads(text)
            if fields.pop("format") != _FORMAT or fields.pop("version") > VERSION:
                raise ValueError("it is from a newer distill, or from another program")
            record = cls(**fields)
            if not all(
                isinstance(x, dict) for x in (record.preprocess, record.data, record.teachers)
            ):
                raise ValueError("it is damaged")
            if not all(isinstance(name, str) for name in record.classes or ()):
                raise ValueError("its classes are no list of names")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read {path} as a run's record: {error}") from error
        return record

    def check_task(self, task: str, folder: Path) -> None:
        if task != self.task:
            raise ConfigError(
                f"The run in {folder} was trained for the task '{self.task}', but this data's is "
                f"'{task}'. Give it the same task, or choose another output_dir."
            )

    def check_preprocess(self, role: str, now: Mapping[str, Any] | None, folder: Path) -> None:
        if role not in self.preprocess:
            raise ConfigError(
                f"The run in {folder} has {', '.join(self.preprocess)}, but no {role}."
            )
        if _compared(now) != _compared(self.preprocess[role]):
            raise ConfigError(
                f"The run in {folder} preprocessed the {role}'s input with "
                f"{self.preprocess[role]}, but now it would be {now}. Give it the same, or choose "
                "another output_dir."
            )

    def check_teacher(self, role: str, fingerprint: str, folder: Path) -> None:
        if self.teachers.get(role) not in (None, fingerprint):
            raise ConfigError(
                f"The {role}'s weights are not those that the run in {folder} learned from. Give "
                f"it the same {role}, in the same teacher_precision. {new_run_advice(folder)}"
            )

    def check_data(self, now: Mapping[str, Mapping[str, Any]], folder: Path) -> None:
        """The test data may change, since nothing was learned or chosen on it."""
        for split in ("train", "validation"):
            before, after = self.data.get(split, {}), now.get(split, {})
            if before == after:
                continue
            counts = before.get("samples", 0), after.get("samples", 0)
            change = "Its fingerprint differs: samples, their labels or their order do."
            if counts[0] != counts[1]:
                change = "It had {} samples, and has {}.".format(*counts)
            raise DataError(
                f"The {split} data has changed since the run in {folder} began. {change} Put it "
                f"back as it was. {new_run_advice(folder)}"
            )
