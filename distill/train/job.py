"""A whole run: the teacher, the distilled student, and the same student alone."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from distill.errors import ConfigError, DistillError
from distill.graph.modes import frozen
from distill.merged import Merged, merge
from distill.train.folder import RunFolder
from distill.train.hardware import threads_for
from distill.train.loop import Loop, MakeOptimizer, Supervised

Metrics = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Pretraining:
    """How to train a teacher that has no weights yet."""

    epochs: int
    make_optimizer: MakeOptimizer


class Job:
    """Building one checks all that can be checked, before any training or writing."""

    def __init__(
        self,
        loop: Loop,
        teacher: nn.Module,
        student: nn.Module,
        losses: Mapping[str, Mapping[str, Any]],
        make_optimizer: MakeOptimizer,
        pretraining: Pretraining | None = None,
        baseline: bool = False,
    ) -> None:
        """`losses` maps each term's name to the arguments of its `add_loss`."""
        device = loop.hardware.device
        self._loop, self._make_optimizer, self._pretraining = loop, make_optimizer, pretraining
        self._teacher, self._student = teacher.to(device), student.to(device)
        self._baseline = copy.deepcopy(student) if baseline else None
        inputs, labels = (part.to(device) for part in _first_batch(loop))
        self._size = _parameters(teacher) + _parameters(student), inputs.numel()
        self.merged = _merge(teacher, student, inputs, losses)
        with frozen(self.merged), loop.hardware.autocast():
            self.merged(inputs, labels=labels)
            for model in (teacher, student):
                with frozen(model):
                    Supervised(model)(inputs, labels)
        self._optimizer = make_optimizer(self.merged.parameters())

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

            checkpoint = partial(folder.save_checkpoint, self.merged)
            self._loop.fit("student", self.merged, self._optimizer, writer, checkpoint)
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


def _merge(
    teacher: nn.Module, student: nn.Module, inputs: Tensor, losses: Mapping[str, Mapping[str, Any]]
) -> Merged:
    merged = merge(teacher, student, inputs)
    merged.allow_keywords("labels")
    for name, arguments in losses.items():
        try:
            merged.add_loss(name=name, **arguments)
        except DistillError as error:
            raise type(error)(f"In losses.{name}: {error}") from None
    return merged
