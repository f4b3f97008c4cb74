"""Run a merged program with and without speed-ups, and see which kernels each way takes."""

import copy
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distill import merge, trees
from tests.by_hand import close


class Watch(TorchDispatchMode):
    """The kernels that run, and the shapes that they make."""

    def __enter__(self):
        self.kernels, self.shapes = Counter(), set()
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.kernels[func.overloadpacket.__name__] += 1
        self.shapes.update(tuple(x.shape) for x in trees.tensors_in(result) if not x.is_meta)
        return result


def both_ways(teacher, student, example, attach, call, steps=1, **options):
    """Asserts equal terms, gradients and outputs. Returns what each way ran in its last step."""
    outcomes, watches = [], []
    for settings_ in (
        {"optimize": ["loops", "heads", "fold", "share"], **options},
        {"optimize": False},
    ):
        torch.manual_seed(0)
        merged = merge(*copy.deepcopy((teacher, student)), example, **settings_)
        attach(merged)
        optimizer = torch.optim.SGD(merged.parameters(), 0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            with Watch() as watch:
                result = call(merged)
                result.loss.backward()
            optimizer.step()
        outputs = trees.tensors_in(getattr(result.output, "logits", result.output))
        assert all(type(x) is torch.Tensor for x in outputs)
        outcomes.append(
            (result.terms, result.counts, outputs, [x.grad for x in merged.parameters()])
        )
        watches.append(watch)
    close(*outcomes)
    return watches
