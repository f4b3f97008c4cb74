"""Run metrics over the batches of a data set, and over ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.errors import InputError
from distill.tasks import Metric
from distill.tasks.metrics import Summed
from distill.train.devices.ranks import Ranks

Scores = dict[str, float]


def flattened(metrics: Mapping[str, Any]) -> dict[str, Metric]:
    """With each member of a collection, such as torchmetrics', as a metric of its own."""
    flat: dict[str, Metric] = {}
    for name, metric in metrics.items():
        members = dict(metric.items()) if hasattr(metric, "items") else None
        flat |= (
            {name: metric}
            if members is None
            else {_joined(name, key): x for key, x in members.items()}
        )
    return flat


def _joined(name: str, key: str) -> str:
    """The name of a metric's part: `map` and `map_50` as they are, but `map_mar_10`."""
    return key if f"{key}_".startswith(f"{name}_") else f"{name}_{key}"


def _computed(metric: Any) -> Any:
    """Its value from its own state alone. torchmetrics' would add the other ranks' to it."""
    if not hasattr(metric, "distributed_available_fn"):
        return metric.compute()
    usual, metric.distributed_available_fn = metric.distributed_available_fn, lambda: False
    try:
        return metric.compute()
    finally:
        metric.distributed_available_fn = usual


def is_lower_better(metric: Metric | None) -> bool:
    return getattr(metric, "higher_is_better", True) is False


def _numbers(name: str, value: Any) -> Scores:
    """What a metric computed, as scores. One that gives a dict has a score for each number."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return {
            _joined(name, key): float(part)
            for key, part in value.items()
            if torch.as_tensor(part).numel() == 1
        }
    if torch.as_tensor(value).numel() != 1:
        raise InputError(f"The metric '{name}' must compute one number, or a dict of numbers.")
    return {name: float(value)}


class MetricAccumulator:
    """Metrics that take the same arguments, and give the scores that one process would get.

    The sums of ours are added up over the ranks. Any other is shown every rank's predictions,
    after `convert`.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        ranks: Ranks,
        device: torch.device,
        convert: Callable[[Any, Any], tuple[Any, Any]] = lambda *arguments: arguments,
    ) -> None:
        self.metrics, self._ranks, self._device, self._convert = metrics, ranks, device, convert
        self._is_empty = True
        self._summed = [x for x in metrics.values() if isinstance(x, Summed)]
        self._others = [x for x in metrics.values() if not isinstance(x, Summed)]
        for metric in metrics.values():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(device)

    def update(self, arguments: tuple[Any, Any] | None) -> None:
        """Every rank calls this for every batch, with None if it has nothing that counts."""
        if arguments is not None:
            self._is_empty = False
            for summed in self._summed:
                summed.update(*arguments)
        if not self._others:
            return
        if self._ranks.count > 1:
            arguments = trees.map_tensors(Tensor.cpu, arguments, 0)
        for sent in filter(None, self._ranks.gathered(arguments)):
            received = self._convert(*trees.map_tensors(lambda x: x.to(self._device), sent, 0))
            for metric in self._others:
                metric.update(*received)

    def compute(self) -> Scores:
        if all(self._ranks.gathered(self._is_empty)):
            return {}
        scores: Scores = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, Summed):
                sums = self._ranks.gathered(None if metric.sums is None else metric.sums.cpu())
                metric.sums = torch.stack([part for part in sums if part is not None]).sum(0)
            scores |= _numbers(name, _computed(metric))
        return scores
