"""The device and precision of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from distill.errors import ConfigError
from distill.train.settings import TrainerSettings

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FEW_PARAMETERS, _FEW_INPUTS = 1_000_000, 20_000


@contextmanager
def threads_for(parameters: int, inputs: int) -> Iterator[None]:
    """Use one CPU thread for tiny models on tiny batches.

    More would gain nothing there, and on a busy machine they make a step ten times slower.
    """
    before = torch.get_num_threads()
    if parameters < _FEW_PARAMETERS and inputs < _FEW_INPUTS:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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
