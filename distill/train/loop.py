"""The training loop, for a teacher, a distilled student and a student alone."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from time import monotonic
from typing import Any

from torch import Tensor

from distill.batch import Batch
from distill.callbacks import Callback, TrainState
from distill.data.batches import Part
from distill.data.seeds import mixed, seed_everything
from distill.errors import Interrupted, NonFiniteLoss
from distill.graph import frozen, numeric_attributes, preserved_random_state
from distill.loggers import Logger
from distill.sharding import reshard
from distill.train.console import Console
from distill.train.evaluation import Evaluator
from distill.train.files.checkpoints import Checkpoint, Progress
from distill.train.files.folder import RunFolder
from distill.train.files.frozen import FrozenWeights
from distill.train.objective import Objective
from distill.train.settings import Stage
from distill.train.signals import ReceivedSignal
from distill.train.spec import RunSpec
from distill.train.stages import in_stage
from distill.train.step import Reading, Stepper

_STARVED_SECONDS = 10.0


def train_state(name: str, objective: Objective, spec: RunSpec, is_sharded: bool) -> TrainState:
    """What the callbacks see of a training before its first step."""

    def fetch(names: Sequence[str], batch: Batch) -> dict[str, Any]:
        with frozen(objective), preserved_random_state(), spec.hardware.autocast():
            values: dict[str, Any] = objective(objective.fetch, names, batch)
        reshard(objective)
        return values

    return TrainState(name, objective.merged, spec.task, spec.example, fetch, is_sharded)


def _by_class(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Each callback under its name in checkpoints: its class's, numbered if need be."""
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = callback
    return named


def prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


