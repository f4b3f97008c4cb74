"""One stage's optimiser, schedule and loss scaling."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from distill.errors import ConfigError
from distill.patterns import select
from distill.sharding import laid_out_like
from distill.train.settings import TrainerSettings

MakeOptimizer = Callable[[Any], Optimizer]
# Takes the optimiser, and how often the scheduler will be stepped.
MakeScheduler = Callable[[Optimizer, int], Any]


def default_optimizer(parameters: Any) -> Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-3, fused=True)


def _groups(trained: nn.Module, wanted: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A parameter joins the first group that matches it. The rest come last."""
    named = {name.removeprefix("student."): x for name, x in trained.named_parameters()}
    free, groups = {name: x for name, x in named.items() if x.requires_grad}, []
    for group in (*wanted, {"match": "*"}):
        names = select([group["match"]], list(named), "trainer.groups")
        parameters = [free.pop(name) for name in list(free) if name in names]
        options = {key: value for key, value in group.items() if key != "match"}
        if parameters:
            groups.append({"params": parameters, **options})
    if not groups:
        raise ConfigError("Nothing is left to train: every parameter is frozen.")
    return groups


def _rate(step: int, total: int, warmup: float) -> float:
    """The learning rate at `step`, as a share of its peak."""
    rising = int(total * warmup)
    if step < rising:
        return (step + 1) / (rising + 1)
    return (1 + math.cos(math.pi * (step - rising) / (total - rising))) / 2


class Optimisation:
    """One stage's optimiser, with its schedule, loss scaling and clipping."""

    def __init__(
        self,
        trained: nn.Module,
        make_optimizer: MakeOptimizer,
        make_scheduler: MakeScheduler | None,
        settings: TrainerSettings,
        scaler: torch.amp.GradScaler,
        *,
        steps: int,
        epoch_steps: int,
        lr: float | None = None,
    ) -> None:
        self.optimizer = optimizer = make_optimizer(_groups(trained, settings.groups))
        self.scaler, self._clip = scaler, settings.clip
        options = {option for group in settings.groups for option in group}
        if unknown := options - {"match", *optimizer.defaults}:
            raise ConfigError(
                f"{type(optimizer).__name__} has no option '{min(unknown)}' for trainer.groups."
            )
        if lr is not None:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * lr / (optimizer.defaults["lr"] or lr)
        self._parameters = [x for group in optimizer.param_groups for x in group["params"]]
        self._period = epoch_steps if settings.schedule_every == "epoch" else 1
        turns = math.ceil(steps / self._period)
        if make_scheduler is None:
            self._schedule: Any = LambdaLR(
                optimizer, lambda turn: _rate(turn, turns, settings.warmup)
            )
        else:
            self._schedule = make_scheduler(optimizer, turns)
        self._on_plateau = isinstance(self._schedule, ReduceLROnPlateau)

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[-1]["lr"])

    def update(self, done: int) -> None:
        """Apply the gradients. `done` counts this stage's steps, with this one."""
        if self._clip is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._advance(done)

    def _advance(self, done: int) -> None:
        if not self._on_plateau and done % self._period == 0:
            self._schedule.step()

    def validated(self, gain: float) -> None:
        """`gain` is the monitored score, higher for better."""
        if self._on_plateau:
            self._schedule.step(gain if self._schedule.mode == "max" else -gain)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors, and its plain values. A schedule is not stored, but stepped again."""
        saved = self.optimizer.state_dict()["state"]
        flat = {f"{index}/{key}": x for index, state in saved.items() for key, x in state.items()}
        tensors = {key: x for key, x in flat.items() if isinstance(x, Tensor)}
        plain = {key: x for key, x in flat.items() if key not in tensors}
        return tensors, {"optimizer": plain, "scaler": self.scaler.state_dict()}

    def restore(
        self,
        tensors: Mapping[str, Tensor],
        plain: Mapping[str, Any],
        done: int,
        gains: Sequence[float],
    ) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            for step in range(1, done + 1):
                self._advance(step)
            for gain in gains:
                self.validated(gain)
        state: dict[int, dict[str, Any]] = {}
        for name, value in {**tensors, **plain.get("optimizer", {})}.items():
            index, _, key = name.partition("/")
            if name in tensors:
                value = laid_out_like(value, self._parameters[int(index)])
            state.setdefault(int(index), {})[key] = value
        if state:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if plain.get("scaler") and self.scaler.is_enabled():
            self.scaler.load_state_dict(plain["scaler"])
