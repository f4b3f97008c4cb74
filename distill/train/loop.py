"""One training loop, for a teacher, a distilled student and a student alone."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm

from distill.data import Splits
from distill.errors import NonFiniteLoss
from distill.losses import CrossEntropy
from distill.merged import Result
from distill.train.hardware import Hardware
from distill.train.settings import TrainerSettings

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


class Supervised(nn.Module):
    """A model with its task loss alone, called like a merged program."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.loss = CrossEntropy()

    def forward(self, inputs: Tensor, labels: Tensor) -> Result:
        output = self.model(inputs)
        loss = self.loss(output, labels)
        return Result(loss, {"labels": loss}, output)


def _rate(step: int, total: int, warmup: float) -> float:
    """The learning rate at `step`, as a share of its peak."""
    rising = int(total * warmup)
    if step < rising:
        return (step + 1) / (rising + 1)
    return (1 + math.cos(math.pi * (step - rising) / (total - rising))) / 2


@dataclass(frozen=True)
class Loop:
    """Everything trained by one `Loop` sees the same batches, for the same number of steps."""

    data: Splits
    settings: TrainerSettings
    hardware: Hardware
    seed: int

    @property
    def steps(self) -> int:
        batches = len(DataLoader(self.data.train, self.settings.batch_size))
        return int(min(self.settings.epochs * batches, self.settings.max_steps or math.inf))

    def _batches(self, loader: DataLoader[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.hardware.device
        while True:
            for inputs, labels in loader:
                if self.data.augment is not None:
                    inputs = self.data.augment(inputs, loader.generator)
                yield inputs.to(device, non_blocking=True), labels.to(device, non_blocking=True)

    def fit(
        self,
        name: str,
        program: nn.Module,
        optimizer: Optimizer,
        writer: SummaryWriter,
        after_epoch: Callable[[int], None] | None = None,
    ) -> None:
        """Train `program`, which takes `(inputs, labels=...)` and returns a `Result`."""
        settings = self.settings
        torch.manual_seed(self.seed)
        generator = torch.Generator().manual_seed(self.seed)
        loader = DataLoader(self.data.train, settings.batch_size, True, generator=generator)
        total = self.steps
        schedule = LambdaLR(optimizer, lambda step: _rate(step, total, settings.warmup))
        scaler = self.hardware.scaler()
        parameters = [item for group in optimizer.param_groups for item in group["params"]]
        program.train()
        batches = islice(self._batches(loader), total)
        with tqdm(batches, f"{name:<8}", total, disable=not settings.progress, unit="step") as bar:
            for step, (inputs, labels) in enumerate(bar, 1):
                with self.hardware.autocast():
                    result = program(inputs, labels=labels)
                epoch_ends = step % len(loader) == 0 or step == total
                if epoch_ends or step % settings.log_every == 0:
                    loss = _log(writer, name, step, result, schedule.get_last_lr()[0])
                    bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                optimizer.zero_grad()
                scaler.scale(result.loss).backward()
                if settings.clip is not None:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(parameters, settings.clip)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                if epoch_ends and after_epoch is not None:
                    after_epoch(step)

    @torch.no_grad()
    def accuracy(self, model: nn.Module, samples: Dataset[Any]) -> float:
        """The share of `samples` that `model`, in eval mode, puts in the right class."""
        model.eval()
        device, right, count = self.hardware.device, 0, 0
        for inputs, labels in DataLoader(samples, self.settings.batch_size):
            with self.hardware.autocast():
                guesses = model(inputs.to(device)).argmax(-1)
            right += int((guesses.cpu() == labels).sum())
            count += labels.numel()
        return right / count


def _log(writer: SummaryWriter, name: str, step: int, result: Result, rate: Any) -> float:
    """Write one step's scalars, and stop at a term that is not finite. Returns the loss."""
    for term, value in result.non_finite().items():
        raise NonFiniteLoss(
            f"The {name}'s loss '{term}' is {value} at step {step}. "
            "Lower optimizer.lr, or use trainer.precision=fp32."
        )
    for term, tensor in result.terms.items():
        writer.add_scalar(f"{name}/terms/{term}", float(tensor.detach()), step)
    for term, weight in result.weights.items():
        writer.add_scalar(f"{name}/weights/{term}", float(weight), step)
    loss = float(result.loss.detach())
    writer.add_scalar(f"{name}/loss", loss, step)
    writer.add_scalar(f"{name}/learning_rate", float(rate), step)
    return loss
