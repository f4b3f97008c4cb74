"""SGD and AdamW as plain ops, with the step's number in a tensor so that one graph serves all."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from distill.errors import InputError, Unsupported

ParamGroup = dict[str, Any]
ParamState = dict[str, Tensor]
_BY_NAME = {"sgd": SGD, "adamw": AdamW}


def checked_optimizer(optimizer: Any, parameters: Sequence[Tensor]) -> Optimizer:
    """The optimiser that the user named or passed, checked to be one whose update is known."""
    if isinstance(optimizer, str) and optimizer.lower() in _BY_NAME:
        if not any(parameter.requires_grad for parameter in parameters):
            raise InputError("There is no parameter to train.")
        optimizer = _BY_NAME[optimizer.lower()](parameters)
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer is 'sgd', 'adamw' or an optimiser, not {optimizer!r}.")
    unusual = [
        option
        for group in optimizer.param_groups
        for option in ("amsgrad", "maximize", "dampening")
        if group.get(option)
    ]
    if type(optimizer) not in (SGD, Adam, AdamW) or unusual:
        what = unusual[0] if unusual else type(optimizer).__name__
        raise Unsupported(
            f"A training graph has the updates of SGD, Adam and AdamW, without {what}."
        )
    return optimizer


def _initial(name: str, parameter: Tensor, group: ParamGroup) -> Tensor:
    """An entry of the state before the first step, as the optimiser itself would make it."""
    if name != "step":
        return torch.zeros_like(parameter)
    is_on_device = group.get("fused") or group.get("capturable")
    return torch.zeros((), dtype=torch.float32, device=parameter.device if is_on_device else "cpu")


def states(optimizer: Optimizer) -> Iterator[tuple[Tensor, ParamState, Callable[..., None]]]:
    """Each trained parameter, its state, and a function that updates both from a gradient."""
    update = _sgd if isinstance(optimizer, SGD) else _adam
    for group in optimizer.param_groups:
        names = ["step", "exp_avg", "exp_avg_sq"]
        if isinstance(optimizer, SGD):
            names = ["momentum_buffer"] if group["momentum"] else []
        for parameter in (x for x in group["params"] if x.requires_grad):
            saved = optimizer.state.get(parameter, {})
            state = {
                name: _initial(name, parameter, group) if saved.get(name) is None else saved[name]
                for name in names
            }
            yield parameter, state, _bound(update, group)


def _bound(update: Callable[..., None], group: ParamGroup) -> Callable[..., None]:
    rate = float(group["lr"])
    return lambda *tensors: update(group, rate, *tensors)


def _sgd(
    group: ParamGroup, rate: float, weight: Tensor, gradient: Tensor, state: ParamState
) -> None:
    if group["weight_decay"]:
        gradient = gradient.add(weight, alpha=group["weight_decay"])
    if momentum := group["momentum"]:
        velocity = state["momentum_buffer"].mul_(momentum).add_(gradient)
        gradient = gradient.add(velocity, alpha=momentum) if group["nesterov"] else velocity
    weight.add_(gradient, alpha=-rate)


def _adam(
    group: ParamGroup, rate: float, weight: Tensor, gradient: Tensor, state: ParamState
) -> None:
    beta1, beta2 = map(float, group["betas"])
    if group["weight_decay"] and group["decoupled_weight_decay"]:
        weight.mul_(1 - rate * group["weight_decay"])
    elif group["weight_decay"]:
        gradient = gradient.add(weight, alpha=group["weight_decay"])
    step = state["step"].add_(1).double()
    mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
    square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    denominator = square.sqrt().div_((1 - beta2**step).sqrt()).add_(group["eps"])
    weight.addcdiv_(mean, denominator.mul_(1 - beta1**step), value=-rate)
