"""Models whose Python does more than call ops."""

import copy
import itertools
import os
import random
import re
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distill import DistillError, losses, merge
from tests.by_hand import assert_trains_like_by_hand, close, is_copied, teacher_block
from tests.models import Net


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.scale, None


def custom_function(self, x):
    h = self.a(x)
    return self.b(StraightThrough.apply(h * 4) + Reversed.apply(h, 0.5)) + h


def gradient_hook(self, x):
    h = self.a(x)
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * 0.5)
    return self.b(h)


def checkpointed(self, x):
    return checkpoint(lambda x: self.b(self.a(x).tanh()), x, use_reentrant=False)


def reentrant(self, x):
    return checkpoint(self.b, self.a(x), use_reentrant=True)


def tied(self, x):
    return self.b(self.a(x) @ self.a.weight)


def partly_without_gradients(self, x):
    with torch.no_grad():
        gate = StraightThrough.apply(self.a.bias) + self.a.weight.sum(0).sigmoid()
    return self.b(self.a(x) * gate)


def python_randomness(self, x):
    return self.b(self.a(x if random.random() < 0.5 else -x))


def numpy_randomness(self, x):
    return self.b(self.a(x * float(np.random.rand())))


def own_generator(self, x):
    return self.b(self.a(x * self.rng.random()))


def step_counter(self, x):
    self.steps += 1
    return self.b(self.a(x) * self.steps)


def buffer_counter(self, x):
    y = self.b(self.a(x) * self.count.clone())
    self.count += 1
    return y


def carried_state(self, x):
    h = self.a(x) + self.memory
    self.memory = h.detach().mean(0)
    return self.b(h)


def nested_state(self, x):
    self.notes.history.append(1)
    return self.b(self.a(x) * len(self.notes.history))


def numpy_detour(self, x):
    return self.b(self.a(x) + torch.from_numpy(np.sort(x.cpu().numpy())).to(x.device))


def legacy_constructor(self, x):
    return self.b(self.a(x) + torch.FloatTensor(x.tolist()).to(x.device))


def lazy_cache(self, x):
    if self.table is None:
        self.table = torch.arange(4, device=x.device).sin()
    return self.b(self.a(x) + self.table)


def clipped_weights(self, x):
    self.a.weight.data.mul_(0.9)
    return self.b(self.a(x))


def clipped_through_numpy(self, x):
    self.a.bias.detach().cpu().numpy()[:] *= 0.9
    return self.b(self.a(x))


def keeps_its_features(self, x):
    self.memory = self.a(x)
    return self.b(self.memory)


def profiled(self, x):
    with torch.profiler.record_function("layers"):
        return self.b(self.a(x))


def inner_gradient(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (force,) = torch.autograd.grad(x.sin().sum(), x)
    return self.b(self.a(force))


def vectorised(self, x):
    return self.b(torch.vmap(lambda row: row * row.sum())(self.a(x)))


COPIED = [custom_function, gradient_hook, checkpointed, reentrant, tied, lazy_cache]
COPIED += [partly_without_gradients, profiled]
LIVE = {
    python_randomness: "Python random",
    numpy_randomness: "NumPy random",
    own_generator: "changes rng",
    step_counter: "changes steps",
    buffer_counter: "writes to count",
    carried_state: "changes memory",
    keeps_its_features: "changes memory",
    nested_state: "changes notes.history",
    numpy_detour: "NumPy at .*test_python_state.py",
    legacy_constructor: "outside PyTorch's own ops",
    clipped_weights: "writes to a.weight",
    clipped_through_numpy: "NumPy",
    inner_gradient: "turns gradients on",
    vectorised: "special",
}


def build(forward):
    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), steps=0, memory=0.0, table=None)
    model.rng, model.notes = np.random.default_rng(0), SimpleNamespace(history=[])
    model.register_buffer("count", torch.ones(()))
    return model


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("forward", [*COPIED, *LIVE])
def test_equal_to_by_hand(device, forward):
    batches = [torch.randn(3, 4) for _ in range(4)]
    pairs = [("output", "output"), ("a", "a")]
    merged = assert_trains_like_by_hand(build(forward), build(forward), batches, pairs, device)
    assert is_copied(merged) == (forward in COPIED), teacher_block(merged).why


@pytest.mark.parametrize("forward", LIVE)
def test_a_live_teacher_says_why(forward):
    merged = merge(build(forward), nn.Identity(), torch.randn(3, 4))
    assert re.search(LIVE[forward], teacher_block(merged).why)
    assert teacher_block(merged).why in repr(merged)


