"""The reference for every equality test: unedited models, plain hooks and a plain loop."""

import copy
import dataclasses
import random
import re
import sys
from collections.abc import Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.testing import assert_close

from distill import losses, merge

close = partial(assert_close, rtol=1e-4, atol=1e-5)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return [x for item in value for x in tensors(item)] if isinstance(value, tuple | list) else []


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    return type(value)(moved(x, device) for x in value) if type(value) in (tuple, list) else value


def call(model, batch):
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def fetch(merged, names, batch):
    return call(partial(merged.fetch, names), batch)


def _part(value, keys):
    for key in keys:
        if key.isdigit() and not (isinstance(value, Mapping) and key in value):
            value = value[int(key)]
        else:
            value = value[key] if isinstance(value, Mapping) else getattr(value, key)
    return value.clone()


def run(model, batch, names):
    """The output, and the named values. A name ending in `*` is a loop's, and is stacked."""
    seen, handles = {name: [] for name in names}, []
    parsed = {name: re.fullmatch(r"([\w.]+)(?:@(\d+))?(\[.*\])?(\*?)", name) for name in names}
    keys = {name: re.findall(r"\[(.*?)\]", match[3] or "") for name, match in parsed.items()}

    def keep(name, module, args, output):
        seen[name].append(_part(output, keys[name]))

    for name, match in parsed.items():
        if match[1] != "output":
            handles.append(model.get_submodule(match[1]).register_forward_hook(partial(keep, name)))
    output = call(model, batch)
    for handle in handles:
        handle.remove()
    found = {}
    for name, match in parsed.items():
        if match[1] == "output":
            found[name] = _part(output, keys[name])
        elif not seen[name]:
            found[name] = None
        else:
            found[name] = torch.stack(seen[name], 1) if match[4] else seen[name][int(match[2] or 0)]
    return output, found


def assert_trains_like_by_hand(
    teacher, student, batches, pairs, device="cpu", *, example=None, reference=None, lr=0.02
):
    """Train with an MSE on each (student's name, teacher's name), merged and by hand.

    `reference` gives the models to run by hand, where those are not just copies.
    """
    by_hand = copy.deepcopy(reference or (teacher, student))
    for model in (teacher, student, *by_hand):
        model.to(device)
    hand_teacher, hand_student = by_hand[0].eval(), by_hand[1]
    merged = merge(teacher, student, moved(batches[0] if example is None else example, device))
    terms = [
        merged.add_loss(losses.MSE(), ours.rstrip("*"), theirs.rstrip("*"), weight=1 / (index + 1))
        for index, (ours, theirs) in enumerate(pairs)
    ]
    adapters = torch.nn.ModuleList(copy.deepcopy(t.adapter) or torch.nn.Identity() for t in terms)
    ours, theirs = list(merged.parameters()), [*hand_student.parameters(), *adapters.parameters()]
    optimizers = [torch.optim.SGD(side, lr=lr) for side in (ours, theirs)]

    for step, batch in enumerate(batches):
        seed(step)
        result = call(merged, moved(batch, device))
        result.loss.backward()

        seed(step)
        with torch.no_grad():
            taught = run(hand_teacher, moved(batch, device), [pair[1] for pair in pairs])[1]
        output, learnt = run(hand_student, moved(batch, device), [pair[0] for pair in pairs])
        values = {
            term.name: functional.mse_loss(adapter(learnt[first]), taught[second])
            for term, adapter, (first, second) in zip(terms, adapters, pairs, strict=True)
            if learnt[first] is not None and taught[second] is not None
        }
        loss = sum(term.weight * values[term.name] for term in terms if term.name in values)
        loss.backward()

        close(tensors(result.output), tensors(output))
        close(result.terms, values)
        close(result.loss, loss)
        close([x.grad for x in ours], [x.grad for x in theirs])
        close(dict(student.named_buffers()), dict(hand_student.named_buffers()))
        close(teacher.state_dict(), hand_teacher.state_dict(), rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in teacher.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return merged


def teacher_block(merged):
    return next(block for block in merged.blocks if block.name == "teacher_main")


def is_copied(merged):
    return not teacher_block(merged).live


@contextmanager
def forward_calls(model):
    """Count calls of a model's Python `forward`, without touching the model."""
    calls = []

    def trace(frame, event, _):
        if frame.f_code is type(model).forward.__code__ and frame.f_locals.get("self") is model:
            calls.append(event)

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield calls
    finally:
        sys.settrace(before)


class Operations(torch.overrides.TorchFunctionMode):
    """The names of the PyTorch functions that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))
