"""`Trainer`: the whole of a run, from Python."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import fields, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distill.batch import student_view
from distill.blocks import share_parameters
from distill.callbacks import EMA, Callback, EarlyStopping, FeatureMaps, OnPolicy
from distill.data.batches import Batches, Division
from distill.data.pictures import read_for
from distill.data.preprocess import Preprocess
from distill.data.splits import Splits
from distill.data.views import Preprocessing
from distill.errors import ConfigError, ExportError, InputError, nearest
from distill.merged import Merged
from distill.models import costs
from distill.pruning import Plan
from distill.sharding import is_sharded
from distill.tasks import Metric, first_known
from distill.train import labels
from distill.train.attaching import Losses
from distill.train.devices.hardware import Hardware
from distill.train.devices.placement import first_placement
from distill.train.devices.ranks import Ranks
from distill.train.devices.tuning import tuned
from distill.train.files import export, inspecting
from distill.train.files.checkpoints import Checkpoint
from distill.train.files.folder import RunFolder, holds_a_run
from distill.train.models import RunModels
from distill.train.objective import role_of
from distill.train.optimisation import MakeOptimizer, MakeScheduler, default_optimizer
from distill.train.provenance import Provenance
from distill.train.pruned import PrunedStudentBuilder
from distill.train.run import Metrics, Run
from distill.train.settings import Pruning, Stage, TrainerSettings
from distill.train.spec import RunSpec


def _settings(keywords: Mapping[str, Any]) -> TrainerSettings:
    known = [setting.name for setting in fields(TrainerSettings)]
    if unknown := keywords.keys() - known:
        near = ", ".join(nearest(min(unknown), known))
        raise ConfigError(f"There is no setting '{min(unknown)}'. Nearest: {near}.")
    return TrainerSettings(**keywords)


def _ranks(settings: TrainerSettings, hardware: Hardware) -> Ranks:
    ranks = Ranks.join(hardware.device)
    if settings.devices > 1 and not ranks.grouped:
        raise ConfigError("From Python, start several ranks with torchrun, and leave devices= out.")
    if settings.batch_size < ranks.count * settings.accumulate:
        raise ConfigError(
            f"trainer.batch_size={settings.batch_size} is a whole step's samples, too few for "
            f"{ranks.count} ranks of {settings.accumulate} parts each."
        )
    return ranks


def _teachers(teacher: Any, student: Any) -> dict[str, nn.Module]:
    """By name, where a single teacher's is empty."""
    teachers = dict(teacher) if isinstance(teacher, Mapping) else {"": teacher}
    are_modules = bool(teachers) and all(isinstance(x, nn.Module) for x in teachers.values())
    if not are_modules or not isinstance(student, nn.Module | Pruning):
        raise InputError("A Trainer takes a teacher or a dict of them, and a student: nn.Modules.")
    if isinstance(teacher, Mapping) and not all(str.isidentifier(str(x)) for x in teachers):
        raise InputError(
            f"A teacher's name has letters, digits and _ only, unlike {list(teachers)}."
        )
    if isinstance(student, Pruning) and len(teachers) > 1:
        raise InputError("Pruning cuts one teacher. Call distill.prune on it, and give its plan.")
    return teachers


def _splits(data: Any, collate_fn: Any, losses: Any) -> Splits:
    """The data, with the trainer's `collate_fn`, and with any task that `losses.auto` names."""
    splits = data if isinstance(data, Splits) else Splits(data)
    splits = replace(splits, collate_fn=collate_fn or splits.collate_fn)
    if not isinstance(losses, Losses) or not losses.auto:
        return splits
    try:
        return replace(splits, task=first_known(losses.auto["task"], splits.task))
    except InputError as error:
        raise InputError(f"In losses.auto: {error}") from None


def _listed(objects: Any) -> list[Any]:
    """Callbacks or loggers, from one, a list or a dict."""
    if isinstance(objects, Mapping):
        return list(objects.values())
    return list(objects) if isinstance(objects, list | tuple) else [objects]


def _callbacks(settings: TrainerSettings, users: Any) -> list[Callback]:
    """Those that the settings ask for, and then the user's."""
    callbacks: list[Callback] = []
    if settings.ema:
        callbacks.append(EMA(settings.ema))
    if settings.patience is not None:
        callbacks.append(EarlyStopping(settings.patience))
    if settings.on_policy:
        callbacks.append(OnPolicy(settings.on_policy))
    for callback in _listed(users):
        if not isinstance(callback, Callback):
            raise InputError(
                f"A callback is an instance of a Callback's subclass, not {callback!r}."
            )
        callbacks.append(callback)
    return [*callbacks, FeatureMaps()]


def _loggers(users: Any) -> list[Any]:
    for logger in _listed(users):
        if isinstance(logger, type) or not hasattr(logger, "log_metrics"):
            raise InputError(
                f"A logger has a method log_metrics(metrics, step), unlike {logger!r}."
            )
    return _listed(users)


