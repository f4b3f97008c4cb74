"""Run metrics over the batches of a data set, and over ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.errors import InputError
from distill.tasks import Metric
from distill.tasks.metrics import Summed
from distill.train.devices.ranks import Ranks

Scores = dict[str, float]


def _syncs_itself(metric: Metric) -> bool:
    """Whether `compute` gathers all ranks' states, as in torchmetrics."""
    return bool(getattr(metric, "sync_on_compute", False))


def on_one_rank(metric: Any) -> Any:
    """The metric, told not to wait for other ranks if it is one that would."""
    if _syncs_itself(metric):
        metric.distributed_available_fn = lambda: False
    return metric


def is_lower_better(metric: Metric | None) -> bool:
    return getattr(metric, "higher_is_better", True) is False


def _numbers(name: str, value: Any) -> Scores:
    """What a metric computed, as scores. One that gives a dict has a score for each number."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return {
            key if key.startswith(name) else f"{name}_{key}": float(part)
            for key, part in value.items()
            if torch.as_tensor(part).numel() == 1
        }
    if torch.as_tensor(value).numel() != 1:
        raise InputError(f"The metric '{name}' must compute one number, or a dict of numbers.")
    return {name: float(value)}


class MetricAccumulator:
    """Metrics that take the same arguments, and give the scores that one process would get.

    A metric that cannot add up its ranks' states is shown every rank's predictions.
    """

    def __init__(self, metrics: Mapping[str, Metric], ranks: Ranks, device: torch.device) -> None:
        self.metrics, self._ranks, self._device = metrics, ranks, device
        self._is_empty = True
        self._local: list[Metric] = []
        self._gathering: list[Metric] = []
        for metric in metrics.values():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(device)
            is_local = ranks.count == 1 or isinstance(metric, Summed) or _syncs_itself(metric)
            (self._local if is_local else self._gathering).append(metric)

    def update(self, arguments: tuple[Any, Any] | None) -> None:
        """Every rank calls this for every batch, with None if it has nothing that counts."""
        if arguments is not None:
            self._is_empty = False
            for metric in self._local:
                metric.update(*arguments)
        if self._gathering:
            for sent in self._ranks.gathered(trees.map_tensors(Tensor.cpu, arguments, 0)):
                if sent is not None:
                    received = trees.map_tensors(lambda x: x.to(self._device), sent, 0)
                    for metric in self._gathering:
                        metric.update(*received)

    def compute(self) -> Scores:
        if all(self._ranks.gathered(self._is_empty)):
            return {}
        scores: Scores = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, Summed):
                sums = self._ranks.gathered(None if metric.sums is None else metric.sums.cpu())
                metric.sums = torch.stack([part for part in sums if part is not None]).sum(0)
            scores |= _numbers(name, metric.compute())
        return scores
