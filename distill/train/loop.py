"""One training loop, for a teacher, a distilled student and a student alone."""

import math
import shlex
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from torch import Tensor

from distill.data.batches import Batches, Part
from distill.data.seeds import mixed, seed_everything
from distill.errors import ConfigError, Interrupted, NonFiniteLoss
from distill.graph import numbers_of
from distill.merged import Merged
from distill.train.devices.hardware import Hardware
from distill.train.devices.ranks import Ranks, laid_out_like
from distill.train.files.checkpoints import Checkpoint, Progress
from distill.train.files.folder import RunFolder
from distill.train.files.journal import Journal
from distill.train.metrics import LOWER_IS_BETTER, Scores, main_score
from distill.train.optimisation import Average, Makers, Optimisation
from distill.train.programs import Program
from distill.train.sampling import sampled
from distill.train.settings import Stage, TrainerSettings
from distill.train.signals import Received
from distill.train.stages import in_stage
from distill.train.stepping import Reading, Stepper

_VALIDATIONS, _LEAST_INTERVAL = 10, 500


@dataclass(frozen=True)
class Setup:
    """What all the trainings of a run share, so that they see the same batches and budget."""

    settings: TrainerSettings
    batches: Batches
    hardware: Hardware
    ranks: Ranks
    makers: Makers
    seed: int

    @property
    def epoch(self) -> int:
        """Its steps. A stream of unknown length counts as one epoch of `max_steps`."""
        steps = self.batches.steps_per_epoch or self.settings.max_steps
        if steps is None:
            raise ConfigError("The training data has no length, so set trainer.max_steps.")
        return steps

    def steps(self, stage: Stage) -> int:
        steps = (stage.epochs or self.settings.epochs) * self.epoch
        return min(steps, self.settings.max_steps or steps)

    def validation_interval(self, steps: int) -> int:
        """In steps: whole epochs, unless the stage has only one."""
        if self.settings.validate_every is not None:
            return self.settings.validate_every * self.epoch
        if steps <= self.epoch:
            return max(math.ceil(steps / _VALIDATIONS), _LEAST_INTERVAL)
        return math.ceil(steps / self.epoch / _VALIDATIONS) * self.epoch

    def optimisation(
        self, program: Program, stage: Stage, steps: int, sharded: bool
    ) -> Optimisation:
        scaler = self.hardware.scaler(sharded)
        return Optimisation(
            program.trained, self.makers, self.settings, scaler, steps, self.epoch, stage.lr
        )

    def gain(self, scores: Scores) -> float:
        """The monitored score, higher for better."""
        wanted = self.settings.monitor or main_score(scores) or ""
        name = wanted.removeprefix("-")
        if name not in scores:
            raise ConfigError(f"trainer.monitor is one of {', '.join(scores)}, not '{name}'.")
        return -scores[name] if name != wanted or name in LOWER_IS_BETTER else scores[name]