def _metrics(users: Mapping[str, Any]) -> Mapping[str, Any]:
    for name, metric in users.items():
        if isinstance(metric, type) or not (isinstance(metric, Metric) or callable(metric)):
            raise InputError(
                f"The metric '{name}' is an object with update, compute and reset, or a function "
                f"of (output, batch); not {metric!r}."
            )
    return dict(users.items())


class Trainer:
    """Distils `teacher` into `student`. Building one checks all it can, and writes nothing.

    Args:
        teacher: A module, or a dict of name to module for several teachers.
        student: A module, or `Pruning` to cut it from the teacher once that is trained.
        data: `Splits`; or one data set, or a `DataLoader` of one, to train on.
        losses: "auto" for the default recipe, or a function that is given the merged program and
            attaches its losses. None will do for `evaluate` and `export`.
        optimizer: Makes an optimiser from parameter groups. By default, AdamW at 0.001.
        scheduler: Makes a scheduler from the optimiser and the number of its steps.
        stages: The student's stages, by name and in order.
        pretrain: If given, the teacher is first trained on the labels, for its epochs at its rate.
        baseline: Also train a copy of the student on the labels alone, on the same budget.
        metrics: Scores of your own, by name: objects with `update`, `compute` and `reset`, or
            functions of a model's output and the batch.
        callbacks: `Callback`s, which run after those that the settings ask for.
        loggers: Objects with `log_metrics`, which get what TensorBoard gets.
        collate_fn: Makes a batch of a list of samples, in place of the task's `collate`.
        student_preprocess, teacher_preprocess: What each model makes of a batch's input; for
            several teachers, one for all or a dict. A student without its own uses the teacher's.
        plan: For a student that `prune` made from the teacher, its plan.
        settings: Those of `TrainerSettings`, such as `epochs` and `precision`.
    """

    def __init__(
        self,
        teacher: nn.Module | Mapping[str, nn.Module],
        student: nn.Module | Pruning,
        data: Any,
        losses: str | Losses | Callable[[Merged], object] | None = "auto",
        *,
        output_dir: str | Path | None = None,
        optimizer: MakeOptimizer = default_optimizer,
        scheduler: MakeScheduler | None = None,
        stages: Mapping[str, Stage] | None = None,
        pretrain: Stage | None = None,
        baseline: bool = False,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] | Mapping[str, Callback] = (),
        loggers: Any = (),
        collate_fn: Callable[[list[Any]], Any] | None = None,
        student_preprocess: Preprocess | None = None,
        teacher_preprocess: Preprocess | Mapping[str, Preprocess | None] | None = None,
        plan: Plan | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self.teacher, teachers = teacher, _teachers(teacher, student)
        if isinstance(losses, str) and losses != "auto":
            raise InputError(
                f"losses is 'auto' or a function of the merged program, not {losses!r}."
            )
        losses = Losses(auto={}) if isinstance(losses, str) else losses
        self.settings = _settings(settings)
        hardware = Hardware.choose(self.settings)
        ranks = _ranks(self.settings, hardware)
        path = Path(output_dir or f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S.%f}").expanduser()
        self._folder = RunFolder(path, ranks)
        # Until it is pruned, the teacher stands in for its student.
        model = next(iter(teachers.values())) if isinstance(student, Pruning) else student
        model.to(hardware.device)
        placement: tuple[torch.device, torch.dtype | None] = hardware.device, None
        if pretrain is None and not any(share_parameters(x, model) for x in teachers.values()):
            shards = self.settings.strategy == "fsdp" and ranks.grouped
            placement = first_placement(teachers.values(), self.settings, hardware.device, shards)
        for module in teachers.values():
            module.to(*placement)

        forms = Preprocessing.of(student_preprocess, teacher_preprocess, list(teachers))
        data = read_for(
            _splits(data, collate_fn, losses), forms.of_teacher(next(iter(teachers))), forms.student
        )
        batches_of = partial(
            Batches,
            division=Division(
                self.settings.batch_size, self.settings.accumulate, ranks.rank, ranks.count
            ),
            seed=seed,
            preprocessing=forms,
            workers=self.settings.workers,
            pinned=hardware.device.type == "cuda",
            views=self.settings.views,
            device=hardware.device,
            defers=hardware.device.type != "cpu",
        )
        batches, task = labels.settle(
            data,
            batches_of,
            self._folder,
            hardware,
            model,
            teachers,
            pretrains=pretrain is not None,
        )
        spec = RunSpec(
            settings=self.settings,
            hardware=hardware,
            ranks=ranks,
            seed=seed,
            task=task,
            batches=batches,
            losses=losses,
            optimizer=optimizer,
            scheduler=scheduler,
            stages=stages or {"student": Stage()},
            pretrain=pretrain,
            baseline=baseline,
            metrics=_metrics(metrics or {}),
            callbacks=_callbacks(self.settings, callbacks),
            loggers=_loggers(loggers),
        )
        self._spec = replace(spec, hardware=tuned(spec, teachers, model))
        self._pruner = None
        # Whether the models have the weights of the run in `output_dir`, and by which way.
        self._has_run = self._is_loaded = False
        if isinstance(student, Pruning):
            self._pruner = PrunedStudentBuilder(student, teachers, self._spec, self._folder)
            student, plan = self._pruner.draft()
        self._models = RunModels(self._spec, teachers, student.to(hardware.device), plan, placement)
        self._provenance = Provenance(self._spec, self._folder, teachers)
        # The name of the score that counts most; None if there is none, or no data to score on.
        self.main_score = self._models.check()

    @property
    def student(self) -> nn.Module:
        return self._models.student

    @property
    def merged(self) -> Merged:
        """The student's program. It is the same object after pretraining and pruning."""
        return self._models.distilled.merged

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes."""
        return self._spec.ranks.leads

    def fit(self, resume: bool = False, config: str | None = None) -> Metrics:
        """Train, score and save. Returns what `metrics.json` holds.

        Args:
            resume: Go on from what `output_dir` holds. Otherwise a folder with a run is refused.
            config: Text to keep as the folder's `config.yaml`.
        """
        if not self.merged.terms.all():
            raise ConfigError("losses needs at least one term.")
        if self._pruner is not None and self._models.has_users_terms():
            raise ConfigError(
                "The student is only cut in fit(), so terms that were added to trainer.merged "
                "would be lost. Attach them in a function, and give that as losses=."
            )
        run = Run(self._spec, self._models, self._folder, self._provenance, self._pruner)
        with run.started(resume, config, trains=True):
            self._has_run = True
            return run.fit()

    def prune(self, resume: bool = False, config: str | None = None) -> Metrics:
        """Like `fit`, but the student that `Pruning` cuts is saved and scored without training."""
        if self._pruner is None:
            raise ConfigError(
                "To prune, the student must be `Pruning`: from the shell, student=pruned."
            )
        run = Run(self._spec, self._models, self._folder, self._provenance, self._pruner)
        with run.started(resume, config, trains=False):
            self._has_run = True
            return run.prune()

    def load(self, checkpoint: str | Path | None = None) -> None:
        """Load the run's weights. The student's are its final ones, "last", "best" or a file's."""
        self._provenance.check_inputs(of_teachers=False)
        for name, objective in self._models.pretraining.items():
            self._folder.load_model(role_of(name), objective.model)
        if checkpoint is None and self._folder.model("student").exists():
            self._folder.load_model("student", self.student)
        else:
            kind = checkpoint or "last"
            path = self._folder.checkpoint(str(kind)) if kind in ("last", "best") else Path(kind)
            Checkpoint.load(path).load_student(self.student)
        self._is_loaded = True

    def evaluate(self) -> Metrics:
        """Score the models as they are. Nothing is written."""
        data, models = self._spec.batches.data, self._models
        if data.test is None and data.validation is None:
            raise ConfigError("There is no test or validation data to score on.")
        if self._is_loaded:
            self._provenance.check_inputs(of_teachers=True)
            self._provenance.check_teachers(self.student, save=False)
            models.place_teachers()
        with closing(self._spec.batches), models.evaluator.caching_teachers():
            scores = models.score_teachers() | {"student": models.evaluator.final(models.distilled)}
        return {
            role: scores[role] | {"parameters": costs.parameter_count(model)}
            for role, (model, _) in models.views(self._spec.example).items()
        }

    def inspect(self) -> str:
        """The dry run: variables, pairs, adapters and costs as text; the pictures in the folder."""
        return inspecting.inspect(self._models, self._spec, self.path)

    def export(self, format: str = "safetensors", folder: str | Path | None = None) -> Path:
        """Write the student as it is, in one of `export.FORMATS`, and check what was written."""
        if any(map(is_sharded, self.student.parameters())):
            raise InputError("The student is sharded. Export it from a new, single process.")
        self._provenance.check_inputs(of_teachers=False)
        batches, default = self._spec.batches, self.path / "export"
        destination = default if folder is None else Path(folder).expanduser()
        if destination.resolve() != default.resolve():
            export.check_free(destination, format)
        elif not (self._has_run or self._is_loaded) and default.exists() and holds_a_run(self.path):
            raise ExportError(
                f"{default} holds the export of a trained student, and this one has not been "
                "trained. Call load() first, or export to another folder."
            )
        return export.export(
            self.student,
            self._spec.task,
            [student_view(batch) for batch in batches.examples(2)],
            format,
            destination,
            about=self._provenance.about_student(),
            tokenizer=getattr(batches.preprocessing.student, "tokenizer", batches.data.tokenizer),
        )
