"""Random models, with every speed-up on, on calls that differ from the example in every way.

`CASES=5000` draws that many, and `--hypothesis-show-statistics` tells which speed-ups they took.
"""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from distill import losses, merge
from distill.graph import Thresholds
from tests.by_hand import Operations, is_copied, run, seed
from tests.properties import many_cases

close = partial(torch.testing.assert_close, rtol=1e-7, atol=1e-9, equal_nan=True)
WIDTH, CLASSES, SAMPLES = 4, 6, 8

BEFORE = [
    "pass",
    "x = self.shared(x)",
    "x = x * self.settings.a.b.c.d.e.gain",
    "x = x * GAIN * self.table.gain * helper()",
    "x = x / len(x)",
    "x = x * 2 if len(x) > 3 else x",
    "x = x - x.mean(0)",
    "x = torch.where(x > 2, x.mean(0), x)",
    "x = x / 2 if x.max() > 2.5 else x",
    "x = x * flags.any().logical_not()",
    "x = Reversed.apply(self.first(x))",
    "x = self.first(x) if self.training else x",
    "self.shared.gain = 1 + int(flags.any()); x = self.shared(x)",
]
# Under `if done.any():`, which the example never enters.
IN_THE_LOOP = [
    "pass",
    "c[done] = 0",
    "h[done] = 0",
    "h.mul_(0.5); c.add_(1)",
    "h.data[done] = 0; c.data[done] = 0",
    "c.detach().numpy()[0] = 1",
    "h.detach_(); c.detach_()",
    "h, c = h.detach(), c * 2",
    "torch.tanh(h.detach(), out=h.data)",
    "x.data[:, t + 1 :] *= 2",
    "x = x.flip(1)",
    "self.cell.weight_hh.data.mul_(0.9)",
    "self.cell.bias_ih.detach().numpy()[:] += 0.1",
    "weights = {'weight_hh': self.cell.weight_hh * 3}",
    "h.requires_grad and h.register_hook(lambda gradient: gradient / 2)",
    "h = Reversed.apply(h); c = Reversed.apply(c)",
    "outputs and outputs[-1].mul_(2)",
    "break",
    "continue",
]
AFTER = [
    "pass",
    "y = y / temperature",
    "y = torch.tanh(y / temperature) * self.settings.a.b.c.d.e.gain",
    "y = y * (y[..., :1] > 0).cumsum(0).le(2)",
    "if flags.any(): y[..., 0] = 0",
    "if flags.any(): rows = y.view(-1, y.shape[-1]); y.mul_(2); y = rows.view(y.shape)",
    # With gradients, these would spoil what autograd has saved.
    "if flags.any() and not y.requires_grad: hidden.zero_()",
    "if flags.any() and not y.requires_grad: self.head.weight.data.mul_(0.9)",
    "if flags.any(): self.peak.copy_(x.max().detach())",
    "if len(x) != 3: self.count += 1",
    "if flags.any(): self.log.append(len(x))",
    "if flags.any(): torch.rand(())",
]
SOURCE = """
GAIN = 1.0

def helper():
    return 1.0

def forward(self, x, flags, temperature=1.0):
    x = x * self.peak.item() if {reads_peak} else x.clone()
    {before}
    x = self.read(x)
    h, c, outputs = x.new_zeros(len(x), {width}), x.new_zeros(len(x), {width}), []
    for t in range(x.shape[1]):
        done, weights = flags[:, t], None
        if {branches} and done.any():
            {in_the_loop}
        step = self.step(x[:, t]) if {projects} else x[:, t]
        state = (h, c) if {is_lstm} else h
        if weights is None:
            state = self.cell(step, state)
        else:
            state = torch.func.functional_call(self.cell, weights, (step, state))
        h, c = state if {is_lstm} else (state, c)
        outputs.append(h * 1)
    hidden = torch.stack(outputs, 1) + c[:, None] * {reads_memory}
    y = self.head(hidden)
    {after}
    return y
"""


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Table(dict):
    gain = 1.0


