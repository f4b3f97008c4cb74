"""A reference for pruning that knows nothing of its rules: the plan, applied as zeros."""

import copy
import warnings

import torch
from torch import nn

import distill
from distill import trees
from distill.arguments import as_arguments
from tests.by_hand import close


def run(model, inputs):
    args, keywords = as_arguments(inputs)
    output = model(*args, **keywords)
    return getattr(output, "logits", output)


def stirred(model):
    """In float64, with norms and scales that hide no fault, as zeros and ones would."""
    with torch.no_grad():
        for name, tensor in model.double().state_dict().items():
            if tensor.is_floating_point() and tensor.squeeze().ndim < 2:
                tensor.uniform_(0.5, 1.5) if "var" in name or "weight" in name else tensor.normal_()
    return model.eval()


class _OverKept(nn.Module):
    """A LayerNorm or an RMSNorm whose statistics leave the removed channels out."""

    def __init__(self, norm, kept):
        super().__init__()
        self.kept, self.norm = kept, copy.deepcopy(norm)
        self.norm.normalized_shape = (len(kept),)
        for name, weight in norm.named_parameters():
            setattr(self.norm, name, nn.Parameter(weight[kept]))

    def forward(self, x):
        result = torch.zeros_like(x)
        result[..., self.kept] = self.norm(x[..., self.kept])
        return result


def masked(model, plan):
    model = copy.deepcopy(model)
    weights = model.state_dict()
    for name, axes in plan.kept.items():
        for axis, kept in axes.items():
            gone = sorted(set(range(weights[name].shape[axis])) - set(kept))
            weights[name].movedim(axis, 0)[gone] = float("running_var" in name)
    for name, module in list(model.named_modules()):
        is_norm = type(module).__name__.endswith(("LayerNorm", "RMSNorm"))
        if is_norm and f"{name}.weight" in plan.kept:
            model.set_submodule(name, _OverKept(module, plan.kept[f"{name}.weight"][0]))
    return model


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def assert_exact(model, pruned, *inputs, tolerance=1e-9):
    reference = masked(model, pruned.plan).eval()
    assert type(pruned.model) is type(model) and count(pruned.model) < count(model)
    for name, tensor in pruned.model.state_dict().items():
        source = model.state_dict()[name]
        for axis, kept in pruned.plan.kept.get(name, {}).items():
            source = source.movedim(axis, 0)[kept].movedim(0, axis)
        assert torch.equal(tensor, source), name
    for each in inputs:
        ours, theirs = (trees.tensors_in(run(x, each)) for x in (pruned.model.eval(), reference))
        for one, other in zip(ours, theirs, strict=True):
            scale = float(other.detach().abs().max())
            torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance * scale)


def exactly(model, example, *others, ratio=0.35, frozen=None, tolerance=1e-9, **options):
    """Prune, and compare. `frozen` is part of a reason that must be given; else none may be."""
    model = stirred(model)
    before = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pruned = distill.prune(model, example, ratio, **options)
    said = [str(x.message) for x in caught if "cannot be pruned" in str(x.message)]
    assert frozen in said[0] if frozen else frozen == "" or not said, said
    assert_exact(model, pruned, example, *others, tolerance=tolerance)
    close(model.state_dict(), before)
    return pruned


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def unit(width_in, width, kernel=1, groups=1):
    layer = nn.Conv2d(width_in, width, kernel, padding=kernel // 2, groups=groups)
    return nn.Sequential(layer, nn.BatchNorm2d(width), nn.SiLU())


class Wired(nn.Module):
    """A model from a function of itself and its input, with any layers and sizes as attributes."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.wiring(self, *args)
