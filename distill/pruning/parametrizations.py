"""Keep the weights that are computed from other tensors, as under weight and spectral norm.

A norm over a weight changes when channels go, and with it every entry that stays. So the tensors
of the two stock norms are rescaled after the cut, and the check holds any parametrization to the
teacher's weight.
"""

from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from distill.graph import Op, Value, tensors_of
from distill.pruning.indices import Kept, selected

_POWER_ITERATIONS = 15


class _WeightNorm(NamedTuple):
    """A weight norm, `magnitude * direction / |direction|`, by its tensors' names."""

    magnitude: str
    direction: str
    dim: int

    def rescale(self, whole: Mapping[str, Tensor], cut: Mapping[str, Tensor], kept: Kept) -> None:
        direction = cut[self.direction]
        before = torch.norm_except_dim(whole[self.direction].double(), 2, self.dim)
        after = torch.norm_except_dim(direction.double(), 2, self.dim)
        before = selected(before, {x: kept[x] for x in kept if before.ndim and before.shape[x] > 1})
        cut[self.magnitude].mul_(after / before)
        # A zero direction has no norm to divide by. With a zero magnitude, any other will do.
        direction.masked_fill_(after == 0, 1)


class _SpectralNorm(NamedTuple):
    """A spectral norm, `matrix / (left @ matrix @ right)`, by its tensors' names."""

    left: str
    right: str
    matrix: str
    dim: int

    def rescale(self, whole: Mapping[str, Tensor], cut: Mapping[str, Tensor], _: Kept) -> None:
        before, after = (
            tensors[self.matrix].movedim(self.dim, 0).flatten(1).double()
            for tensors in (whole, cut)
        )
        divisor = whole[self.left].double() @ before @ whole[self.right].double()
        right = cut[self.right].double()
        for _step in range(_POWER_ITERATIONS):
            left = functional.normalize(after @ right, dim=0)
            right = functional.normalize(left @ after, dim=0)
        cut[self.left].copy_(left * divisor / (left @ after @ right))
        cut[self.right].copy_(right)


def _is_stock(module: nn.Module, name: str) -> bool:
    """Whether it is PyTorch's parametrization of this name. The classes are not exported."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("torch.nn.utils.parametrizations", name)


def _norm_hooks(module: nn.Module) -> list[Any]:
    """The module's hooks from the older `nn.utils.weight_norm` and `nn.utils.spectral_norm`."""
    hooks = module._forward_pre_hooks.values()
    return [hook for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)]


def has_power_iteration(module: nn.Module) -> bool:
    """Whether train mode makes the module estimate a spectral norm anew."""
    hooked = any(isinstance(hook, SpectralNorm) for hook in _norm_hooks(module))
    return hooked or _is_stock(module, "_SpectralNorm")


def _stock_norms(model: nn.Module) -> Iterator[_WeightNorm | _SpectralNorm]:
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for hook in _norm_hooks(module):
            name = prefix + hook.name
            if isinstance(hook, WeightNorm):
                yield _WeightNorm(f"{name}_g", f"{name}_v", hook.dim)
            else:
                yield _SpectralNorm(f"{name}_u", f"{name}_v", f"{name}_orig", hook.dim)
        if isinstance(module, ParametrizationList):
            first: Any = module[0]
            if _is_stock(first, "_WeightNorm"):
                yield _WeightNorm(f"{prefix}original0", f"{prefix}original1", first.dim)
            elif _is_stock(first, "_SpectralNorm") and hasattr(first, "_u"):
                vectors = f"{prefix}0._u", f"{prefix}0._v"
                yield _SpectralNorm(*vectors, f"{prefix}original", first.dim)


def keep_weights(teacher: nn.Module, student: nn.Module, cuts: Mapping[str, Kept]) -> None:
    """Rescale a newly cut student's stock norms, so that they give the teacher's kept entries."""
    if not (norms := list(_stock_norms(student))):
        return
    whole, cut = tensors_of(teacher), tensors_of(student)
    with torch.no_grad():
        for norm in norms:
            weight = norm.direction if isinstance(norm, _WeightNorm) else norm.matrix
            if weight in cuts:
                norm.rescale(whole, cut, cuts[weight])
        # A hook leaves its last result on the module, where that still has the teacher's shape.
        for module in student.modules():
            for hook in _norm_hooks(module):
                options = {} if isinstance(hook, WeightNorm) else {"do_power_iteration": False}
                setattr(module, hook.name, hook.compute_weight(module, **options))


def ops_on_weights(model: nn.Module, ops: Iterable[Op], constant: set[Value]) -> Iterator[Op]:
    """The ops that compute from a parametrization's tensors, and from no input."""
    sources = {id(attrgetter(name)(model)) for norm in _stock_norms(model) for name in norm[:-1]}
    for module in model.modules():
        if isinstance(module, ParametrizationList):
            sources.update(map(id, module.parameters()))
    derived: set[Value] = set()
    for op in ops if sources else ():
        reaches = any(value in derived or id(value.stored) in sources for value in op.reads)
        if reaches and constant.issuperset(op.reads):
            derived.update(op.results)
            yield op
