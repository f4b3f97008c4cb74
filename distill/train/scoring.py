"""Score a model on the held-out data."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from distill.data.samples import LABELS, Batch
from distill.graph.modes import frozen, preserved_random_state
from distill.merged.views.pictures import paired_maps
from distill.train.devices.ranks import reshard
from distill.train.files.journal import Journal
from distill.train.loop import Setup
from distill.train.metrics import Metric, Scores, Tallies
from distill.train.programs import Distilled, Program

Predict = Callable[[Batch], Any]


@dataclass(frozen=True)
class Scorer:
    setup: Setup
    metrics: Mapping[str, Metric]
    # Gives the teacher's output, and stands for the teacher.
    distilled: Distilled

    def _tallied(
        self, program: Program | None, samples: Any, compare: Callable[[Batch], bool]
    ) -> Scores:
        setup, teacher = self.setup, self.distilled.teachers_output
        if program is not None:
            setup.ranks.share(program.buffers())
        tallies = Tallies(setup.batches.data.task, self.metrics)
        with frozen(program or self.distilled), preserved_random_state():
            for batch, size in setup.batches.evaluation(samples):
                batch = setup.hardware.moved(batch)
                if program is None and LABELS not in batch and not self.metrics:
                    return {}
                with setup.hardware.autocast():
                    output = teacher(batch) if program is None else program(program.output, batch)
                    theirs = teacher(batch) if compare(batch) else None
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