@dataclass
class Loop:
    """Trains one objective through its stages, from its last checkpoint if it has one."""

    name: str
    objective: Objective
    # Each stage by its name, with its number of steps.
    stages: Mapping[str, tuple[Stage, int]]
    spec: RunSpec
    evaluator: Evaluator
    folder: RunFolder
    logger: Logger
    console: Console
    received: ReceivedSignal
    is_sharded: bool = False

    def __post_init__(self) -> None:
        self._frozen = FrozenWeights(self.objective.model)
        # The wait for batches at the last log; and how long that has dominated, until it is said.
        self._waited = 0.0
        self._starved: float | None = 0.0

    def _write(
        self,
        kind: str,
        progress: Progress,
        moments: dict[str, Tensor] | None = None,
        callbacks: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        weights, frozen = self._frozen.left_out_of(self.objective.merged.state_dict(keep_vars=True))
        saved = Checkpoint(weights, progress, moments or {}, callbacks or {}, frozen)
        saved.save(self.folder.checkpoint(kind, self.name), self.spec.ranks)

    def _load(self, kind: str) -> Checkpoint:
        saved = Checkpoint.load(self.folder.checkpoint(kind, self.name), self.objective.merged)
        saved.load_into(self.objective.merged)
        return saved

    def _has_begun(self) -> bool:
        return self.folder.holds(self.folder.checkpoint("last", self.name))

    def save_start(self) -> None:
        """Keep the starting weights, unless there is a checkpoint already."""
        if not self._has_begun():
            self._write("last", Progress())

    def _restore(self) -> dict[str, Tensor]:
        """Take up the last checkpoint, if there is one. Returns its optimiser's tensors."""
        saved = self._load("last") if self._has_begun() else Checkpoint({}, Progress())
        self._progress = saved.progress
        modules = dict(self.objective.model.named_modules())
        self._first_numbers = {name: numeric_attributes(module) for name, module in modules.items()}
        for name in modules.keys() & saved.progress.numbers.keys():
            vars(modules[name]).update(saved.progress.numbers[name])
        self._state = train_state(self.name, self.objective, self.spec, self.is_sharded)
        self._state.logger, self._state.step = self.logger, saved.progress.step
        for name, callback in _by_class(self.spec.callbacks).items():
            callback.on_train_start(self._state)
            if name in saved.callbacks:
                callback.load_state_dict(saved.callbacks[name])
        return saved.optimizer

    def run(self) -> Progress:
        """Train, and leave the weights to keep in the model."""
        moments, spec = self._restore(), self.spec
        progress, state = self._progress, self._state
        for index, (name, (stage, steps)) in enumerate(self.stages.items()):
            if index > progress.stage:
                progress.begin(index)
                moments = {}
            if index < progress.stage or progress.done >= steps:
                continue
            with in_stage(self.objective, stage, name):
                optimisation = spec.optimisation(state.merged, stage, steps, self.is_sharded)
                optimisation.restore(moments, progress.plain, progress.done, progress.gains)
                self._optimisation, moments = optimisation, {}
                state.stage, state.is_last_stage = name, index == len(self.stages) - 1
                state.optimizer, state.since_best = optimisation.optimizer, progress.since_best
                state.should_stop = False
                for callback in spec.callbacks:
                    callback.on_stage_start(state)
                if not self._any_rank_stops():
                    self._train_stage(name if len(self.stages) > 1 else self.name, steps)
        for callback in spec.callbacks:
            callback.on_train_end(state)
        if state.keep_best and progress.best is not None:
            self._load("best")
        return progress

    def _any_rank_stops(self) -> bool:
        return any(self.spec.ranks.gathered(self._state.should_stop))

    def _step(self, stepper: Stepper, parts: Sequence[Part]) -> None:
        spec, progress, state = self.spec, self._progress, self._state
        # Dropout then depends on the step alone, and no random state need be saved.
        seed = int(mixed(spec.seed, spec.ranks.rank, progress.step)[0])
        seed_everything(seed, spec.hardware.device)
        state.merged.step = progress.step
        parts = [Part(self._prepared(batch), size) for batch, size in parts]
        stepper.backward(progress.step + 1, parts, self._optimisation.scaler)
        progress.step, progress.done = progress.step + 1, progress.done + 1
        self._optimisation.update(progress.done)
        state.step = progress.step
        for callback in spec.callbacks:
            callback.on_step_end(state)

    def _prepared(self, batch: Batch) -> Batch:
        batch = self.spec.batches.on_device(batch, self.spec.hardware.moved)
        with self.spec.hardware.autocast():
            for callback in self.spec.callbacks:
                batch = callback.on_batch(self._state, batch)
        return batch

    def _train_stage(self, title: str, steps: int) -> None:
        spec, progress, state = self.spec, self._progress, self._state
        settings, interval = spec.settings, spec.validation_interval(steps)
        stepper = Stepper(self.objective, spec.hardware, spec.ranks, self.is_sharded)
        batches = spec.batches.training(progress.step, progress.step + steps - progress.done)
        self._waited = spec.batches.waited
        saved_at, self._clock = monotonic(), (monotonic(), progress.step)
        with (
            closing(batches),
            self.console.bar(title, progress.done, steps) as bar,
            state.merged.owning_teachers() as verify_teachers,
        ):
            for parts in batches:
                rate = self._optimisation.rate
                self._step(stepper, parts)
                bar.update()

                validates = progress.done % interval == 0 or progress.done == steps
                saves = validates or progress.step % (settings.checkpoint_every or math.inf) == 0
                # Several ranks can only agree to stop where they meet anyway.
                stops = (self.received.signal or state.should_stop) and spec.ranks.count == 1
                if not (saves or stops or progress.step % settings.log_every == 0):
                    continue
                is_late = monotonic() - saved_at > settings.checkpoint_seconds
                reading = stepper.read([self.received.signal, is_late, state.should_stop])
                signal, saves = reading.flags[0], saves or any(reading.flags)
                bar.set_postfix(loss=f"{self._log(reading, stepper, rate):.4f}", refresh=False)
                if not saves:
                    continue
                verify_teachers()
                if validates and spec.batches.data.validation is not None:
                    self._validate()
                self._save()
                saved_at = monotonic()
                if signal:
                    raise _interrupted(int(signal), self.folder)
                if self._any_rank_stops():
                    return

    def _log(self, reading: Reading, stepper: Stepper, rate: float) -> float:
        """Log the scalars, and stop at a term that is not finite. Returns the loss."""
        if reading.non_finite is not None:
            step, term, value = reading.non_finite
            raise NonFiniteLoss(
                f"The {self.name}'s loss '{term}' is {value} at step {step}. "
                "Lower optimizer.lr, or use trainer.precision=fp32."
            )
        means, step, (last_time, last_step) = reading.means, self._progress.step, self._clock
        weights = {term: float(weight) for term, weight in stepper.weights.items()}
        loss = sum(value * weights.get(term, 1) for term, value in means.items())
        samples = (step - last_step) * self.spec.settings.batch_size
        values = {
            "loss": loss,
            "learning_rate": rate,
            "samples_per_second": samples / max(monotonic() - last_time, 1e-9),
        }
        if (memory := self.spec.hardware.peak_megabytes()) is not None:
            values["peak_megabytes"] = memory
        values |= prefixed("terms", means) | prefixed("weights", weights)
        self.logger.log_metrics(prefixed(self.name, values), step)
        self._progress.note(prefixed("terms", means))
        self._watch_loader(monotonic() - last_time)
        self._clock = monotonic(), step
        return loss

    def _watch_loader(self, seconds: float) -> None:
        """Say once, after it has lasted a while, that steps mostly wait for their batches."""
        batches = self.spec.batches
        waited, self._waited = batches.waited - self._waited, batches.waited
        if self._starved is None:
            return
        self._starved = self._starved + seconds if waited > seconds / 2 else 0.0
        if self._starved > _STARVED_SECONDS:
            self._starved = None
            self.console.note(
                f"Making batches takes {waited / seconds:.0%} of the time, with {batches.workers} "
                f"workers. If there are cores to spare, give trainer.workers={batches.workers + 4}."
            )

    def _validate(self) -> None:
        progress, state = self._progress, self._state
        for callback in self.spec.callbacks:
            callback.on_validation_start(state)
        scores = self.evaluator.validation(self.objective)
        if scores:
            self.logger.log_metrics(prefixed(f"{self.name}/validation", scores), progress.step)
            progress.note(prefixed("validation", scores))
            gain = self.evaluator.gain(scores)
            progress.gains.append(gain)
            progress.since_best += 1
            if math.isfinite(gain) and (progress.best is None or gain > progress.best):
                progress.best, progress.since_best = gain, 0
                self._write("best", progress)
            state.since_best = progress.since_best
            self._optimisation.validated(gain)
        # In reverse, so that what one changed for the validation still holds for the later ones.
        for callback in reversed(self.spec.callbacks):
            callback.on_validation_end(state, scores)

    def _changed_numbers(self) -> dict[str, dict[str, float]]:
        """By module: the numeric attributes that the training has changed."""
        changed, saved = {}, self._progress.numbers
        for name, module in self.objective.model.named_modules():
            first = self._first_numbers.get(name, {})
            numbers = numeric_attributes(module).items()
            changed[name] = {
                key: x for key, x in numbers if first.get(key) != x or key in saved.get(name, ())
            }
        return {name: numbers for name, numbers in changed.items() if numbers}

    def _save(self) -> None:
        self._progress.numbers = self._changed_numbers()
        moments, self._progress.plain = self._optimisation.state()
        callbacks = {name: x.state_dict() for name, x in _by_class(self.spec.callbacks).items()}
        self._write("last", self._progress, moments, callbacks)


def _interrupted(signal: int, folder: RunFolder) -> Interrupted:
    error = Interrupted(
        f"Saved. To go on: distill resume={shlex.quote(str(folder.path))}, or fit(resume=True)."
    )
    error.signal = signal
    return error
