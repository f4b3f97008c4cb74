"""What a loop trains: a student with its teacher, or one model on its labels alone."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distill.arguments import CallArgs
from distill.batch import LABELS, TEACHER, Batch, main_output
from distill.data.batches import Part
from distill.losses import Task
from distill.merged import Merged, Result, merge
from distill.merged.terms.splitting import SplitBatch
from distill.merged.terms.term import Terms
from distill.train import counts
from distill.train.devices.ranks import Ranks
from distill.train.routing import Route
from distill.train.sampling import SAMPLED


class Program(nn.Module):
    """The root that DDP or FSDP wraps. Called with a job, so that every use goes through it."""

    # What a checkpoint holds, and the model in it.
    trained: nn.Module

    def __init__(self, trained: nn.Module, route: Route) -> None:
        super().__init__()
        self.trained, self.route = trained, route

    @property
    def model(self) -> nn.Module:
        return self.trained.get_submodule("student")

    def losses(self) -> list[nn.Module]:
        """All that is trained but the model."""
        return [module for module in self.trained.children() if module is not self.model]

    def term_names(self) -> list[str]:
        raise NotImplementedError

    def result(self, batch: Batch) -> Result:
        raise NotImplementedError

    def planned_counts(self, part: Part) -> list[Tensor | int] | None:
        """Numbers in proportion to the terms' counts, if the batch alone tells them."""
        raise NotImplementedError

    def forward(self, job: Callable[..., Any], *args: Any) -> Any:
        return job(*args)

    def output(self, batch: Batch) -> Any:
        args, keywords = self.route(batch)
        return self.model(*args, **keywords)

    def split(self, ranks: Ranks) -> SplitBatch:
        """The context of a step that has several parts, or runs on several ranks."""
        terms = self.trained.terms if isinstance(self.trained, Merged) else Terms(self.model)
        return SplitBatch(terms, ranks.all_reduce if ranks.count > 1 else None)

    def counted(self, by_term: Mapping[str, Tensor], part: Part, device: torch.device) -> Tensor:
        """A part's counts in the terms' order: 0 for one that was skipped, and in a filler."""
        by_term = by_term if part.size else {}
        return counts.stacked([by_term.get(name, 0) for name in self.term_names()], device)

    def fractions(
        self, parts: Sequence[Part], split: SplitBatch, ranks: Ranks, device: torch.device
    ) -> Tensor:
        """Prepare a step. Returns each part's share of each term's count, as `[parts, terms]`."""
        planned = [row for part in parts if (row := self.planned_counts(part)) is not None]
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


class Supervised(Program):
    def __init__(self, model: nn.Module, route: Route, task: str) -> None:
        super().__init__(nn.ModuleDict({"student": model}), route)
        self.task = Task(task)

    def term_names(self) -> list[str]:
        return [LABELS]

    def result(self, batch: Batch) -> Result:
        output = self.output(batch)
        tally = self.task.tally(main_output(output), batch[LABELS])
        loss, size = tally.mean, tally.size
        count = size if isinstance(size, Tensor) else torch.full((), size, device=loss.device)
        return Result(
            loss, {LABELS: loss}, output, (), {LABELS: tally.sum}, {LABELS: count}, {LABELS: 1}
        )

    def planned_counts(self, part: Part) -> list[Tensor | int] | None:
        count = counts.of_labels(self.task, part.batch[LABELS], None)
        return None if count is None else [count * bool(part.size)]


class Distilled(Program):
    def __init__(
        self,
        teacher: nn.Module,
        student: nn.Module,
        example: Batch,
        padded: bool,
        options: Mapping[str, Any],
    ) -> None:
        route, theirs = (
            Route(student, example, "student"),
            Route(teacher, example, "teacher").by_name(),
        )
        fed = {TEACHER + name: key for name, key in theirs.items()}
        args, keywords = route(example)
        keywords |= {name: example[key] for name, key in fed.items()}
        sources = {name: TEACHER + name for name in theirs}
        merged = merge(teacher, student, CallArgs(args, keywords), data_name_map=sources, **options)
        super().__init__(merged, route)
        self._fed, self._padded = fed, padded
        # Whatever else the batch has is there for the losses to name.
        taken = {*keywords, *filter(None, route.first)}
        self._extras = [key for key in example if key not in taken and not key.startswith(TEACHER)]
        merged.allow_keywords(*self._extras)

    @property
    def merged(self) -> Merged:
        assert isinstance(self.trained, Merged)
        return self.trained

    def term_names(self) -> list[str]:
        return [term.name for term in self.merged.terms.active()]

    def call(self, batch: Batch, for_losses: bool = True) -> CallArgs:
        args, keywords = self.route(batch)
        keywords |= {name: batch[key] for name, key in self._fed.items()}
        return CallArgs(
            args,
            keywords | {key: batch[key] for key in self._extras if for_losses and key in batch},
        )

    def result(self, batch: Batch) -> Result:
        args, keywords = self.call(batch)
        with ExitStack() as undo:
            for term in self.merged.terms.all() if SAMPLED in batch else ():
                if term.all_links()[0].ends.target == LABELS:
                    undo.callback(setattr, term, "weight", term.weight)
                    term.weight = 0.0
            result: Result = self.trained(*args, **keywords)
        return result

    def fetch(self, names: Sequence[str], batch: Batch) -> dict[str, Any]:
        args, keywords = self.call(batch, for_losses=False)
        return self.merged.fetch(names, *args, **keywords)

    def teachers_output(self, batch: Batch) -> Any:
        return self.fetch([TEACHER + "output"], batch)[TEACHER + "output"]

    def planned_counts(self, part: Part) -> list[Tensor | int] | None:
        found = [
            counts.planned(self.merged, x, part, self._padded) for x in self.merged.terms.active()
        ]
        known = [count * bool(part.size) for count in found if count is not None]
        return known if len(known) == len(found) else None