class Shared(nn.Linear):
    gain = 1

    def forward(self, x):
        return super().forward(x) * self.gain


def build(parts, shared):
    """A model with a class and globals of its own."""
    scope = {"torch": torch, "Reversed": Reversed}
    exec(SOURCE.format(width=WIDTH, **parts), scope)
    model = type("Model", (nn.Module,), {"forward": scope["forward"]})()
    model.first, model.read, model.step = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    model.cell = (nn.LSTMCell if parts["is_lstm"] else nn.GRUCell)(WIDTH, WIDTH)
    model.head, model.shared = nn.Linear(WIDTH, CLASSES), shared
    model.register_buffer("peak", torch.ones(()))
    model.settings = SimpleNamespace(gain=1.0)
    for name in "edcba":
        model.settings = SimpleNamespace(**{name: model.settings})
    model.table, model.count, model.log = Table(), 0, []
    return model.double()


def build_pair(teachers_parts, students_parts, number):
    seed(number)
    shared = Shared(WIDTH, WIDTH).requires_grad_(False)
    return build(teachers_parts, shared), build(students_parts, shared)


def another_helper():
    return 1.5


CHANGES = {
    "nothing": lambda model: None,
    "deep attribute": lambda model: setattr(model.settings.a.b.c.d.e, "gain", 2.0),
    "attribute of a dict": lambda model: setattr(model.table, "gain", 0.5),
    "global": lambda model: model.forward.__globals__.update(GAIN=3.0),
    "code": lambda model: setattr(
        model.forward.__globals__["helper"], "__code__", another_helper.__code__
    ),
    "weight": lambda model: model.read.weight.data.mul_(1.1),
    "head": lambda model: model.head.bias.detach().numpy().__imul__(2),
    "shared weight": lambda model: model.shared.weight.data.add_(0.1),
    "new parameter": lambda model: setattr(
        model.head, "weight", nn.Parameter(model.head.weight.detach() * 2)
    ),
    "buffer": lambda model: model.peak.fill_(0.5),
}


@dataclass(frozen=True)
class Step:
    rows: list
    length: int
    flag: int | None
    temperature: float
    mode: str
    teachers_change: str
    students_change: str


def mostly(usual, *others):
    return st.sampled_from([usual] * (2 * len(others)) + list(others))


PARTS = st.fixed_dictionaries(
    {
        "before": st.sampled_from(BEFORE),
        "in_the_loop": st.sampled_from(IN_THE_LOOP),
        "after": st.sampled_from(AFTER),
        "reads_peak": mostly(False, True),
        **dict.fromkeys(["branches", "projects", "is_lstm", "reads_memory"], st.booleans()),
    }
)
STEPS = st.builds(
    Step,
    rows=st.lists(st.integers(0, SAMPLES - 1), min_size=3, max_size=3)
    | st.lists(st.integers(0, SAMPLES - 1), min_size=1, max_size=5),
    length=mostly(6, 4, 7),
    flag=st.none() | st.integers(1, 3),
    temperature=mostly(2.0, 1.0),
    mode=mostly("train", "eval", "no_grad", "second derivative"),
    teachers_change=mostly("nothing", *list(CHANGES)[1:]),
    students_change=mostly("nothing", *list(CHANGES)[1:]),
)
# Each term's loss, and its names in the student and the teacher.
RECIPES = st.sampled_from(
    [
        [("kd", "output", "output")],
        [("kd", "output", "output"), ("mse", "cell", "cell")],
        [("mse", "output", "output")],
        [("mse", "read", "read")],
        [("kd", "head", "head"), ("mse", "read", "read")],
    ]
)


def kd(ours, theirs):
    logs = ours.log_softmax(-1), theirs.log_softmax(-1)
    return functional.kl_div(*logs, log_target=True, reduction="none").sum(-1).mean()


def variable(name, model):
    return "cell[0]" if name == "cell" and isinstance(model.cell, nn.LSTMCell) else name


