"""Early stopping."""

from collections.abc import Mapping

from distill.callbacks.base import Callback, TrainState
from distill.errors import ConfigError


class EarlyStopping(Callback):
    """Stops after `patience` validations without a better score, and keeps the best weights.

    Only the last stage stops early: one that trains hints alone cannot be scored.
    """

    def __init__(self, patience: int) -> None:
        if not isinstance(patience, int) or patience < 1:
            raise ConfigError(f"patience is a number of validations from 1, not {patience!r}.")
        self.patience = patience

    def on_train_start(self, state: TrainState) -> None:
        state.keep_best = True

    def on_stage_start(self, state: TrainState) -> None:
        self._stop_if_stale(state)

    def on_validation_end(self, state: TrainState, scores: Mapping[str, float]) -> None:
        self._stop_if_stale(state)

    def _stop_if_stale(self, state: TrainState) -> None:
        if state.is_last_stage and state.since_best >= self.patience:
            state.should_stop = True
