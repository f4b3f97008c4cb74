"""A whole run: the teacher, the distilled student, and the same student alone."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distill.data.batches import Batches, Division
from distill.data.preprocess import Preprocess
from distill.data.samples import LABELS
from distill.data.seeds import seed_everything
from distill.data.splits import Splits
from distill.errors import ConfigError, InputError, nearest
from distill.graph import trees
from distill.graph.modes import frozen, preserved_random_state
from distill.merged import Merged
from distill.merged.show import describe_losses
from distill.models.weights import load_weights
from distill.train import costs, export, report, signals
from distill.train.attaching import Losses, attach
from distill.train.checkpoints import Checkpoint
from distill.train.folder import RunFolder
from distill.train.hardware import DTYPES, Hardware, threads_for, usable
from distill.train.journal import Journal
from distill.train.loop import Loop, Setup
from distill.train.metrics import Metric, Scores, Tallies, main_score
from distill.train.optimisation import MakeOptimizer, Makers, MakeScheduler, default_optimizer
from distill.train.programs import Distilled, Program, Supervised
from distill.train.ranks import Ranks, is_sharded, shard
from distill.train.routing import Route
from distill.train.scoring import Scorer
from distill.train.settings import Stage, TrainerSettings
from distill.train.stages import in_stage, recomputing

Metrics = dict[str, Scores]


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
        settings: Those of `TrainerSettings`, such as `epochs` and `precision`.
    """

    def __init__(
        self,
        teacher: nn.Module,
        student: nn.Module,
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
        seed: int = 0,
        **settings: Any,
    ) -> None:
        if not isinstance(teacher, nn.Module) or not isinstance(student, nn.Module):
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
            data, division, seed, self._preprocess, chosen.workers, hardware.device.type == "cuda"
        )
        self._setup = setup = Setup(
            chosen, batches, hardware, ranks, Makers(optimizer, scheduler), seed
        )
        self._stages = {
            name: (x, setup.steps(x)) for name, x in (stages or {"student": Stage()}).items()
        }
        self._losses = Losses(auto={}) if isinstance(losses, str) else losses
        self._pretrain, self._metrics = pretrain, metrics or {}
        self._example = hardware.moved(batches.examples()[0])
        self._sharded = chosen.strategy == "fsdp" and ranks.grouped
        self.teacher, self.student = teacher.to(hardware.device), student.to(hardware.device)
        ranks.share(student.parameters())
        path = Path(output_dir or f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S.%f}").expanduser()
        self._folder = RunFolder(path, ranks)
        self._merge()
        labelled = LABELS in self._example
        if pretrain is not None and not labelled:
            raise ConfigError("The teacher cannot be trained first: the data has no labels.")
        self._alone = (
            self._supervised(copy.deepcopy(student), "student") if baseline and labelled else None
        )
        self._check()

    @property
    def merged(self) -> Merged:
        return self._program.merged

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes."""
        return self._setup.ranks.leads

    @property
    def _steps(self) -> int:
        return sum(steps for _, steps in self._stages.values())

    def _supervised(self, model: nn.Module, role: str) -> Supervised:
        return Supervised(model, Route(model, self._example, role), self._setup.batches.data.task)

    def _merge(self) -> None:
        setup = self._setup
        with preserved_random_state():
            seed_everything(setup.seed)  # the same adapters on every rank, and on a resume
            self._program = Distilled(
                self.teacher, self.student, self._example, setup.batches.padded
            )
            self.merged.total_steps = self._steps
            losses = self._losses
            self._recipe = None if losses is None else attach(self._program, losses, setup.batches)
        self._scorer = Scorer(setup, self._metrics, self._program)

    def _check(self) -> None:
        """Meet now whatever would stop the run later."""
        setup, program, example = self._setup, self._program, self._example
        data, settings = setup.batches.data, self.settings
        if data.validation is None and (settings.patience or settings.monitor):
            raise ConfigError("trainer.patience and trainer.monitor need validation data.")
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
                tallies = Tallies(data.task, self._metrics)
                tallies.update(output, teachers, example, counts=True)
                if scores := tallies.result([tallies.plain()]):
                    setup.gain(scores)
            if self._pretrain is not None:
                with frozen(self.teacher):
                    self._supervised(self.teacher, "teacher").result(example)
            if self._alone is not None:
                with frozen(self._alone):
                    self._alone.result(example)
        with frozen(program):
            for name, (stage, steps) in self._stages.items():
                with in_stage(program, stage, name):
                    setup.optimisation(program, stage, steps, sharded=False)

    def _place_teacher(self) -> None:
        device, dtype = self.settings.teacher_device, DTYPES[self.settings.teacher_precision]
        if device is not None or dtype is not None:
            self.merged.place_teachers(device, dtype)

    def _costs(self) -> Metrics:
        models = {"teacher": self.teacher, "student": self.student}
        found = {
            x: costs.measure(model, Route(model, self._example, x), self._example)
            for x, model in models.items()
        }
        return self._setup.ranks.gathered(found)[0]

    def fit(self, resume: bool = False, config: str | None = None) -> Metrics:
        """Train, score and save. Returns what `metrics.json` holds.

        Args:
            resume: Go on from what `output_dir` holds. Otherwise a folder with a run is refused.
            config: Text to keep as the folder's `config.yaml`.
        """
        if not self.merged.terms.all():
            raise ConfigError("losses needs at least one term.")
        folder, setup = self._folder, self._setup
        inputs = sum(x.numel() for x in trees.tensors_in(self._program.route(self._example)))
        size = costs.parameter_count(self.teacher) + costs.parameter_count(self.student)
        with ExitStack() as stack:
            received = stack.enter_context(signals.deferred())
            stack.enter_context(folder.claimed(resume))
            if config is not None:
                folder.save_text("config.yaml", config)
            journal = stack.enter_context(
                closing(Journal(folder.path, setup.ranks.leads, self.settings.progress))
            )
            stack.enter_context(threads_for(size, inputs))
            stack.enter_context(preserved_random_state())

            def loop(name: str, program: Program, stages: Any, sharded: bool) -> Loop:
                def validate(step: int) -> Scores:
                    if program is self._program:
                        self._scorer.show_pairs(journal, self._example, step)
                    return self._scorer.validation(program)

                scored = None if setup.batches.data.validation is None else validate
                return Loop(
                    name, program, stages, setup, folder, journal, received, scored, sharded
                )

            return self._run(loop, journal)

    def _train_teacher(self, loop: Callable[..., Loop], stage: Stage) -> None:
        path = self.path / "teacher.safetensors"
        if self._folder.holds(path):
            load_weights(self.teacher, path)
        else:
            stages = {"teacher": (stage, self._setup.steps(stage))}
            loop("teacher", self._supervised(self.teacher, "teacher"), stages, False).run()
            self._setup.ranks.share(self.teacher.buffers())
            self._folder.save_model("teacher", self.teacher)
        for kind in ("last", "best") if self._setup.ranks.leads else ():
            self._folder.checkpoint(f"teacher_{kind}").unlink(missing_ok=True)
        self.teacher.zero_grad()
        self._merge()  # similarity means something only now

    def _run(self, loop: Callable[..., Loop], journal: Journal) -> Metrics:
        folder, device, metrics = self._folder, self._setup.hardware.device, Metrics()
        alone = None
        if self._alone is not None:
            alone = loop(
                "baseline", self._alone, {"baseline": (Stage(), self._steps)}, self._sharded
            )
            alone.start()
        if self._pretrain is not None:
            self._train_teacher(loop, self._pretrain)
        if self._recipe is not None:
            folder.save_text("losses.yaml", self._recipe)
        sizes, program = self._costs(), self._program
        self._place_teacher()
        if self._sharded:
            self.merged.keep_live(to_the_end=True)
            shard(self.teacher.requires_grad_(False), self.teacher, device, trains=False)
            shard(program, self.student, device, trains=True)

        def score(name: str, scored: Program | None) -> None:
            scores = self._scorer.final(scored)
            metrics[name] = scores | sizes.get(name, sizes["student"])
            journal.scalars(name, {key: x for key, x in scores.items() if key != "loss"})
            if (main := main_score(scores)) is not None:
                journal.say(f"The {name}'s {main} is {report.shown(main, scores[main])}.")
            folder.save_metrics(metrics)

        score("teacher", None)
        with recomputing(self.student, self.settings.recompute):
            curves = {"student": loop("student", program, self._stages, self._sharded).run().curves}
        folder.save_model("student", self.student.eval())
        score("student", program)
        if alone is not None:
            if self._sharded:
                shard(alone.program, alone.program.model, device, trains=True)
            with recomputing(alone.program.model, self.settings.recompute):
                curves["baseline"] = alone.run().curves
            score("baseline", alone.program)
        journal.hyperparameters(
            {"seed": self._setup.seed, **self._hyperparameters()}, metrics["student"]
        )
        where = (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"the {device.type.upper()}"
        )
        losses = describe_losses(self.merged.terms.all(), self.merged.skipped)
        folder.save_text("report.html", report.render(metrics, curves, losses, where))
        return metrics

    def _hyperparameters(self) -> dict[str, Any]:
        optimizer = self._setup.makers.optimizer([nn.Parameter(torch.zeros(1, 1))])
        options = {
            key: optimizer.defaults[key]
            for key in ("lr", "weight_decay")
            if key in optimizer.defaults
        }
        weights = {f"weights/{term.name}": term.weight for term in self.merged.terms.all()}
        return asdict(self.settings) | {"optimizer": type(optimizer).__name__} | options | weights

    def load(self, checkpoint: str | Path | None = None) -> None:
        """Load the run's weights. The student's are its final ones, "last", "best" or a file's."""
        if self._pretrain is not None:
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
        scored = {"teacher": None, "student": self._program}
        models = {"teacher": self.teacher, "student": self.student}
        self._place_teacher()
        return {
            name: self._scorer.final(x) | {"parameters": costs.parameter_count(models[name])}
            for name, x in scored.items()
        }

    def export(self, format: str = "safetensors", folder: str | Path | None = None) -> Path:
        """Write the student as it is, in one of `export.FORMATS`, and check what was written."""
        if any(map(is_sharded, self.student.parameters())):
            raise InputError("The student is sharded. Export it from a new, single process.")
        where = self.path / "export" if folder is None else Path(folder).expanduser()
        examples = self._setup.batches.examples(2)
        return export.export(self.student, examples, format, where, self._preprocess[0])
