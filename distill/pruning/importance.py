"""Score each channel's importance. The lowest go."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from distill import trees
from distill.arguments import like_example
from distill.errors import InputError
from distill.graph import (
    Interception,
    Op,
    frozen,
    in_mode,
    map_inputs,
    preserved_random_state,
    runnable_copy,
)
from distill.pruning.analysis import Analysis, results_in
from distill.pruning.channels import Axis
from distill.pruning.check import paired

Scores = NDArray[np.float64]
# A model and one batch, as it came -> one number.
BatchLoss = Callable[[nn.Module, Any], Tensor]
KINDS = ("magnitude", "activations", "taylor")


def _add(
    scores: Scores, analysis: Analysis, energy: Tensor, place: int, axis: Axis, evenly: bool
) -> None:
    """Add `energy` to the channels on one of its axes; with `evenly`, scaled to a mean of 1."""
    channels = analysis.facts.channels
    if channels.free(axis).size and energy.shape[place] == len(axis):
        others = [other for other in range(energy.ndim) if other != place]
        sums = (energy.sum(others) if others else energy).cpu().double().nan_to_num(0, 0).numpy()
        np.add.at(scores, channels.roots(axis), sums / (sums.mean() or 1) if evenly else sums)


def _energy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).abs().square_()


def _weights(analysis: Analysis) -> Iterator[tuple[str, Tensor, list[Axis]]]:
    for name, weight in analysis.model.named_parameters():
        if "bias" not in name.rpartition(".")[2] or weight.ndim > 1:
            yield name, weight, analysis.facts.stored.get(id(weight), [])


def magnitude(analysis: Analysis) -> Scores:
    """The squares of every weight that would go with the channel."""
    scores = np.zeros(analysis.facts.channels.count)
    for _, weight, axes in _weights(analysis):
        energy = _energy(weight)
        for place, axis in enumerate(axes):
            _add(scores, analysis, energy, place, axis, evenly=True)
    return scores


def on_device(model: nn.Module, batch: Any) -> Any:
    """The batch on the model's device. Lengths stay, since packing wants them on the CPU."""
    like = next(model.parameters(), None)
    return map_inputs(lambda x: x if like is None or x.ndim < 2 else x.to(like.device), batch)


def activations(analysis: Analysis, batches: Sequence[Any]) -> Scores:
    """The channel's mean square, wherever a layer reads it."""
    scores, facts, run = np.zeros(analysis.facts.channels.count), analysis.facts, analysis.runs[0]

    def handle(
        op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        def note(value: Any, live: Any) -> Any:
            for operand, place in facts.masked.get(op, ()):
                if operand is value and value not in facts.constant:
                    axis = facts.axes[value][place]
                    _add(scores, analysis, _energy(live), place, axis, evenly=True)
            return live

        paired((op.args, op.kwargs), (args, kwargs), note)
        return function(*args, **kwargs)

    model = runnable_copy(analysis.model, analysis.written)
    names = {op.name for op in run.ops if op in facts.masked}
    with frozen(model):
        for batch in batches:
            arguments = on_device(model, like_example(batch, run.arguments))
            ops = (op for op in run.ops if op.name in names)
            Interception(ops, handle, run.seed).run(model, arguments)
    return scores


def _change_of_outputs(output: Any, generator: torch.Generator) -> Tensor:
    """A random projection of the outputs, whose squared gradient is on average theirs."""
    tensors = [tensor for tensor in trees.tensors_in(results_in(output)) if tensor.requires_grad]
    noises = (torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in tensors)
    terms = [
        (tensor.nan_to_num(0, 0, 0) * noise).sum()
        for tensor, noise in zip(tensors, noises, strict=True)
    ]
    return sum(terms, torch.zeros(()))


def taylor(analysis: Analysis, batches: Sequence[Any], loss: BatchLoss | None) -> Scores:
    """The square of weight times gradient (Molchanov et al. 2019), summed over the channel."""
    scores, generator = np.zeros(analysis.facts.channels.count), torch.Generator().manual_seed(0)
    model = runnable_copy(analysis.model, analysis.written)
    copies = dict(model.named_parameters())
    weights = [
        (copies[name], axes)
        for name, weight, axes in _weights(analysis)
        if weight.is_floating_point()
    ]
    tensors = [weight.requires_grad_() for weight, _ in weights]
    # cuDNN has no backward for an RNN in eval mode.
    with (
        in_mode(model, training=False),
        preserved_random_state(),
        torch.enable_grad(),
        torch.backends.cudnn.flags(enabled=False),
    ):
        for batch in batches:
            if loss is None:
                args, kwargs = on_device(model, like_example(batch, analysis.runs[0].arguments))
                total = _change_of_outputs(model(*args, **kwargs), generator)
            else:
                total = loss(model, batch)
            if not isinstance(total, Tensor) or total.numel() != 1 or not total.requires_grad:
                raise InputError(
                    "Taylor scores need a gradient. Give loss=, a function of the model and a "
                    "batch that returns one number in a tensor. Or give another importance=."
                )
            gradients = torch.autograd.grad(total, tensors, allow_unused=True)
            for (weight, axes), gradient in zip(weights, gradients, strict=True):
                if gradient is not None:
                    energy = _energy(weight.detach().float() * gradient.to_dense())
                    for place, axis in enumerate(axes):
                        _add(scores, analysis, energy, place, axis, evenly=False)
    return scores


def scores(
    analysis: Analysis, kind: str, batches: Sequence[Any], loss: BatchLoss | None
) -> list[Scores]:
    """The scores of this kind, and then magnitudes, which break ties."""
    if kind == "activations":
        return [activations(analysis, batches), magnitude(analysis)]
    if kind == "taylor":
        return [taylor(analysis, batches, loss), magnitude(analysis)]
    return [magnitude(analysis)]
