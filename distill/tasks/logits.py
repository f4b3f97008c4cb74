"""Predict logits, also with a model that ends in a softmax or a sigmoid."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill.batch import Batch
from distill.tasks.outputs import RowsTask

# The models that have been seen to return logits, and so need no more watching.
_RETURN_LOGITS: WeakSet[nn.Module] = WeakSet()


class _LastActivation(TorchFunctionMode):
    """Keeps the input and the result of the latest softmax or sigmoid."""

    logits: Tensor | None = None
    result: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in ("softmax", "sigmoid") and args:
            self.logits, self.result = args[0], result
        return result

    def undone(self, output: Tensor) -> Tensor | None:
        """The logits behind `output`, if it is that result or a view of all of it."""
        logits, result = self.logits, self.result
        if logits is None or result is None or result.numel() != output.numel():
            return None
        if not (output.is_set_to(result) or output._base is result):
            return None
        laid_out = result.new_empty_strided(result.shape, result.stride(), dtype=logits.dtype)
        return laid_out.copy_(logits).as_strided(output.shape, output.stride())


class LogitsTask(RowsTask):
    """A task whose predictions are logits."""

    def _output(self, model: nn.Module, batch: Batch) -> Tensor:
        if model in _RETURN_LOGITS:
            return super()._output(model, batch)
        with _LastActivation() as activation:
            output = super()._output(model, batch)
        logits = activation.undone(output)
        if logits is None:
            _RETURN_LOGITS.add(model)
        return output if logits is None else logits
