"""The models of a run, merged, and checked against its data and settings."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from distill.batch import LABELS, Batch
from distill.data.seeds import seed_everything
from distill.errors import ConfigError
from distill.graph import Speedups, frozen, preserved_random_state
from distill.merged import Merged
from distill.merged.terms.splitting import check_splittable
from distill.models import costs
from distill.pruning import Plan
from distill.tasks import as_task
from distill.train import sampling
from distill.train.attaching import Losses, attach
from distill.train.devices.hardware import DTYPES, usable
from distill.train.loop import Setup
from distill.train.metrics import Metric, Scores, Tallies
from distill.train.programs import Distilled, Supervised
from distill.train.routing import Route
from distill.train.scoring import Scorer
from distill.train.settings import AUTO, NONE, Stage
from distill.train.stages import in_stage, recomputing


@dataclass(frozen=True)
class Script:
    """What a run does, whichever student it has."""

    setup: Setup
    example: Batch
    losses: Losses | Callable[[Merged], object] | None
    # Each stage by its name, with its number of steps.
    stages: Mapping[str, tuple[Stage, int]]
    metrics: Mapping[str, Metric]
    pretrain: Stage | None
    baseline: bool

    @property
    def steps(self) -> int:
        return sum(steps for _, steps in self.stages.values())

    def supervised(self, model: nn.Module, role: str) -> Supervised:
        return Supervised(
            model, Route(model, self.example, role), as_task(self.setup.batches.data.task).name
        )


class Cast:
    """Made anew once the teacher is trained or pruned, since matching depends on its weights."""

    def __init__(
        self, script: Script, teacher: nn.Module, student: nn.Module, plan: Plan | None
    ) -> None:
        setup, losses = script.setup, script.losses
        self._script, self.teacher, self.student, self.plan = script, teacher, student, plan
        setup.ranks.share(student.parameters())
        with preserved_random_state():
            seed_everything(setup.seed)  # the same adapters on every rank, and on a resume
            # The run itself knows whether inputs repeat. Copies for some lengths and not for others
            # would round a resumed run's steps otherwise than an unbroken one's.
            padded = setup.batches.padded
            allowed = Speedups.of(setup.settings.optimize, False)
            wanted = replace(allowed, store=False, fold=allowed.fold and not padded).names()
            options = {"plan": plan, "optimize": wanted, "compile": setup.hardware.compiles}
            self.program = Distilled(teacher, student, script.example, padded, options)
            self.program.merged.check_finite = setup.settings.check_finite
            self.program.merged.total_steps = script.steps
            # The automatic recipe, as YAML.
            self.recipe = None if losses is None else attach(self.program, losses, setup.batches)
        self.scorer = Scorer(setup, script.metrics, self.program)
        self.alone = None
        if script.baseline and LABELS in script.example:
            self.alone = script.supervised(copy.deepcopy(student), "student")

    @property
    def models(self) -> dict[str, nn.Module]:
        return {"teacher": self.teacher, "student": self.student}

    def check(self) -> None:
        """Meet now whatever would stop the run later."""
        script, program = self._script, self.program
        setup, example = script.setup, script.example
        data, settings = setup.batches.data, setup.settings
        if script.pretrain is not None and LABELS not in example:
            raise ConfigError("The teacher cannot be trained first: the data has no labels.")
        if data.validation is None and (settings.patience or settings.monitor):
            raise ConfigError("trainer.patience and trainer.monitor need validation data.")
        if settings.on_policy:
            is_sharded = settings.strategy == "fsdp" and setup.ranks.grouped
            sampling.check(self.student, example, as_task(data.task).name, is_sharded)
        if (
            settings.store not in (AUTO, NONE)
            and not Path(settings.store).expanduser().parent.is_dir()
        ):
            raise ConfigError(f"trainer.store={settings.store} is in no folder that exists.")
        if settings.accumulate > 1:
            check_splittable(program.merged.terms.all())
        if settings.teacher_device is not None:
            usable(settings.teacher_device, "teacher_device")
        with (
            frozen(program),
            preserved_random_state(),
            recomputing(self.student, settings.recompute),
        ):
            with setup.hardware.autocast():
                output = program.result(example).output
                teachers = program.teachers_output(example)
            if data.validation is not None or data.test is not None:
                tallies = Tallies(as_task(data.task).name, script.metrics)
                tallies.update(output, teachers, example, counts=True)
                if scores := tallies.result([tallies.plain()]):
                    setup.gain(scores)
            if script.pretrain is not None:
                with frozen(self.teacher):
                    script.supervised(self.teacher, "teacher").result(example)
            if self.alone is not None:
                with frozen(self.alone):
                    self.alone.result(example)
        with frozen(program):
            for name, (stage, steps) in script.stages.items():
                with in_stage(program, stage, name):
                    setup.optimisation(program, stage, steps, sharded=False)

    def place_teacher(self) -> None:
        settings = self._script.setup.settings
        device, dtype = settings.teacher_device, DTYPES[settings.teacher_precision]
        if device is not None or dtype is not None:
            self.program.merged.place_teachers(device, dtype)

    def costs(self) -> dict[str, Scores]:
        """On one sample."""
        one = {key: value[:1] for key, value in self._script.example.items()}
        found = {x: costs.measure(own, Route(own, one, x)(one)) for x, own in self.models.items()}
        return self._script.setup.ranks.gathered(found)[0]