def by_hand(teacher, student, recipe, inputs):
    def values(model, column):
        names = [variable(term[column], model) for term in recipe]
        names = [name + "*" if "cell" in name else name for name in names]
        output, found = run(model, inputs, names)
        return output, [found[name] for name in names]

    was_training = student.shared.training
    with torch.no_grad():
        taught = values(teacher.eval(), 2)[1]
    student.shared.train(was_training)
    output, learnt = values(student, 1)
    functions = {"kd": kd, "mse": functional.mse_loss}
    pairs = list(zip(recipe, learnt, taught, strict=True))
    if any(ours.shape != theirs.shape for _, ours, theirs in pairs):
        raise RuntimeError("the loops took different numbers of steps")
    return sum(functions[term[0]](ours, theirs) for term, ours, theirs in pairs), output


def outcome(compute, teacher, student, mode):
    """All that a call gives, and all that it leaves behind."""
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    with torch.set_grad_enabled(mode != "no_grad"):
        loss, output = compute()
    gradients = []
    if loss.requires_grad:
        twice = mode == "second derivative"
        slopes = partial(torch.autograd.grad, inputs=weights, materialize_grads=True)
        gradients = slopes(loss, create_graph=twice)
        if twice:
            gradients = slopes(loss + sum(x.square().sum() for x in gradients))
    states = [(x.state_dict(), x.count, x.log, x.shared.gain) for x in (teacher, student)]
    return loss.detach(), output().detach(), gradients, states, torch.get_rng_state()


@pytest.mark.usefixtures("speedups")
@pytest.mark.filterwarnings("ignore:The loss .* is nan")
@many_cases
@given(
    PARTS,
    PARTS,
    RECIPES,
    st.lists(STEPS, min_size=3, max_size=6),
    st.integers(0, 99),
    st.booleans(),
    st.sampled_from([0, 0, 1]),
)
def test_every_call_equals_the_models_run_by_hand(
    teachers_parts, students_parts, recipe, steps, number, example_in_eval, repeats
):
    Thresholds.repeats = repeats  # the fixture puts it back
    teacher, student = build_pair(teachers_parts, students_parts, number)
    twins = build_pair(teachers_parts, students_parts, number)
    samples = torch.randn(SAMPLES, 7, WIDTH, dtype=torch.float64)
    example = samples[:3, :6].clone(), torch.zeros(3, 6, dtype=torch.bool), 2.0
    merged = merge(teacher, student.train(not example_in_eval), example).store_teachers()
    for kind, ours, theirs in recipe:
        loss = losses.KD(1.0) if kind == "kd" else losses.MSE()
        merged.add_loss(loss, variable(ours, student), variable(theirs, teacher), adapter=None)
    for index, step in enumerate(steps):
        flags = torch.zeros(len(step.rows), step.length, dtype=torch.bool)
        if step.flag is not None:
            flags[0, step.flag] = True
        inputs = samples[step.rows, : step.length], flags, step.temperature
        for models in (twins, (teacher, student)):
            CHANGES[step.teachers_change](models[0])
            CHANGES[step.students_change](models[1])
            models[1].train(step.mode != "eval").shared.eval()

        def plainly(inputs=inputs):
            loss, output = by_hand(*twins, recipe, inputs)
            return loss, lambda: output

        def quickly(inputs=inputs):
            with Operations() as ran:
                result = merged(*inputs)
            if {"lstm", "gru"} & set(ran.names):
                event("a loop ran ahead")
            return result.loss, lambda: result.output

        seed(index)
        try:
            expected = outcome(plainly, *twins, step.mode)
        except RuntimeError:  # an edit in place that autograd refuses
            event("the models fail by hand")
            return
        seed(index)
        close(outcome(quickly, teacher, student, step.mode), expected)
        for name, happened in (
            ("the store had a hit", merged.stores["teacher_"].hits),
            ("a head was fused", merged._runner.fused),
            ("the teacher was copied", is_copied(merged)),
        ):
            if happened:
                event(name)