@pytest.mark.parametrize("forward", [*LIVE, lazy_cache])
def test_merging_leaves_no_trace(forward):
    model, x = build(forward), torch.randn(3, 4)
    before = copy.deepcopy(model)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    merge(model, model, x)
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.steps, model.memory, model.table, model.notes.history) == (0, 0.0, None, [])
    assert model.rng.random() == before.rng.random()
    assert vars(model).keys() == vars(before).keys()


@pytest.mark.parametrize("forward", [keeps_its_features, *(x for x in COPIED if x != reentrant)])
def test_to_fx_keeps_gradients(forward):
    student, x = build(forward), torch.randn(3, 4)
    merged = merge(build(forward), student, x)
    merged.add_loss(losses.MSE(), "output", "output")
    graph, x = merged.to_fx(x), torch.randn(3, 4)
    close(*(torch.autograd.grad(run(x).loss, student.parameters()) for run in (graph, merged)))


@pytest.mark.parametrize(
    "forward", [python_randomness, step_counter, carried_state, numpy_detour, reentrant]
)
def test_to_fx_refuses_what_a_graph_cannot_hold(forward):
    merged = merge(build(tied), build(forward), torch.randn(3, 4))
    with pytest.raises(DistillError, match="No graph can stand for the student, because it "):
        merged.to_fx(torch.randn(3, 4))