@dataclass
class Loop:
    name: str
    program: Program
    # Each stage by its name, with its number of steps.
    stages: Mapping[str, tuple[Stage, int]]
    setup: Setup
    folder: RunFolder
    journal: Journal
    received: Received
    # Scores the model as it is, at this step. None without validation data.
    validate: Callable[[int], Scores] | None
    sharded: bool = False

    def _path(self, kind: str) -> Path:
        return self.folder.checkpoint(kind if self.name == "student" else f"{self.name}_{kind}")

    def _write(self, kind: str, progress: Progress, *more: dict[str, Tensor]) -> None:
        weights = self.program.trained.state_dict(keep_vars=True)
        Checkpoint(weights, progress, *more).save(self._path(kind), self.setup.ranks)

    def start(self) -> None:
        """Keep the starting weights, unless there is a checkpoint already."""
        if not self.folder.holds(self._path("last")):
            self._write("last", Progress())

    def _restore(self) -> dict[str, Tensor]:
        """Take up the last checkpoint, if there is one. Returns its optimiser's tensors."""
        trained, saved = self.program.trained, Checkpoint({}, Progress())
        if self.folder.holds(self._path("last")):
            saved = Checkpoint.load(self._path("last"), trained)
            saved.load_into(trained)
        modules = dict(self.program.model.named_modules())
        self._first_numbers = {name: numbers_of(module) for name, module in modules.items()}
        for name in modules.keys() & saved.progress.numbers.keys():
            vars(modules[name]).update(saved.progress.numbers[name])
        self._progress, self._average = saved.progress, Average(trained, self.setup.settings.ema)
        for key in self._average.values.keys() & saved.average.keys():
            value = self._average.values[key]
            value.copy_(laid_out_like(saved.average[key], value))
        return saved.optimizer

    def run(self) -> Progress:
        """Go on from any last checkpoint. Leaves the weights to keep in the model."""
        moments, setup, program = self._restore(), self.setup, self.program
        progress = self._progress
        for index, (name, (stage, steps)) in enumerate(self.stages.items()):
            if index > progress.stage:
                progress.begin(index)
                moments = {}
            if index == progress.stage and progress.done < steps and not self._out_of_patience():
                with in_stage(program, stage, name):
                    self._optimisation = setup.optimisation(program, stage, steps, self.sharded)
                    self._optimisation.restore(
                        moments, progress.plain, progress.done, progress.gains
                    )
                    moments = {}
                    self._stage(name, steps)
        self._average.apply()
        if setup.settings.patience is not None and progress.best is not None:
            Checkpoint.load(self._path("best"), program.trained).load_into(program.trained)
        return progress

    def _out_of_patience(self) -> bool:
        """Only the last stage stops early: one that trains hints alone cannot be scored."""
        patience, progress = self.setup.settings.patience, self._progress
        return (
            patience is not None
            and progress.stage == len(self.stages) - 1
            and progress.since_best >= patience
        )

    def _stage(self, title: str, steps: int) -> None:
        setup, progress, optimisation = self.setup, self._progress, self._optimisation
        settings, ranks, device = setup.settings, setup.ranks, setup.hardware.device
        stepper = Stepper(self.program, setup.hardware, ranks, self.sharded)
        every = setup.validation_interval(steps)
        batches = setup.batches.training(progress.step, progress.step + steps - progress.done)
        merged = self.program.trained if isinstance(self.program.trained, Merged) else None
        saved_at, self._clock = monotonic(), (monotonic(), progress.step)
        name = title if len(self.stages) > 1 else self.name
        owning = nullcontext(lambda: None) if merged is None else merged.owning_teachers()
        with (
            closing(batches),
            self.journal.bar(name, progress.done, steps) as bar,
            owning as verify_teachers,
        ):
            for parts in batches:
                # Dropout then depends on the step alone, and no random state need be saved.
                seed_everything(int(mixed(setup.seed, ranks.rank, progress.step)[0]), device)
                if merged is not None:
                    merged.step = progress.step
                if merged is not None and settings.on_policy:
                    parts = self._on_policy(parts)
                rate = optimisation.rate
                stepper.backward(progress.step + 1, parts, optimisation.scaler)
                progress.step, progress.done = progress.step + 1, progress.done + 1
                optimisation.update(progress.done)
                self._average.update(progress.step)
                bar.update()

                validates = progress.done % every == 0 or progress.done == steps
                saves = validates or progress.step % (settings.checkpoint_every or math.inf) == 0
                # Several ranks can only agree to stop where they meet anyway.
                stops = self.received.signal and ranks.count == 1
                if not (saves or stops or progress.step % settings.log_every == 0):
                    continue
                late = monotonic() - saved_at > settings.checkpoint_seconds
                reading = stepper.read([self.received.signal, late])
                signal, late_anywhere = reading.flags
                bar.set_postfix(loss=f"{self._log(reading, stepper, rate):.4f}", refresh=False)
                if saves or signal or late_anywhere:
                    verify_teachers()
                if validates and self.validate is not None:
                    self._validate(self.validate)
                if saves or signal or late_anywhere:
                    self._save()
                    saved_at = monotonic()
                if signal:
                    raise interrupted(int(signal), self.folder)
                if self._out_of_patience():
                    return

    def _on_policy(self, parts: list[Part]) -> list[Part]:
        """The steps that sample are evenly spaced, and the same on every rank."""
        share, step, hardware = (
            self.setup.settings.on_policy,
            self._progress.step,
            self.setup.hardware,
        )
        if int((step + 1) * share) == int(step * share):
            return parts
        with hardware.autocast():
            return [Part(sampled(self.program.model, hardware.moved(x)), size) for x, size in parts]

    def _log(self, reading: Reading, stepper: Stepper, rate: float) -> float:
        """Write the scalars, and stop at a term that is not finite. Returns the loss."""
        if reading.spoilt is not None:
            step, term, value = reading.spoilt
            raise NonFiniteLoss(
                f"The {self.name}'s loss '{term}' is {value} at step {step}. "
                "Lower optimizer.lr, or use trainer.precision=fp32."
            )
        means, step, (since, then) = reading.means, self._progress.step, self._clock
        weights = {term: float(weight) for term, weight in stepper.weights.items()}
        loss = sum(value * weights.get(term, 1) for term, value in means.items())
        samples = (step - then) * self.setup.settings.batch_size
        values = {
            "loss": loss,
            "learning_rate": rate,
            "samples_per_second": samples / max(monotonic() - since, 1e-9),
        }
        if (memory := self.setup.hardware.peak_megabytes()) is not None:
            values["peak_megabytes"] = memory
        self.journal.scalars(self.name, values, step)
        self.journal.scalars(f"{self.name}/terms", means, step)
        self.journal.scalars(f"{self.name}/weights", weights, step)
        for term, value in means.items():
            self._progress.note(f"terms/{term}", value)
        self._clock = monotonic(), step
        return loss

    def _validate(self, validate: Callable[[int], Scores]) -> None:
        progress = self._progress
        with self._average.applied():
            scores = validate(progress.step)
            self.journal.scalars(f"{self.name}/validation", scores, progress.step)
            for name, value in scores.items():
                progress.note(f"validation/{name}", value)
            if not scores:
                return
            progress.gains.append(gain := self.setup.gain(scores))
            progress.since_best += 1
            if math.isfinite(gain) and (progress.best is None or gain > progress.best):
                progress.best, progress.since_best = gain, 0
                self._write("best", progress)
        self._optimisation.validated(gain)

    def _changed_numbers(self) -> dict[str, dict[str, float]]:
        changed, saved = {}, self._progress.numbers
        for name, module in self.program.model.named_modules():
            first = self._first_numbers.get(name, {})
            numbers = numbers_of(module).items()
            changed[name] = {
                key: x for key, x in numbers if first.get(key) != x or key in saved.get(name, ())
            }
        return {name: numbers for name, numbers in changed.items() if numbers}

    def _save(self) -> None:
        self._progress.numbers = self._changed_numbers()
        tensors, self._progress.plain = self._optimisation.state()
        self._write("last", self._progress, tensors, self._average.values)


def interrupted(signal: int, folder: RunFolder) -> Interrupted:
    error = Interrupted(
        f"Saved. To go on: distill resume={shlex.quote(str(folder.path))}, or fit(resume=True)."
    )
    error.signal = signal
    return error
