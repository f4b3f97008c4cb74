"""Give a pruned student new weights, to see what the teacher's are worth."""

from typing import Any

import torch
from torch import Tensor, nn

from distill.pruning import huggingface


def _redraw(name: str, weight: Tensor) -> None:
    """Draw a parameter anew at its old scale, where its module cannot reset it."""
    if "bias" in name.rpartition(".")[2] and weight.ndim < 2:
        weight.zero_()
    elif weight.ndim < 2:
        weight.fill_(weight.mean())
    elif weight.numel() > 1:
        weight.normal_(float(weight.mean()), float(weight.std()))


def reinitialise(student: nn.Module) -> None:
    """Reset every parameter: as its module or a Hugging Face model does, or else at its scale."""
    before = {name: x.detach().to("cpu", copy=True) for name, x in student.named_parameters()}
    module: Any
    with torch.no_grad():
        for module in student.modules():
            getattr(module, "reset_parameters", getattr(module, "_reset_parameters", list))()
        for holder in (*student.modules(), *student.parameters()):
            vars(holder).pop("_is_hf_initialized", None)  # it protects loaded weights
        for module in student.modules():
            if huggingface.config_of(module) is not None:
                module.initialize_weights()
        for name, weight in student.named_parameters():
            if weight.is_floating_point() and torch.equal(weight.cpu(), before[name]):
                _redraw(name, weight)
