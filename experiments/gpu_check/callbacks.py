"""The callbacks of the shell runs that the check compares."""

import signal

import torch

from distill.callbacks import Callback, TrainState


class Deterministic(Callback):
    """Asks for deterministic kernels, without which no two runs on a GPU are equal."""

    def __init__(self) -> None:
        torch.use_deterministic_algorithms(True, warn_only=True)


class Interrupt(Callback):
    """Sends the run SIGTERM after one of the student's steps."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, state: TrainState) -> None:
        if state.name == "student" and state.step == self.step:
            signal.raise_signal(signal.SIGTERM)
