"""An exponential moving average of the weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from distill.callbacks.base import Callback, TrainState
from distill.errors import ConfigError
from distill.sharding import laid_out_like


class EMA(Callback):
    """Keeps a moving average of the parameters that train, which is what is scored and saved."""

    def __init__(self, decay: float) -> None:
        if not 0 <= decay < 1:
            raise ConfigError(f"The decay of an EMA is a share from 0 up to 1, not {decay}.")
        self.decay = decay

    def on_train_start(self, state: TrainState) -> None:
        self._parameters: dict[str, Tensor] = {
            name: x for name, x in state.model.named_parameters("student") if x.requires_grad
        }
        self._average = self._copied()

    def on_step_end(self, state: TrainState) -> None:
        # Else the random start would linger for thousands of steps.
        decay = min(self.decay, state.step / (state.step + 9))
        update = get_ema_multi_avg_fn(decay)
        update(list(self._average.values()), list(self._parameters.values()), None)

    def on_validation_start(self, state: TrainState) -> None:
        self._trained = self._copied()
        self._load(self._average)

    def on_validation_end(self, state: TrainState, scores: Mapping[str, float]) -> None:
        self._load(self._trained)
        self._trained = {}

    def on_train_end(self, state: TrainState) -> None:
        self._load(self._average)
        self._average = {}

    def state_dict(self) -> dict[str, Any]:
        return self._average

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in self._average.keys() & saved.keys():
            self._average[name].copy_(laid_out_like(saved[name], self._average[name]))

    def _copied(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self._parameters.items()}

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._parameters[name].copy_(weight)
