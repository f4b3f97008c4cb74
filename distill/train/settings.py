"""The settings of a training loop. This module imports no PyTorch, so it loads at once."""

import math
from dataclasses import dataclass

from distill.errors import ConfigError

PRECISIONS = ("fp32", "bf16", "fp16")


@dataclass
class TrainerSettings:
    epochs: int = 100
    # Ends each training after this many steps, if its epochs have not.
    max_steps: int | None = None
    batch_size: int = 64
    # `auto` takes CUDA where there is one.
    device: str = "auto"
    precision: str = "fp32"
    # The share of the steps in which the learning rate rises. A cosine then takes it to zero.
    warmup: float = 0.1
    # The largest norm of all gradients together.
    clip: float | None = 1.0
    log_every: int = 10
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("epochs", "max_steps", "batch_size", "log_every", "clip"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"trainer.{name} must be positive, not {value}.")
        if not 0 <= self.warmup < 1:
            raise ConfigError(f"trainer.warmup is a share from 0 up to 1, not {self.warmup}.")
        if self.precision not in PRECISIONS:
            choices = ", ".join(PRECISIONS)
            raise ConfigError(f"trainer.precision is one of {choices}, not '{self.precision}'.")
