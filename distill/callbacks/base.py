"""The hooks of a callback, and what they are given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from distill.batch import Batch
from distill.loggers import Logger
from distill.merged import Merged
from distill.tasks import BaseTask


@dataclass
class TrainState:
    """One training, as its callbacks see it. A run has up to three: `name` says which this is."""

    # "student", "baseline", or "teacher" while that is pretrained.
    name: str
    # The program that is stepped. It has teachers only for the student.
    merged: Merged
    task: BaseTask
    # A training batch; and a function of names and a batch that gives those variables' values.
    example: Batch
    fetch: Callable[[Sequence[str], Batch], dict[str, Any]]
    is_sharded: bool = False
    # All of the run's loggers as one. It does nothing on any rank but the first.
    logger: Logger = field(default_factory=Logger)
    # The steps done, over all stages; the present stage's name; and its optimiser.
    step: int = 0
    stage: str = ""
    is_last_stage: bool = False
    optimizer: Optimizer | None = None
    # How many of this stage's validations have passed since the monitored score was best.
    since_best: int = 0
    # Set these to end the present stage, and to finish with the best weights and not the last.
    should_stop: bool = False
    keep_best: bool = False

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        return self.merged.student


class Callback:
    """Code that the trainer runs on every rank, at fixed points. Override the hooks that you need.

    The same object serves each training of a run in turn, so reset it in `on_train_start`.
    """

    def check(self, state: TrainState) -> None:
        """Raise here if the run cannot work. It is called when the trainer is built."""

    def on_train_start(self, state: TrainState) -> None:
        """A training begins, or is resumed. For a resumed one, `load_state_dict` comes next."""

    def on_stage_start(self, state: TrainState) -> None:
        """A stage begins, or is resumed, with a new optimiser."""

    def on_batch(self, state: TrainState, batch: Batch) -> Batch:
        """The batch to train on, given one that is on the device."""
        return batch

    def on_step_end(self, state: TrainState) -> None:
        """The optimiser has stepped."""

    def on_validation_start(self, state: TrainState) -> None:
        """The model is about to be scored."""

    def on_validation_end(self, state: TrainState, scores: Mapping[str, float]) -> None:
        """The model has been scored, and saved if it is the best so far."""

    def on_train_end(self, state: TrainState) -> None:
        """The last stage is over."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep of it: each value is a tensor, or what JSON can hold."""
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take up what `state_dict` gave."""
