"""The device and precision of a run."""

from dataclasses import dataclass

import torch

from distill.errors import ConfigError
from distill.train.settings import TrainerSettings

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    # What autocast lowers to, if it is on.
    dtype: torch.dtype | None

    @classmethod
    def choose(cls, settings: TrainerSettings) -> "Hardware":
        name = settings.device
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            device = torch.empty(0, device=name).device
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise ConfigError(
                f"trainer.device={name} cannot be used here: {reason}. Use auto, cpu or cuda:N."
            ) from error
        return cls(device, _DTYPES[settings.precision])

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype is torch.float16)