def test_taps_and_reentrant_checkpoints():
    batches = [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
    student = build(reentrant)
    merged = merge(build(tied), student, batches[0])
    merged.add_loss(losses.MSE(), "b", "b")
    merged(batches[1]).loss.backward()
    assert student.a.weight.grad.any()

    inside = build(lambda self, x: checkpoint(lambda x: self.b(self.a(x)), x, use_reentrant=True))
    with pytest.raises(DistillError, match="use_reentrant=False"):
        merge(build(tied), inside, batches[0]).fetch("a", batches[1])


SCALE = 1.0
OPTIONS = {"scale": 1.0}


def helper():
    return SCALE


helper.scale = 1.0


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Scaled(nn.Module):
    by_class = 1.0

    def __init__(self):
        super().__init__()
        self.scale, self.scales, self.array = 1.0, [1.0], np.ones(1)
        self.config = SimpleNamespace(inner=SimpleNamespace(scale=1.0))
        self.act, self.slotted = nn.Tanh(), Slotted()
        self.weight = nn.Parameter(torch.ones(()))
        self.plain = torch.ones(())
        captured = 1.0

        def set_captured(value):
            nonlocal captured
            captured = value

        self.get_captured, self.set_captured = lambda: captured, set_captured

    def forward(self, x):
        x = self.act(x) * self.scale * self.scales[0] * self.config.inner.scale * self.by_class
        x = x * helper() * OPTIONS["scale"] * self.get_captured() * float(self.array[0])
        x = x * self.slotted.scale * getattr(helper, "scale", 1.0)
        return x * self.weight * self.plain * float(os.environ.get("DISTILL_TEST_SCALE", "1"))


CHANGES = {
    "attribute": lambda model, patch: setattr(model, "scale", 2.0),
    "list": lambda model, patch: model.scales.__setitem__(0, 2.0),
    "array": lambda model, patch: model.array.fill(2.0),
    "config": lambda model, patch: setattr(model.config.inner, "scale", 2.0),
    "slot": lambda model, patch: setattr(model.slotted, "scale", 2.0),
    "function attribute": lambda model, patch: patch.setattr(helper, "scale", 2.0),
    "class": lambda model, patch: patch.setattr(Scaled, "by_class", 2.0),
    "global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
    "global dict": lambda model, patch: patch.setitem(OPTIONS, "scale", 2.0),
    "function": lambda model, patch: patch.setitem(globals(), "helper", lambda: 2.0),
    "closure": lambda model, patch: model.set_captured(2.0),
    "environment": lambda model, patch: patch.setenv("DISTILL_TEST_SCALE", "2"),
    "submodule": lambda model, patch: setattr(model, "act", nn.Sigmoid()),
    "method": lambda model, patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x),
    "parameter": lambda model, patch: setattr(model, "weight", nn.Parameter(torch.tensor(2.0))),
    "tensor": lambda model, patch: setattr(model, "plain", torch.tensor(2.0)),
    "contents": lambda model, patch: model.plain.fill_(2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect(monkeypatch, change):
    teacher, x = Scaled(), torch.randn(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    before = merged.fetch("teacher_output", x)["teacher_output"]
    CHANGES[change](teacher, monkeypatch)
    after = merged.fetch("teacher_output", x)["teacher_output"]
    close(after, teacher(x))
    assert not torch.allclose(before, after) and is_copied(merged)


def test_a_submodule_replaced_after_the_merge_is_still_tapped():
    teacher, student, x = build(tied), build(tied), torch.randn(2, 4)
    merged = merge(teacher, student, x)
    merged.fetch(["a", "teacher_a"], x)
    teacher.a, student.a = nn.Linear(4, 4), nn.Linear(4, 4)
    close(list(merged.fetch(["a", "teacher_a"], x).values()), [student.a(x), teacher.a(x)])


def test_a_hook_makes_the_teacher_live_for_as_long_as_it_is_there():
    teacher, x, seen = build(tied), torch.randn(2, 4), []
    merged = merge(teacher, nn.Identity(), x)
    handle = teacher.a.register_forward_hook(lambda _, __, y: seen.append(1) or y * 2)
    for _ in range(3):
        close(merged.fetch("teacher_a", x)["teacher_a"], teacher.a.forward(x) * 2)
    assert len(seen) == 3 and "hook on 'a'" in teacher_block(merged).why
    handle.remove()
    close(merged.fetch("teacher_a", x)["teacher_a"], teacher.a(x))
    assert is_copied(merged)


CALLS, FEATURES, COUNTS = [], [], {"read": 0}


def logs_calls(self, x):
    CALLS.append(len(x))
    return x + 1


def logs_tensors(self, x):
    FEATURES.append(x + 1)
    return x


def counts_and_reads(self, x):
    COUNTS["read"] += 1
    return x * read_count()


def read_count():
    return COUNTS["read"]


def test_a_tally_that_nothing_reads_does_not_make_a_teacher_live():
    x = torch.ones(2)
    assert is_copied(merge(Net(logs_calls), nn.Identity(), x))

    merged = merge(Net(logs_tensors), nn.Identity(), x)
    merged.fetch("teacher_output", x)
    assert not is_copied(merged) and len(FEATURES) == 1

    merged = merge(Net(counts_and_reads), nn.Identity(), x)
    assert [merged.fetch("teacher_output", x)["teacher_output"][0] for _ in range(3)] == [1, 2, 3]


def is_positive(x) -> bool:
    return bool(x.sum() > 0)


def retries(self, x):
    try:
        return torch.linalg.cholesky(-x.diag())
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (lambda self, x: x * time.time(), "calls time.time"),
        (lambda self, x: x * next(self.counter), "an iterator"),
        (lambda self, x: x * np.random.default_rng().random(), "random"),
        (lambda self, x: x + torch.randn(2, generator=self.generator), "Generator"),
        (retries, "an error in linalg_cholesky"),
        (lambda self, x: torch.manual_seed(0) and x, "seeds"),
    ],
)
def test_other_impure_teachers_are_live(forward, why):
    teacher = Net(forward, counter=itertools.count(), generator=torch.Generator())
    assert why in teacher_block(merge(teacher, nn.Identity(), torch.ones(2))).why


def mlp(first=None):
    return nn.Sequential(first or nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_models_and_functions():
    x, plain = torch.randn(2, 4), mlp()
    merged = merge(torch.jit.script(plain), mlp(), x)
    close(merged.fetch("teacher_output", x)["teacher_output"], plain(x))
    with pytest.raises(DistillError, match="inside TorchScript"):
        merged.fetch("teacher_0", x)

    scripted = torch.jit.script(is_positive)
    teacher = Net(lambda self, x: x * 2 if self.scripted(x) else x, scripted=scripted)
    assert "TorchScript function" in teacher_block(merge(teacher, nn.Identity(), x)).why


def test_compiled_and_lazy_models():
    x, plain = torch.randn(2, 4), mlp()
    assert merge(plain, mlp(nn.LazyLinear(4)), x).variables["0.weight"].shape == (4, 4)

    compiled = torch.compile(plain, backend="eager")
    compiled(x)
    merged = merge(compiled, compiled, x)
    close(list(merged.fetch(["0", "teacher_0"], x).values()), [plain[0](x)] * 2)


def test_what_the_compiler_has_seen_is_no_part_of_a_teachers_state():
    """Once it has run, it notes every new module, and a teacher may make one as it runs."""
    x = torch.randn(2, 4)
    torch.compile(mlp(), backend="eager")(x)
    unrelated = torch.fx.symbolic_trace(mlp())

    def forward(self, x):  # it holds the compiler's module, and looks a name up as text
        return nn.Tanh()(getattr(self, self.layer)(x))

    teacher = Net(forward, f=nn.Linear(4, 4), layer="f", compiler=torch._dynamo)
    merged = merge(teacher, nn.Identity(), x)
    close(merged.fetch("teacher_output", x)["teacher_output"], teacher(x))
    assert is_copied(merged), teacher_block(merged).why
    del unrelated  # it had to be alive until here
