"""The description of a run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from distill.batch import Batch, teacher_view
from distill.callbacks import Callback
from distill.data.batches import Batches
from distill.errors import ConfigError
from distill.merged import Merged
from distill.tasks import BaseTask
from distill.train.attaching import Losses
from distill.train.devices.hardware import Hardware
from distill.train.devices.placement import placed_for
from distill.train.devices.ranks import Ranks
from distill.train.optimisation import MakeOptimizer, MakeScheduler, Optimisation
from distill.train.settings import Stage, TrainerSettings

_VALIDATIONS, _LEAST_INTERVAL = 10, 500


@dataclass(frozen=True)
class RunSpec:
    """All that a run's trainings share, so that they see the same batches and the same budget."""

    settings: TrainerSettings
    hardware: Hardware
    ranks: Ranks
    seed: int
    task: BaseTask
    batches: Batches
    losses: Losses | Callable[[Merged], object] | None
    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None
    stages: Mapping[str, Stage]
    pretrain: Stage | None
    baseline: bool
    # The user's own, beside the task's: metric objects, or functions of `(output, batch)`.
    metrics: Mapping[str, Any]
    callbacks: Sequence[Callback]
    loggers: Sequence[Any]

    @cached_property
    def example(self) -> Batch:
        """The first training batch, on the device."""
        return self.hardware.moved(self.batches.examples()[0])

    def teacher_batch(self, teacher: nn.Module, name: str, batch: Batch) -> Batch:
        """A teacher's form of a batch, on its device and in its precision."""
        return placed_for(teacher, teacher_view(batch, name), self.settings)

    @property
    def is_sharded(self) -> bool:
        return self.settings.strategy == "fsdp" and self.ranks.grouped

    @property
    def epoch_steps(self) -> int:
        """A stream of unknown length counts as one epoch of `max_steps`."""
        steps = self.batches.steps_per_epoch or self.settings.max_steps
        if steps is None:
            raise ConfigError("The training data has no length, so set trainer.max_steps.")
        return steps

    def steps_in(self, stage: Stage) -> int:
        steps = (stage.epochs or self.settings.epochs) * self.epoch_steps
        return min(steps, self.settings.max_steps or steps)

    @property
    def total_steps(self) -> int:
        """Those of the student, over all its stages."""
        return sum(map(self.steps_in, self.stages.values()))

    def validation_interval(self, steps: int) -> int:
        """In steps: whole epochs, unless the stage has only one."""
        if self.settings.validate_every is not None:
            return self.settings.validate_every * self.epoch_steps
        if steps <= self.epoch_steps:
            return max(math.ceil(steps / _VALIDATIONS), _LEAST_INTERVAL)
        return math.ceil(steps / self.epoch_steps / _VALIDATIONS) * self.epoch_steps

    def optimisation(
        self, trained: nn.Module, stage: Stage, steps: int, sharded: bool = False
    ) -> Optimisation:
        return Optimisation(
            trained,
            self.optimizer,
            self.scheduler,
            self.settings,
            self.hardware.scaler(sharded),
            steps=steps,
            epoch_steps=self.epoch_steps,
            lr=stage.lr,
        )
