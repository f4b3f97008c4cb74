"""A run from start to end: the teacher, the distilled student, and the same student alone."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from distill import trees
from distill.errors import ConfigError
from distill.graph import preserved_random_state
from distill.loggers import Logger, LoggerGroup, TensorBoardLogger
from distill.merged.views.show import describe_losses
from distill.models import costs
from distill.train import signals
from distill.train.attaching import pairs_differ
from distill.train.console import Console
from distill.train.devices.hardware import threads_for
from distill.train.files import report
from distill.train.files.folder import RunFolder
from distill.train.files.record import new_run_advice
from distill.train.loop import Loop, prefixed
from distill.train.metrics import Scores
from distill.train.models import RunModels
from distill.train.objective import Objective, role_of
from distill.train.provenance import Provenance
from distill.train.pruned import PrunedStudentBuilder
from distill.train.settings import Stage
from distill.train.spec import RunSpec
from distill.train.stages import recomputing
from distill.train.storing import storing
from distill.train.summary import summary

# By role: a model's scores and costs.
Metrics = dict[str, Scores]


class Run:
    """One call of `fit` or `prune`: trains, scores and saves, in a folder that it has claimed."""

    def __init__(
        self,
        spec: RunSpec,
        models: RunModels,
        folder: RunFolder,
        provenance: Provenance,
        pruner: PrunedStudentBuilder | None,
    ) -> None:
        self._spec, self._models, self._folder, self._pruner = spec, models, folder, pruner
        self._console = Console(spec.ranks.leads, spec.settings.progress)
        self._provenance, self._metrics = provenance, Metrics()

    @contextmanager
    def started(self, resume: bool, config: str | None, trains: bool) -> Iterator[None]:
        """Claims the folder, and has the teacher trained and pruned, where those are asked for."""
        spec, models, folder = self._spec, self._models, self._folder
        provenance = self._provenance
        with ExitStack() as stack:
            stack.enter_context(folder.claimed(resume))
            stack.callback(spec.batches.close)
            provenance.begin()
            if config is not None and not resume:
                folder.save_text("config.yaml", config)
            self._logger = stack.enter_context(self._logging())
            self._console.say(summary(spec, models))
            for note in (*spec.batches.data.notes, *models.notes):
                self._console.note(note)
            stack.enter_context(self._threads())
            stack.enter_context(preserved_random_state())
            if models.pretraining:
                with signals.deferred() as self._received:
                    self._pretrain_teachers()
            provenance.check_teachers(models.student, save=True)
            if self._pruner is not None:  # it saves as it goes, so a signal may end it at once
                models.replace_student(*self._pruner.build(self._console))
            elif models.pretraining:
                models.attach_losses()
            if resume:
                self._keep_trained_student(trains)
                self._keep_saved_recipe()
            if config is not None and resume:  # only now, since a refused resume changes nothing
                folder.save_text("config.yaml", config)
            self._received = stack.enter_context(signals.deferred())
            yield

    @contextmanager
    def _logging(self) -> Iterator[Logger]:
        spec, status = self._spec, "failed"
        loggers = [TensorBoardLogger(self._folder.path), *spec.loggers] if spec.ranks.leads else []
        group = LoggerGroup(loggers)
        try:
            yield group
            status = "success"
        finally:
            group.finalize(status)

    def _threads(self) -> Any:
        views = self._models.views(self._spec.example)
        student, view = views["student"]
        inputs = trees.tensors_in(tuple(self._spec.task.inputs(student, view)))
        parameters = sum(costs.parameter_count(model) for model, _ in views.values())
        return threads_for(parameters, sum(tensor.numel() for tensor in inputs))

    def _loop(
        self,
        name: str,
        objective: Objective,
        stages: Mapping[str, tuple[Stage, int]],
        is_sharded: bool,
    ) -> Loop:
        return Loop(
            name,
            objective,
            stages,
            self._spec,
            self._models.evaluator,
            self._folder,
            self._logger,
            self._console,
            self._received,
            is_sharded,
        )

    def _pretrain_teachers(self) -> None:
        spec, folder, stage = self._spec, self._folder, self._spec.pretrain
        assert stage is not None
        for name, objective in self._models.pretraining.items():
            role, teacher = role_of(name), objective.model
            if folder.holds(folder.model(role)):
                folder.load_model(role, teacher)
            else:
                self._loop(role, objective, {role: (stage, spec.steps_in(stage))}, False).run()
                spec.ranks.share(teacher.buffers())
                folder.save_model(role, teacher)
            if spec.ranks.leads:
                for kind in ("last", "best"):
                    folder.checkpoint(kind, role).unlink(missing_ok=True)
            teacher.zero_grad()

    def _keep_trained_student(self, trains: bool) -> None:
        """Refuse to start over in a folder whose student the run could not make again."""
        folder, path = self._folder, self._folder.model("student")
        if not folder.holds(path) or (trains and folder.holds(folder.checkpoint("last"))):
            return

        def is_untrained() -> bool:
            """Whether it is the student as pruning has just made it again."""
            student, saved = self._models.student, copy.deepcopy(self._models.student)
            folder.load_model("student", saved)
            return all(map(torch.equal, student.state_dict().values(), saved.state_dict().values()))

        if self._pruner is None or not self._spec.ranks.by_the_leader(is_untrained):
            cause = (
                "There is no checkpoint to go on from, so resuming" if trains else "Pruning again"
            )
            raise ConfigError(
                f"{cause} would overwrite the trained student in {folder.path}. "
                + new_run_advice(folder.path)
            )

    def _keep_saved_recipe(self) -> None:
        """A run goes on with the pairs that it began with, since its adapters are for those."""
        saved, recipe = self._folder.read_text("losses.yaml"), self._models.recipe
        if saved and recipe and pairs_differ(saved, recipe):
            self._models.attach_losses(saved)

    def _note(self, role: str, scores: Scores, sizes: Scores) -> None:
        self._metrics[role] = scores | sizes
        logged = {name: value for name, value in scores.items() if name != "loss"}
        self._logger.log_metrics(prefixed(role, logged))
        if scores:
            name, value = next(iter(scores.items()))
            who = "Before training, the student" if role == "start" else f"The {role}"
            self._console.say(f"{who}'s {name} is {report.shown(name, value)}.")
        self._folder.save_metrics(self._metrics)

    def _score_teachers(self, sizes: Metrics) -> None:
        for role, scores in self._models.score_teachers().items():
            self._note(role, scores, sizes[role])

    def prune(self) -> Metrics:
        models, sizes = self._models, self._models.costs()
        models.place_teachers()
        self._folder.save_model("student", models.student.eval())
        self._score_teachers(sizes)
        self._note("student", models.evaluator.final(models.distilled), sizes["student"])
        self._report({})
        return self._metrics

    def fit(self) -> Metrics:
        with self._models.evaluator.caching_teachers():
            return self._fit()

    def _fit(self) -> Metrics:
        spec, models, folder = self._spec, self._models, self._folder
        evaluator, distilled, baseline = models.evaluator, models.distilled, None
        is_resumed = folder.holds(folder.checkpoint("last"))
        start = folder.read_metrics().get("start") if is_resumed else None
        if start is not None:  # no moment passes at which the folder has lost it
            self._metrics = {role_of(name): {} for name in models.teachers} | {"start": start}
        if models.baseline is not None:
            stages = {"baseline": (Stage(), spec.total_steps)}
            baseline = self._loop("baseline", models.baseline, stages, spec.is_sharded)
            baseline.save_start()
        if models.recipe is not None:
            folder.save_text("losses.yaml", models.recipe)
        sizes = models.costs()
        models.place_teachers()
        if spec.is_sharded:
            models.shard(distilled)
        self._score_teachers(sizes)
        if not is_resumed:
            self._note("start", evaluator.final(distilled), sizes["student"])
        stages = {name: (stage, spec.steps_in(stage)) for name, stage in spec.stages.items()}
        with (
            recomputing(models.student, spec.settings.recompute),
            models.quantised_teachers() as errors,
            storing(distilled.merged, spec, folder.path),
        ):
            for role, error in errors.items():
                self._metrics[role]["int8_error"] = error
                self._console.note(f"In int8, the {role}'s output is off by {error:.2%}.")
            curves = {
                "student": self._loop("student", distilled, stages, spec.is_sharded).run().curves
            }
            for store in distilled.merged.stores.values():
                self._console.say(f"The teacher's store {store}.")
        folder.save_model("student", models.student.eval())
        self._note("student", evaluator.final(distilled), sizes["student"])
        if baseline is not None:
            alone = baseline.objective
            if spec.is_sharded:
                models.shard(alone)
            with recomputing(alone.model, spec.settings.recompute):
                curves["baseline"] = baseline.run().curves
            self._note("baseline", evaluator.final(alone, compares=False), sizes["student"])
        self._logger.log_hyperparams(self._hyperparameters())
        self._report(curves)
        return self._metrics

    def _report(self, curves: Mapping[str, Any]) -> None:
        device, merged = self._spec.hardware.device, self._models.distilled.merged
        where = f"the {device.type.upper()}"
        if device.type == "cuda":
            where = torch.cuda.get_device_name(device)
        losses = describe_losses(merged.terms.all(), merged.skipped)
        page = report.render(self._metrics, curves, losses, where, merged._repr_html_())
        self._folder.save_text("report.html", page)

    def _hyperparameters(self) -> dict[str, Any]:
        spec, terms = self._spec, self._models.distilled.merged.terms.all()
        optimizer = spec.optimizer([nn.Parameter(torch.zeros(1, 1))])
        values = {
            "seed": spec.seed,
            **asdict(spec.settings),
            "hardware": spec.hardware,
            "optimizer": type(optimizer).__name__,
            **{key: x for key, x in optimizer.defaults.items() if key in ("lr", "weight_decay")},
            **{f"weights/{term.name}": term.weight for term in terms},
        }
        return {key: x if isinstance(x, int | float | str) else str(x) for key, x in values.items()}
