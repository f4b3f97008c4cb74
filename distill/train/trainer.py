"""A whole run: the teacher, the distilled student, and the same student alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distill import trees
from distill.data.batches import Batches, Division
from distill.data.preprocess import Preprocess
from distill.data.splits import Splits
from distill.errors import ConfigError, InputError, nearest
from distill.graph import preserved_random_state
from distill.merged import Merged
from distill.merged.views.show import describe_losses
from distill.models import costs
from distill.models.weights import load_weights
from distill.pruning import Plan
from distill.train import signals
from distill.train.attaching import Losses, pairs_differ
from distill.train.cast import Cast, Script
from distill.train.devices.hardware import Hardware, threads_for
from distill.train.devices.ranks import Ranks, is_sharded, shard
from distill.train.devices.tuning import tuned
from distill.train.files import export, inspecting, report
from distill.train.files.checkpoints import Checkpoint
from distill.train.files.folder import RunFolder
from distill.train.files.journal import Journal
from distill.train.loop import Loop, Setup
from distill.train.metrics import Metric, Scores, main_score
from distill.train.optimisation import MakeOptimizer, Makers, MakeScheduler, default_optimizer
from distill.train.programs import Program
from distill.train.pruned import Cutter
from distill.train.settings import Pruning, Stage, TrainerSettings
from distill.train.stages import recomputing
from distill.train.storing import storing

Metrics = dict[str, Scores]
# Makes the loop for one model.
Loops = Callable[[str, Program, Any, bool], Loop]


def _settings(given: Mapping[str, Any]) -> TrainerSettings:
    known = [each.name for each in fields(TrainerSettings)]
    for name in given.keys() - known:
        raise ConfigError(
            f"There is no setting '{name}'. Nearest: {', '.join(nearest(name, known))}."
        )
    return TrainerSettings(**given)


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


class Trainer:
    """Distils `teacher` into `student`. Building one checks all it can, and writes nothing.

    Args:
        student: A module, or `Pruning` to cut it from the teacher once that is trained.
        data: `Splits`, or one data set to train on.
        losses: "auto" for the default recipe, or a function that is given the merged program and
            attaches its losses. None will do for `evaluate` and `export`.
        optimizer: Makes an optimiser from parameter groups. By default, AdamW at 0.001.
        scheduler: Makes a scheduler from the optimiser and the number of its steps.
        stages: The student's stages, by name and in order.
        pretrain: If given, the teacher is first trained on the labels, for its epochs at its rate.
        baseline: Also train a copy of the student on the labels alone, on the same budget.
        metrics: Scores of your own: name -> function of a model's output and the batch.
        student_preprocess, teacher_preprocess: What each model makes of a batch's input. A
            student without its own uses the teacher's.
        plan: For a student that `prune` made from the teacher, its plan.
        settings: Those of `TrainerSettings`, such as `epochs` and `precision`.
    """

    def __init__(
        self,
        teacher: nn.Module,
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
        metrics: Mapping[str, Metric] | None = None,
        student_preprocess: Preprocess | None = None,
        teacher_preprocess: Preprocess | None = None,
        plan: Plan | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        if not isinstance(teacher, nn.Module) or not isinstance(student, nn.Module | Pruning):
            raise InputError("A Trainer takes one teacher and one student, each an nn.Module.")
        if isinstance(losses, str) and losses != "auto":
            raise InputError(
                f"losses is 'auto' or a function of the merged program, not {losses!r}."
            )
        self.settings = chosen = _settings(settings)
        hardware = Hardware.choose(chosen)
        ranks = _ranks(chosen, hardware)
        data = data if isinstance(data, Splits) else Splits(data)
        self._preprocess = student_preprocess or teacher_preprocess, teacher_preprocess
        division = Division(chosen.batch_size, chosen.accumulate, ranks.rank, ranks.count)
        batches = Batches(
            data,
            division,
            seed,
            self._preprocess,
            chosen.workers,
            hardware.device.type == "cuda",
            chosen.views,
        )
        setup = Setup(chosen, batches, hardware, ranks, Makers(optimizer, scheduler), seed)
        timed = {name: (x, setup.steps(x)) for name, x in (stages or {"student": Stage()}).items()}
        self.teacher, example = teacher.to(hardware.device), batches.examples()[0]
        models = teacher, teacher if isinstance(student, Pruning) else student.to(hardware.device)
        hardware = tuned(chosen, hardware, models, example, sum(n for _, n in timed.values()))
        self._setup = setup = replace(setup, hardware=hardware)
        given = Losses(auto={}) if isinstance(losses, str) else losses
        self._script = Script(
            setup, hardware.moved(example), given, timed, metrics or {}, pretrain, baseline
        )
        self._sharded = chosen.strategy == "fsdp" and ranks.grouped
        path = Path(output_dir or f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S.%f}").expanduser()
        self._folder, self._cutter = RunFolder(path, ranks), None
        if isinstance(student, Pruning):
            self._cutter = Cutter(student, teacher, setup, self._folder)
            student, plan = self._cutter.draft()
        self._cast = Cast(self._script, teacher, student.to(hardware.device), plan)
        self._cast.check()

    @property
    def student(self) -> nn.Module:
        return self._cast.student

    @property
    def merged(self) -> Merged:
        return self._cast.program.merged

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes."""
        return self._setup.ranks.leads

    def fit(self, resume: bool = False, config: str | None = None) -> Metrics:
        """Train, score and save. Returns what `metrics.json` holds.

        Args:
            resume: Go on from what `output_dir` holds. Otherwise a folder with a run is refused.
            config: Text to keep as the folder's `config.yaml`.
        """
        if not self.merged.terms.all():
            raise ConfigError("losses needs at least one term.")
        with self._running(resume, config) as (loop, journal), self._cast.scorer.settled():
            return self._fit(loop, journal)

    def prune(self, resume: bool = False, config: str | None = None) -> Metrics:
        """Like `fit`, but the student that `Pruning` cuts is saved and scored without training."""
        if self._cutter is None:
            raise ConfigError(
                "To prune, the student must be `Pruning`: from the shell, student=pruned."
            )
        with self._running(resume, config) as (_, journal):
            metrics, sizes = Metrics(), self._cast.costs()
            self._cast.place_teacher()
            self._folder.save_model("student", self.student.eval())
            for name, program in (("teacher", None), ("student", self._cast.program)):
                self._score(journal, metrics, name, program, sizes)
            self._report(metrics, {})
            return metrics

    @contextmanager
    def _running(self, resume: bool, config: str | None) -> Iterator[tuple[Loops, Journal]]:
        """Claims the folder, and has the teacher trained and pruned, where those are asked for."""
        folder, setup, example = self._folder, self._setup, self._script.example
        inputs = sum(x.numel() for x in trees.tensors_in(self._cast.program.route(example)))
        size = sum(map(costs.parameter_count, self._cast.models.values()))
        with ExitStack() as stack:
            stack.enter_context(folder.claimed(resume))
            if config is not None:
                folder.save_text("config.yaml", config)
            journal = stack.enter_context(
                closing(Journal(folder.path, setup.ranks.leads, self.settings.progress))
            )
            journal.say(f"Running on {setup.hardware}.")
            stack.enter_context(threads_for(size, inputs))
            stack.enter_context(preserved_random_state())

            def loop(name: str, program: Program, stages: Any, sharded: bool) -> Loop:
                def validate(step: int) -> Scores:
                    if program is self._cast.program:
                        self._cast.scorer.show_pairs(journal, example, step)
                    return self._cast.scorer.validation(program)

                scored = None if setup.batches.data.validation is None else validate
                return Loop(
                    name, program, stages, setup, folder, journal, received, scored, sharded
                )

            with ExitStack() as deferring:
                received = deferring.enter_context(signals.deferred())
                if self._script.pretrain is not None:
                    self._train_teacher(loop, self._script.pretrain)
                if self._cutter is not None:
                    deferring.close()  # pruning saves as it goes, so a signal may end it at once
                    self._cast = Cast(self._script, self.teacher, *self._cutter.cut(journal))
                    received = deferring.enter_context(signals.deferred())
                elif self._script.pretrain is not None:
                    self._cast = Cast(self._script, self.teacher, self.student, self._cast.plan)
                if resume:
                    self._keep_saved_recipe()
                yield loop, journal

    def _keep_saved_recipe(self) -> None:
        """A run goes on with the pairs that it began with, since its adapters are for those."""
        cast, losses, saved = self._cast, self._script.losses, self._folder.read_text("losses.yaml")
        if (
            isinstance(losses, Losses)
            and saved
            and cast.recipe
            and pairs_differ(saved, cast.recipe)
        ):
            script = replace(self._script, losses=replace(losses, saved=saved))
            self._cast = Cast(script, self.teacher, self.student, cast.plan)

    def _train_teacher(self, loop: Loops, stage: Stage) -> None:
        path = self.path / "teacher.safetensors"
        if self._folder.holds(path):
            load_weights(self.teacher, path)
        else:
            stages = {"teacher": (stage, self._setup.steps(stage))}
            loop("teacher", self._script.supervised(self.teacher, "teacher"), stages, False).run()
            self._setup.ranks.share(self.teacher.buffers())
            self._folder.save_model("teacher", self.teacher)
        for kind in ("last", "best") if self._setup.ranks.leads else ():
            self._folder.checkpoint(f"teacher_{kind}").unlink(missing_ok=True)
        self.teacher.zero_grad()

    def _score(
        self, journal: Journal, metrics: Metrics, name: str, program: Program | None, sizes: Metrics
    ) -> None:
        """None is the teacher."""
        scores = self._cast.scorer.final(program)
        metrics[name] = scores | sizes.get(name, sizes["student"])
        journal.scalars(name, {key: x for key, x in scores.items() if key != "loss"})
        if (main := main_score(scores)) is not None:
            journal.say(f"The {name}'s {main} is {report.shown(main, scores[main])}.")
        self._folder.save_metrics(metrics)

    def _fit(self, loop: Loops, journal: Journal) -> Metrics:
        cast, folder, device = self._cast, self._folder, self._setup.hardware.device
        alone, program, metrics = None, cast.program, Metrics()
        if cast.alone is not None:
            stages = {"baseline": (Stage(), self._script.steps)}
            alone = loop("baseline", cast.alone, stages, self._sharded)
            alone.start()
        if cast.recipe is not None:
            folder.save_text("losses.yaml", cast.recipe)
        sizes = cast.costs()
        cast.place_teacher()
        if self._sharded:
            self.merged.keep_live(to_the_end=True)
            shard(self.teacher.requires_grad_(False), self.teacher, device, trains=False)
            shard(program, self.student, device, trains=True)
        self._score(journal, metrics, "teacher", None, sizes)
        with (
            recomputing(self.student, self.settings.recompute),
            storing(self.merged, self._setup, self.path, self._script.steps),
        ):
            progress = loop("student", program, self._script.stages, self._sharded).run()
            for store in self.merged.stores.values():
                journal.say(f"The teacher's store {store}.")
        curves = {"student": progress.curves}
        folder.save_model("student", self.student.eval())
        self._score(journal, metrics, "student", program, sizes)
        if alone is not None:
            if self._sharded:
                shard(alone.program, alone.program.model, device, trains=True)
            with recomputing(alone.program.model, self.settings.recompute):
                curves["baseline"] = alone.run().curves
            self._score(journal, metrics, "baseline", alone.program, sizes)
        journal.hyperparameters(
            {"seed": self._setup.seed, **self._hyperparameters()}, metrics["student"]
        )
        self._report(metrics, curves)
        return metrics

    def _report(self, metrics: Metrics, curves: Mapping[str, Any]) -> None:
        device = self._setup.hardware.device
        on_cuda = device.type == "cuda"
        where = torch.cuda.get_device_name(device) if on_cuda else f"the {device.type.upper()}"
        losses = describe_losses(self.merged.terms.all(), self.merged.skipped)
        self._folder.save_text(
            "report.html", report.render(metrics, curves, losses, where, self.merged._repr_html_())
        )

    def _hyperparameters(self) -> dict[str, Any]:
        optimizer = self._setup.makers.optimizer([nn.Parameter(torch.zeros(1, 1))])
        options = {
            key: optimizer.defaults[key]
            for key in ("lr", "weight_decay")
            if key in optimizer.defaults
        }
        weights = {f"weights/{term.name}": term.weight for term in self.merged.terms.all()}
        return (
            asdict(self.settings)
            | {"hardware": str(self._setup.hardware)}
            | {"optimizer": type(optimizer).__name__}
            | options
            | weights
        )

    def load(self, checkpoint: str | Path | None = None) -> None:
        """Load the run's weights. The student's are its final ones, "last", "best" or a file's."""
        if self._script.pretrain is not None:
            load_weights(self.teacher, self.path / "teacher.safetensors")
        final = self.path / "student.safetensors"
        if checkpoint is None and final.exists():
            load_weights(self.student, final)
        else:
            name = checkpoint or "last"
            path = self._folder.checkpoint(str(name)) if name in ("last", "best") else Path(name)
            Checkpoint.load(path).load_student(self.student)

    def evaluate(self) -> Metrics:
        """Score both models as they are. Nothing is written."""
        data = self._setup.batches.data
        if data.test is None and data.validation is None:
            raise ConfigError("There is no test or validation data to score on.")
        cast = self._cast
        cast.place_teacher()
        return {
            name: cast.scorer.final(x) | {"parameters": costs.parameter_count(cast.models[name])}
            for name, x in (("teacher", None), ("student", cast.program))
        }

    def inspect(self) -> str:
        """The dry run: variables, pairs, adapters and costs as text; the pictures in the folder."""
        return inspecting.inspect(self._cast, self._script, self.path)

    def export(self, format: str = "safetensors", folder: str | Path | None = None) -> Path:
        """Write the student as it is, in one of `export.FORMATS`, and check what was written."""
        if any(map(is_sharded, self.student.parameters())):
            raise InputError("The student is sharded. Export it from a new, single process.")
        where = self.path / "export" if folder is None else Path(folder).expanduser()
        examples = self._setup.batches.examples(2)
        tokenizer = getattr(self._preprocess[0], "tokenizer", self._setup.batches.data.tokenizer)
        return export.export(self.student, examples, format, where, tokenizer)
