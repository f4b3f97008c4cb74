"""A whole run: the teacher, the distilled student, and the same student alone."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from distill.errors import ConfigError, DistillError
from distill.graph.modes import frozen
from distill.merged import merge
from distill.train.folder import RunFolder
from distill.train.hardware import threads_for
from distill.train.loop import Loop, MakeOptimizer, Supervised

Metrics = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Pretraining:
    """How to train a teacher that has no weights yet."""

    epochs: int
    make_optimizer: MakeOptimizer


@dataclass(frozen=True)
class Losses:
    # Each term's name, and the arguments of its `add_loss`.
    terms: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The arguments of `add_default_losses`, if it is wanted; `batches` is a number of them.
    auto: Mapping[str, Any] | None = None


class Job:
    """Building one checks all that can be checked, before any training or writing."""

    def __init__(
        self,
        loop: Loop,
        teacher: nn.Module,
        student: nn.Module,
        losses: Losses,
        make_optimizer: MakeOptimizer,
        pretraining: Pretraining | None = None,
        baseline: bool = False,
    ) -> None:
        device = loop.hardware.device
        self._loop, self._make_optimizer, self._pretraining = loop, make_optimizer, pretraining
        self._teacher, self._student = teacher.to(device), student.to(device)
        self._baseline = copy.deepcopy(student) if baseline else None
        inputs, labels = (part.to(device) for part in _first_batch(loop))
        self._size = _parameters(teacher) + _parameters(student), inputs.numel()
        self._losses, self._example = losses, inputs
        self._merge()
        with frozen(self.merged), loop.hardware.autocast():
            self.merged(inputs, labels=labels)
            for model in (teacher, student):
                with frozen(model):
                    Supervised(model)(inputs, labels)
        make_optimizer(self.merged.parameters())  # only to check its settings

    def _merge(self, on_data: bool = False) -> None:
        merged = self.merged = merge(self._teacher, self._student, self._example)
        merged.allow_keywords("labels")
        merged.total_steps = self._loop.steps
        self._recipe: object = None
        where = "auto"
        try:
            if (auto := self._losses.auto) is not None:
                loader = DataLoader(self._loop.data.train, self._loop.settings.batch_size)
                count = auto.get("batches") if on_data else 0
                batches = list(islice(loader, count)) if count else None
                self._recipe = merged.add_default_losses(**{**auto, "batches": batches})
            for where, arguments in self._losses.terms.items():
                merged.add_loss(name=where, **arguments)
        except DistillError as error:
            raise type(error)(f"In losses.{where}: {error}") from None

    def run(self, folder: RunFolder) -> Metrics:
        metrics: Metrics = {}

        def score(name: str, model: nn.Module) -> None:
            data, count = self._loop.data, _parameters(model)
            metrics[name] = {"accuracy": self._loop.accuracy(model, data.test), "parameters": count}
            if data.validation is not None:
                metrics[name]["validation_accuracy"] = self._loop.accuracy(model, data.validation)
            writer.add_scalar(f"{name}/accuracy", metrics[name]["accuracy"])
            folder.save_metrics(metrics)

        with SummaryWriter(folder.path) as writer, threads_for(*self._size):
            if (plan := self._pretraining) is not None:
                loop = replace(
                    self._loop, settings=replace(self._loop.settings, epochs=plan.epochs)
                )
                optimizer = plan.make_optimizer(self._teacher.parameters())
                loop.fit("teacher", Supervised(self._teacher), optimizer, writer)
                folder.save_model("teacher", self._teacher)
            score("teacher", self._teacher)

            if self._losses.auto and self._losses.auto.get("batches"):
                self._merge(on_data=True)  # similarity means something only once it is trained
            if self._recipe is not None:
                folder.save_recipe(str(self._recipe))
            checkpoint = partial(folder.save_checkpoint, self.merged)
            optimizer = self._make_optimizer(self.merged.parameters())
            self._loop.fit("student", self.merged, optimizer, writer, checkpoint)
            folder.save_model("student", self._student)
            score("student", self._student)

            if self._baseline is not None:
                optimizer = self._make_optimizer(self._baseline.parameters())
                self._loop.fit("baseline", Supervised(self._baseline), optimizer, writer)
                score("baseline", self._baseline)
        return metrics


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _first_batch(loop: Loop) -> list[Tensor]:
    batch = next(iter(DataLoader(loop.data.train, loop.settings.batch_size)), None)
    if not isinstance(batch, list) or len(batch) != 2 or not all(map(torch.is_tensor, batch)):
        raise ConfigError("The training data must hold (input tensor, class index) pairs.")
    return batch
