"""Predict logits, also with a model that ends in a softmax or a sigmoid."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill.batch import Batch
from distill.tasks.outputs import RowsTask, feature_axis

_ACTIVATIONS = {"softmax": "softmax", "sigmoid": "sigmoid", "sigmoid_": "sigmoid"}
# What each model that has been watched ends in; None for one that returns logits.
_ENDINGS: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


class _LastActivation(TorchFunctionMode):
    """Keeps the kind and the result of the latest softmax or sigmoid."""

    kind: str | None = None
    result: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if (kind := _ACTIVATIONS.get(getattr(function, "__name__", ""))) is not None:
            self.kind, self.result = kind, result
        return result

    def behind(self, output: Tensor) -> str | None:
        """Its kind, if all the values of `output` are among those of its result."""
        if self.result is None or not 0 <= output.min() <= output.max() <= 1:
            return None
        return self.kind if torch.isin(output.float(), self.result.float()).all() else None


class LogitsTask(RowsTask):
    """A task whose predictions are logits."""

    loss_takes_logits = True

    def _output(self, model: nn.Module, batch: Batch) -> Tensor:
        if model in _ENDINGS:
            output, ending = super()._output(model, batch), _ENDINGS[model]
        else:
            with _LastActivation() as activation:
                output = super()._output(model, batch)
            ending = activation.behind(output)
            if output.min() < output.max():  # a head that starts at zero proves nothing
                _ENDINGS[model] = ending
        if ending is None:
            return output
        if ending == "softmax" and output.ndim > 1 and output.shape[feature_axis(output)] > 1:
            return output.float().clamp(min=torch.finfo(torch.float32).tiny).log()
        return torch.logit(output.float(), torch.finfo(torch.float32).eps)
