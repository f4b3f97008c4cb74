"""What a loop trains: a merged program that is called with batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distill.arguments import CallArgs
from distill.batch import INPUT, LABELS, SAMPLED, Batch, mask_key, student_view, teacher_view
from distill.data.batches import Part
from distill.errors import InputError
from distill.merged import Merged, Result, merge
from distill.merged.joining import without_teacher
from distill.merged.terms.splitting import SplitBatch
from distill.routing import Signature
from distill.tasks import BaseTask
from distill.train import counts
from distill.train.devices.ranks import Ranks

View = Callable[[Batch], Batch]


def role_of(name: str) -> str:
    """What a run calls the teacher of this name: `teacher`, or `teacher_big` among several."""
    return f"teacher_{name}" if name else "teacher"


class Feeder:
    """Turns a batch into the arguments of a merged program, with each model's from the task."""

    def __init__(
        self,
        task: BaseTask,
        student: nn.Module,
        teachers: Mapping[str, nn.Module],
        view: View = student_view,
    ) -> None:
        """`view` gives the student's form of a batch: a teacher's, while that is pretrained."""
        self._task, self._student, self._teachers, self.view = task, student, teachers, view
        self.has_teachers = bool(teachers)
        self._student_takes = {*Signature.of(student).names, INPUT} - {LABELS}
        self._positional = {name: Signature.of(x).positional for name, x in teachers.items()}

    def _teacher_inputs(self, name: str, batch: Batch, student_args: Any) -> dict[str, Any]:
        """By the names of its arguments. Those that have none are the student's."""
        args, keywords = self._task.inputs(self._teachers[name], teacher_view(batch, name))
        positional = self._positional[name]
        if any(all(arg is not x for x in student_args) for arg in args[len(positional) :]):
            raise InputError(
                "A teacher whose forward takes *args cannot have inputs of its own. Give its "
                "arguments names, or give both models the same preprocessing."
            )
        return dict(zip(positional, args, strict=False)) | keywords

    def inputs(self, batch: Batch) -> CallArgs:
        """The student's arguments, and each teacher's under that teacher's prefix."""
        args, keywords = self._task.inputs(self._student, self.view(batch))
        keywords = dict(keywords)
        for name in self._teachers:
            for argument, value in self._teacher_inputs(name, batch, args).items():
                keywords[f"{role_of(name)}_{argument}"] = value
        return CallArgs(tuple(args), keywords)

    def data_name_map(self, example: Batch) -> dict[str, dict[str, str]]:
        """For `merge`: where each teacher finds its arguments among `inputs`."""
        args = self.inputs(example).args
        return {
            name: {
                key: f"{role_of(name)}_{key}" for key in self._teacher_inputs(name, example, args)
            }
            for name in self._teachers
        }

    def for_losses(self, batch: Batch) -> dict[str, Any]:
        """The entries that no argument stands for, which a loss may name as target or mask."""
        entries = self.view(batch).items()
        return {key: x for key, x in entries if key not in self._student_takes and key != SAMPLED}


class Objective(nn.Module):
    """A merged program on batches, and the root that DDP or FSDP wraps.

    It is called with a function to run, so that every use of the model goes through the wrapper.
    """

    def __init__(self, merged: Merged, feeder: Feeder, example: Batch, padded: bool) -> None:
        super().__init__()
        self.merged, self.feeder, self._padded = merged, feeder, padded
        merged.allow_keywords(*feeder.for_losses(example))

    @classmethod
    def distilling(
        cls,
        teachers: Mapping[str, nn.Module],
        student: nn.Module,
        task: BaseTask,
        example: Batch,
        padded: bool,
        place: Callable[[nn.Module, Any], Any] = lambda _, inputs: inputs,
        **options: Any,
    ) -> "Objective":
        """The student with its teachers, and no losses yet. `options` are those of `merge`.

        `place` brings a teacher's inputs to where that teacher is.
        """
        feeder = Feeder(task, student, teachers)
        sources = feeder.data_name_map(example)
        args, keywords = feeder.inputs(example)
        for name, teacher in teachers.items():
            keywords |= place(teacher, {key: keywords[key] for key in sources[name].values()})
        merged = merge(
            teachers, student, CallArgs(args, keywords), data_name_map=sources, **options
        )
        return cls(merged, feeder, example, padded)

    @classmethod
    def supervised(
        cls,
        model: nn.Module,
        task: BaseTask,
        view: View,
        example: Batch,
        padded: bool,
        optimize: Any,
    ) -> "Objective":
        """One model alone, with the task's loss."""
        feeder = Feeder(task, model, {}, view)
        inputs = feeder.inputs(example)
        merged = without_teacher(model, inputs, task, LABELS, mask_key(view(example)), optimize)
        return cls(merged, feeder, example, padded)

    @property
    def model(self) -> nn.Module:
        return self.merged.student

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def term_names(self) -> list[str]:
        return [term.name for term in self.merged.terms.active()]

    def call(self, batch: Batch) -> CallArgs:
        """The merged program's arguments for a step."""
        args, keywords = self.feeder.inputs(batch)
        return CallArgs(args, self.feeder.for_losses(batch) | keywords)

    def result(self, batch: Batch) -> Result:
        args, keywords = self.call(batch)
        with ExitStack() as undo:
            if SAMPLED in batch:
                for term in self.merged.terms.all():
                    if term.all_links()[0].ends.target == LABELS:
                        undo.callback(setattr, term, "weight", term.weight)
                        term.weight = 0.0
            result: Result = self.merged(*args, **keywords)
        return result

    def fetch(self, names: Sequence[str], batch: Batch) -> dict[str, Any]:
        args, keywords = self.feeder.inputs(batch)
        return self.merged.fetch(names, *args, **keywords)

    def split(self, ranks: Ranks) -> SplitBatch:
        """The context of a step that has several parts, or runs on several ranks."""
        return SplitBatch(self.merged.terms, ranks.all_reduce if ranks.count > 1 else None)

    def counted(self, by_term: Mapping[str, Tensor], part: Part, device: torch.device) -> Tensor:
        """A part's counts in the terms' order: 0 for one that was skipped, and in a filler."""
        by_term = by_term if part.size else {}
        return counts.stacked([by_term.get(name, 0) for name in self.term_names()], device)

    def _planned_counts(self, part: Part) -> list[Tensor | int] | None:
        """Numbers in proportion to the terms' counts, if the batch alone tells them."""
        planned: list[Tensor | int] = []
        for term in self.merged.terms.active():
            count = counts.planned(self.merged, term, part, self._padded)
            if count is None:
                return None
            planned.append(count if part.size else 0)
        return planned

    def fractions(
        self, parts: Sequence[Part], split: SplitBatch, ranks: Ranks, device: torch.device
    ) -> Tensor:
        """Prepare a step. Returns each part's share of each term's count, as `[parts, terms]`."""
        planned = [row for part in parts if (row := self._planned_counts(part)) is not None]
        must_run = len(planned) < len(parts)
        runs = [partial(self, self.result, part.batch) for part in parts]
        fillers = [index for index, part in enumerate(parts) if not part.size]
        rehearsed = split.prepare(runs, fillers, count=must_run)
        if must_run:
            rows = [self.counted(*pair, device) for pair in zip(rehearsed, parts, strict=True)]
        else:
            rows = [counts.stacked(row, device) for row in planned]
        table = torch.stack(rows)
        totals = table.sum(0)
        ranks.all_reduce(totals)
        return counts.fractions(table, totals)
