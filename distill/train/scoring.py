"""Score a model on the held-out data."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from distill.batch import LABELS, Batch, main_output
from distill.data.batches import is_stream
from distill.graph import frozen, preserved_random_state
from distill.merged.views.pictures import paired_maps
from distill.tasks import as_task
from distill.train.devices.ranks import reshard
from distill.train.files.journal import Journal
from distill.train.loop import Setup
from distill.train.metrics import Metric, Scores, Tallies
from distill.train.programs import Distilled, Program

_MOST_KEPT = 2**28


@dataclass
class Scorer:
    setup: Setup
    metrics: Mapping[str, Metric]
    # Gives the teacher's output, and stands for the teacher.
    distilled: Distilled
    # The teacher's main output for each held-out batch, and the bytes that are left for more.
    _kept: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    _room: int = 0

    @contextmanager
    def settled(self) -> Iterator[None]:
        """While the teacher stays as it is, it need only answer each batch once."""
        # Under FSDP, all ranks must run it together, whatever each has room for.
        is_sharded = self.setup.settings.strategy == "fsdp" and self.setup.ranks.grouped
        self._room = 0 if is_sharded else _MOST_KEPT
        try:
            yield
        finally:
            self._kept, self._room = {}, 0

    def _teachers(self, batch: Batch, key: tuple[int, int], whole: bool) -> Any:
        if key in self._kept and not whole:
            return self._kept[key].to(self.setup.hardware.device)
        output = self.distilled.teachers_output(batch)
        if (
            self._room
            and key not in self._kept
            and (own := main_output(output)).nbytes < self._room
        ):
            self._kept[key], self._room = own.to("cpu", copy=True), self._room - own.nbytes
        return output

    def _tallied(
        self, program: Program | None, samples: Any, compare: Callable[[Batch], bool]
    ) -> Scores:
        setup = self.setup
        if program is not None:
            setup.ranks.share(program.buffers())
        tallies = Tallies(as_task(setup.batches.data.task).name, self.metrics)
        with frozen(program or self.distilled), preserved_random_state():
            for place, (batch, size) in enumerate(setup.batches.evaluation(samples)):
                batch = setup.hardware.moved(batch)
                teacher = partial(self._teachers, batch, (id(samples), place))
                if program is None and LABELS not in batch and not self.metrics:
                    return {}
                with setup.hardware.autocast():
                    output = teacher(True) if program is None else program(program.output, batch)
                    # A stream need not give the same batches twice.
                    theirs = teacher(is_stream(samples)) if compare(batch) else None
                tallies.update(output, theirs, batch, bool(size))
        if program is not None:
            reshard(program)
        ranks = setup.ranks.gathered(tallies.plain())
        scores, chance = tallies.result(ranks), tallies.chance(ranks)
        if program is None and chance is not None and scores.get("accuracy", 1) <= chance < 1:
            warnings.warn(
                f"The teacher's accuracy, {scores['accuracy']:.1%}, is no better than always "
                "guessing one class. Check its weights, its preprocessing, and the classes' order.",
                stacklevel=2,
            )
        return scores

    def validation(self, program: Program) -> Scores:
        """The teacher runs only if agreement with it is all there is, or what is monitored."""
        wanted = self.setup.settings.monitor in ("agreement", "teacher_mse")
        samples = self.setup.batches.data.validation
        return self._tallied(program, samples, lambda batch: wanted or LABELS not in batch)

    def final(self, program: Program | None) -> Scores:
        """On the test data, else the validation data; and on the latter under its own names.

        None is the teacher.
        """
        data, compares = self.setup.batches.data, program is self.distilled
        test, validation = (
            {} if samples is None else self._tallied(program, samples, lambda _: compares)
            for samples in (data.test, data.validation)
        )
        return validation | test | {f"validation_{name}": x for name, x in validation.items()}

    def show_pairs(self, journal: Journal, example: Batch, step: int) -> None:
        program = self.distilled
        known = program.merged.variables
        pairs = paired_maps(program.merged.terms.active(), known)
        if pairs:
            with frozen(program), preserved_random_state(), self.setup.hardware.autocast():
                found = program(
                    program.fetch, [name for own in pairs.values() for name in own], example
                )
            reshard(program)
            for title, own in pairs.items():
                journal.pair(title, [(found[name], known[name]) for name in own], step)
