"""The models of a run: merged, given their losses, and checked against its data and settings."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from distill.batch import LABELS, Batch, first_rows, main_output, student_view, teacher_view
from distill.data.seeds import seed_everything
from distill.errors import ConfigError
from distill.graph import Speedups, frozen, preserved_random_state
from distill.merged.terms.splitting import check_splittable
from distill.models import costs
from distill.pruning import Plan
from distill.sharding import shard
from distill.train.attaching import attach
from distill.train.devices import int8
from distill.train.devices.hardware import DTYPES, usable
from distill.train.devices.placement import placed_for
from distill.train.evaluation import Evaluator
from distill.train.labels import class_count
from distill.train.loop import train_state
from distill.train.metrics import Scores
from distill.train.objective import Objective, View, role_of
from distill.train.settings import AUTO, NONE
from distill.train.spec import RunSpec
from distill.train.stages import in_stage, recomputing


class RunModels:
    """A run's teachers and student, with the objective of each training and their evaluator."""

    def __init__(
        self,
        spec: RunSpec,
        teachers: Mapping[str, nn.Module],
        student: nn.Module,
        plan: Plan | None,
        placement: tuple[torch.device, torch.dtype | None],
    ) -> None:
        """`teachers` are by name, where a single one's is empty. `placement` is theirs by now."""
        self._placement = placement
        self._spec, self.teachers = spec, teachers
        self.evaluator = Evaluator(spec, teachers)
        # The run itself knows whether inputs repeat. Copies for some lengths and not for others
        # would round a resumed run's steps otherwise than an unbroken one's.
        allowed = Speedups.of(spec.settings.optimize, False)
        folds = allowed.fold and not spec.batches.padded
        self._optimize = replace(allowed, store=False, fold=folds).names()
        self._merge(student, plan)
        self.attach_losses()
        self._unscored = self._teachers_of_other_classes()
        # The objective of each teacher that is trained first.
        self.pretraining: dict[str, Objective] = {}
        if spec.pretrain is not None:
            if LABELS not in spec.example:
                raise ConfigError("The teacher cannot be trained first: the data has no labels.")
            for name, teacher in teachers.items():
                self.pretraining[name] = self._supervised(teacher, partial(teacher_view, name=name))

    @property
    def student(self) -> nn.Module:
        return self.distilled.model

    @property
    def notes(self) -> list[str]:
        """What the user should know of the models before the first step."""
        return [
            f"The {role_of(name)} has other outputs than the student, so it is not scored."
            for name in self._unscored
        ]

    def _teachers_of_other_classes(self) -> list[str]:
        """The names of those whose heads, if they have any, are for other classes."""
        views = self.views(first_rows(self._spec.example, 2))
        widths = {role: class_count(self._spec.task, *view) for role, view in views.items()}
        return [name for name in self.teachers if widths[role_of(name)] != widths["student"]]

    def score_teachers(self) -> dict[str, Scores]:
        return {
            role_of(name): {} if name in self._unscored else self.evaluator.final_of_teacher(name)
            for name in self.teachers
        }

    def _supervised(self, model: nn.Module, view: View) -> Objective:
        spec = self._spec
        return Objective.supervised(
            model, spec.task, view, spec.example, spec.batches.padded, self._optimize
        )

    def _merge(self, student: nn.Module, plan: Plan | None) -> None:
        spec = self._spec
        spec.ranks.share(student.parameters())
        self.distilled = Objective.distilling(
            self.teachers,
            student,
            spec.task,
            spec.example,
            spec.batches.padded,
            place=partial(placed_for, settings=spec.settings),
            plan=plan,
            optimize=self._optimize,
            compile=spec.settings.compile or (spec.hardware.compiles and "auto"),
            check_finite=spec.settings.check_finite,
        )
        if self._placement != (spec.hardware.device, None):
            self.distilled.merged.place_teachers(*self._placement)
        if spec.hardware.teacher_dtype is not None:
            self.distilled.merged.autocast_teachers(spec.hardware.teacher_dtype)
        self.distilled.merged.total_steps = spec.total_steps
        self._attached: list[str] = []
        self.baseline = None
        if spec.baseline and LABELS in spec.example and spec.task.loss() is not None:
            self.baseline = self._supervised(copy.deepcopy(student), student_view)

    def attach_losses(self, saved_recipe: str | None = None) -> None:
        """Attach the run's losses anew, since matching may depend on the teachers' weights.

        Terms that the user added to the merged program stay.
        """
        spec, terms = self._spec, self.distilled.merged.terms
        for term in terms.all():
            if term.name in self._attached:
                terms.remove(term)
        users = {term.name for term in terms.all()}
        # The automatic recipe, as YAML.
        self.recipe = None
        if spec.losses is not None:
            with preserved_random_state():
                # The same adapters on every rank, and on a resume.
                seed_everything(spec.seed, spec.hardware.device)
                self.recipe = attach(
                    self.distilled, spec.losses, spec.task, spec.batches, saved_recipe
                )
        self._attached = [term.name for term in terms.all() if term.name not in users]

    def replace_student(self, student: nn.Module, plan: Plan | None) -> None:
        """Put the pruned student in the place of its draft, within the same merged program."""
        merged = self.distilled.merged
        self._merge(student, plan)
        vars(merged).update(vars(self.distilled.merged))
        self.distilled.merged = merged
        self.attach_losses()

    def has_users_terms(self) -> bool:
        return len(self.distilled.merged.terms.all()) > len(self._attached)

    def check(self) -> str | None:
        """Meet now whatever would stop the run later. Returns the name of the main score."""
        spec, distilled = self._spec, self.distilled
        data, settings = spec.batches.data, spec.settings
        if data.validation is None and (settings.patience or settings.monitor):
            raise ConfigError("trainer.patience and trainer.monitor need validation data.")
        is_named = settings.store not in (AUTO, NONE)
        if is_named and not Path(settings.store).expanduser().parent.is_dir():
            raise ConfigError(f"trainer.store={settings.store} is in no folder that exists.")
        if settings.accumulate > 1:
            check_splittable(distilled.merged.terms.all())
        if settings.teacher_device is not None:
            usable(settings.teacher_device, "teacher_device")
        if settings.teacher_precision == "int8" and not self._int8_layers():
            raise ConfigError(
                "trainer.teacher_precision=int8 is for nn.Linear layers of at least 128 features, "
                "and the teacher has none before its head. Use trainer.teacher_precision=bf16."
            )
        for callback in spec.callbacks:
            callback.check(train_state("student", distilled, spec, spec.is_sharded))
        with preserved_random_state(), recomputing(self.student, settings.recompute):
            for objective in (distilled, self.baseline, *self.pretraining.values()):
                if objective is not None:
                    with frozen(objective), spec.hardware.autocast():
                        objective.result(spec.example)
        with frozen(distilled):
            for name, stage in spec.stages.items():
                with in_stage(distilled, stage, name):
                    spec.optimisation(distilled.merged, stage, spec.steps_in(stage))
        for name, objective in self.pretraining.items():
            if not any(weight.requires_grad for weight in objective.parameters()):
                raise ConfigError(f"The {role_of(name)} cannot be trained first: it is frozen.")
        if data.validation is None and data.test is None:
            return None
        scores = self.evaluator.on_example(distilled)
        if scores:
            self.evaluator.gain(scores)
        elif settings.patience or settings.monitor:
            raise ConfigError(
                f"trainer.patience and trainer.monitor need a score, and the task {spec.task.name} "
                "has none. Give metrics, or a task of your own."
            )
        return next(iter(scores), None)

    def place_teachers(self) -> None:
        settings = self._spec.settings
        device, dtype = settings.teacher_device, DTYPES[settings.teacher_precision]
        if device is not None or dtype is not None:
            self.distilled.merged.place_teachers(device, dtype)

    def _int8_layers(self) -> list[nn.Linear]:
        if self._spec.settings.teacher_precision != "int8":
            return []
        teachers = self.teachers.values()
        return [layer for x in teachers for layer in int8.layers_to_quantise(x, self.student)]

    def _teacher_outputs(self) -> dict[str, Tensor]:
        outputs = {}
        for role, (model, view) in self.views(self._spec.example).items():
            if model is not self.student:
                args, keywords = self._spec.task.inputs(model, view)
                with frozen(model), preserved_random_state(), self._spec.hardware.autocast():
                    outputs[role] = main_output(model(*args, **keywords)).float()
        return outputs

    @contextmanager
    def quantised_teachers(self) -> Iterator[dict[str, float]]:
        """Inside, they run in int8 if that is asked for. It gives the relative error of each."""
        layers = self._int8_layers()
        exact = self._teacher_outputs() if layers else {}
        with int8.quantised(layers):
            rounded = self._teacher_outputs() if layers else {}
            yield {role: float((rounded[role] - x).norm() / x.norm()) for role, x in exact.items()}

    def shard(self, objective: Objective) -> None:
        """Spread an objective's model over the ranks, and any teachers, from wherever they are."""
        hardware, merged = self._spec.hardware, objective.merged
        # The scaler of fp16 needs weights in fp32.
        dtype = hardware.dtype if hardware.dtype is torch.bfloat16 else None
        if objective is self.distilled:
            merged.keep_live(to_the_end=True)
            for teacher in self.teachers.values():
                shard(teacher.requires_grad_(False), teacher, hardware.device, dtype, trains=False)
            if self._placement[0] != hardware.device:
                merged.place_teachers(hardware.device, self._placement[1])
        shard(objective, objective.model, hardware.device, dtype, trains=True)

    def views(self, batch: Batch) -> dict[str, tuple[nn.Module, Batch]]:
        """By role: each model, and its own form of the batch."""
        views = {
            role_of(name): (teacher, self._spec.teacher_batch(teacher, name, batch))
            for name, teacher in self.teachers.items()
        }
        return views | {"student": (self.student, student_view(batch))}

    def costs(self) -> dict[str, Scores]:
        """By role: each model's size, and its FLOPs and latency on one sample."""
        views = self.views(first_rows(self._spec.example, 1))
        measured = {
            role: costs.measure(model, self._spec.task.inputs(model, view))
            for role, (model, view) in views.items()
        }
        return self._spec.ranks.gathered(measured)[0]
