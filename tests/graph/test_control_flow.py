"""torch.cond, while_loop, scan and map."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distill import DistillError, losses, merge
from tests.by_hand import assert_trains_like_by_hand, close, forward_calls, is_copied
from tests.models import Net, TorchOps, sequences, with_python_ops


def branch(self, x):
    outer = self.outer(x).mean(1)
    h = self.ops.cond(
        x.sum() > 0, lambda h: self.a(h) + outer, lambda h: self.b(h * outer), (outer.tanh(),)
    )
    return self.head(h)


def loop(self, x):
    outer = self.outer(x)
    limit = (x[0, 0, 0] * 2).round().clamp(0, 4)  # often zero trips

    def body(i, h):
        return i + 1, self.drop(self.a(self.norm(h))) + outer[:, 0]

    start = torch.zeros((), device=x.device), torch.ones_like(outer[:, 0])
    _, h = self.ops.while_loop(lambda i, h: i < limit, body, start)
    return self.head(h + outer[:, -1])


def scanned(self, x, reverse=False):
    outer = self.outer(x)

    def step(h, row):
        h = (self.a(h) + self.drop(row) + outer[:, 0]).tanh()
        return h, self.b(h)

    h, ys = self.ops.scan(
        step, torch.zeros_like(outer[:, 0]), outer.transpose(0, 1), reverse=reverse
    )
    return self.head(h + ys[0])


def scanned_backwards(self, x):
    return scanned(self, x, reverse=True)


def mapped(self, x):
    outer = self.outer(x)
    ys = self.ops.map(lambda row, k: self.a(row) * k + outer[:, 0], outer.transpose(0, 1), x.mean())
    return self.head(ys.mean(0))


def nested(self, x):
    outer = self.outer(x)

    def ponder(h):
        start = torch.zeros((), device=x.device), h
        return self.ops.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, self.a(h)), start)[1]

    def step(h, row):
        h = self.ops.cond(
            row[0, 0] > 0, ponder, lambda h: self.b(h) + outer[:, 0], (h + row[:, :1],)
        )
        return h.tanh(), h.clone()

    h = torch.zeros_like(outer[:, 0])
    for _ in range(2):
        h, _ = self.ops.scan(step, h, x.transpose(0, 1))
    return self.head(h)


def build(forward, width):
    layers = {name: nn.Linear(width, width) for name in "ab"}
    layers |= {"outer": nn.Linear(4, width), "head": nn.Linear(width, 3)}
    return Net(forward, ops=TorchOps, norm=nn.BatchNorm1d(width), drop=nn.Dropout(0.2), **layers)


TAPS = {
    branch: ["a", "b"],
    loop: ["a*", "norm*"],
    scanned: ["a*", "b*"],
    scanned_backwards: ["b*"],
    mapped: ["a*"],
    nested: ["a*", "b*"],
}


def varied():
    batches = sequences((3, 5), (3, 5), (3, 5), (2, 1), (4, 17), (3, 5))
    for batch, first in zip(batches, (1.6, -1.0, 0.4, 1.0, 2.0, -0.5), strict=True):
        batch += first
        batch[0, 0, 0] = first
    return batches


@pytest.mark.parametrize("example", [0, 1])
@pytest.mark.parametrize("forward", TAPS)
def test_gradients_are_the_true_ones(device, forward, example):
    teacher, student, batches = build(forward, 7), build(forward, 5), varied()
    pairs = [(name, name) for name in ("output", *TAPS[forward])]
    reference = with_python_ops(teacher, student)
    merged = assert_trains_like_by_hand(
        teacher, student, batches, pairs, device, example=batches[example], reference=reference
    )
    assert is_copied(merged)


@pytest.mark.parametrize(("first", "second"), [(branch, scanned), (nested, loop), (mapped, nested)])
def test_different_ops_on_each_side(device, first, second):
    teacher, student = build(first, 7), build(second, 5)
    reference = with_python_ops(teacher, student)
    pairs = [("output", "output"), ("outer", "outer")]
    assert_trains_like_by_hand(teacher, student, varied(), pairs, device, reference=reference)


@pytest.mark.parametrize("forward", [branch, loop, nested])
def test_one_recording_serves_every_path(forward):
    teacher, batches = build(forward, 7).eval(), varied()
    merged = merge(teacher, build(mapped, 5), batches[1])
    (reference,) = with_python_ops(teacher)
    with forward_calls(teacher) as calls:
        for x in batches[:3]:
            close(merged.fetch("teacher_output", x)["teacher_output"], reference(x))
    assert not calls


def test_blocks_nest():
    merged = merge(build(nested, 7), build(mapped, 5), varied()[0])
    assert [(b.name, b.kind, b.parent) for b in merged.blocks] == [
        ("main", "main", None),
        ("map", "loop", "main"),
        ("teacher_main", "main", None),
        ("teacher_loop", "loop", "teacher_main"),
        ("teacher_scan", "loop", "teacher_loop"),
        ("teacher_cond", "branch", "teacher_scan"),
        ("teacher_while_loop", "loop", "teacher_cond"),
    ]


def cube(self, x):
    def body(i, y):
        return i + 1, y * self.w

    return torch.while_loop(lambda i, y: i < 3, body, (torch.tensor(0), x))[1]


def test_the_derivative_of_a_cube():
    student = Net(cube, w=nn.Parameter(torch.tensor(2.0)))
    merge(nn.Identity(), student, torch.ones(1))(torch.ones(1)).output.sum().backward()
    assert student.w.grad == 12


def test_an_op_on_a_path_that_the_example_missed():
    def sometimes(self, x):
        return cube(self, x) if x.sum() > 0 else x * self.w

    student = Net(sometimes, w=nn.Parameter(torch.tensor(2.0)))
    merge(nn.Identity(), student, -torch.ones(1))(torch.ones(1)).output.sum().backward()
    assert student.w.grad == 12


def test_ops_in_a_body_are_variables():
    def forward(self, x):
        step = lambda h, row: (torch.sin(h + row), h.clone())  # noqa: E731
        h, _ = self.ops.scan(step, x[:, 0], x.transpose(0, 1))
        return torch.cond(h.sum() > 0, lambda h: h * 2, lambda h: h * 3, (h,))

    model = Net(forward, ops=TorchOps)
    merged = merge(model, model, torch.full((2, 1, 4), 0.1))
    x = -torch.rand(3, 4, 4) / 4
    h, steps = x[:, 0], []
    for row in x.unbind(1):
        h = torch.sin(h + row)
        steps.append(h)
    for prefix in ("", "teacher_"):
        found = merged.fetch([prefix + name for name in ("/sin", "/mul@0", "/mul@1", "/cond")], x)
        close(list(found.values()), [torch.stack(steps, 1), None, h * 3, h * 3])


def test_one_module_in_both_branches_is_one_variable():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.a(x) + 1, lambda x: self.a(-x) + 2, (x,))

    model, x = Net(forward, a=nn.Linear(4, 4)), torch.rand(2, 4)
    merged = merge(model, model, x)
    for batch in (x, -x):
        close(list(merged.fetch(["a", "teacher_a"], batch).values()), [model.a(x)] * 2)


def test_structured_carries_and_python_counters():
    def forward(self, x):
        def body(i, state):
            return i + 1, {"h": self.a(state["h"]), "sum": state["sum"] + state["h"] * i}

        start = (0, {"h": x, "sum": torch.zeros_like(x)})
        return self.ops.while_loop(lambda i, _: i < self.trips, body, start)[1]["sum"] + self.a(x)

    for trips in (0, 3):
        teacher, student = (
            Net(forward, a=nn.Linear(4, 4), ops=TorchOps, trips=trips) for _ in "ts"
        )
        reference = with_python_ops(teacher, student)
        batches = [torch.randn(2, 4), torch.randn(2, 4)]
        assert_trains_like_by_hand(
            teacher, student, batches, [("output",) * 2], reference=reference
        )


def test_a_branch_that_cannot_be_traced_blind_is_recorded_when_reached():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * x[0, 0].sign().item(), (x,))

    x = torch.rand(2, 4)
    merged = merge(Net(forward), nn.Identity(), x)
    close(merged.fetch("teacher_output", -x)["teacher_output"], x)


def test_nested_operands():
    def forward(self, x):
        operands = ({"h": self.a(x), "pair": (x, -x)},)
        branches = (
            (lambda d: {"y": d["h"] * d["pair"][0]}),
            (lambda d: {"y": d["h"] + d["pair"][1]}),
        )
        return self.ops.cond(x.sum() > 0, *branches, operands)

    teacher, student = (Net(forward, a=nn.Linear(4, 4), ops=TorchOps) for _ in "ts")
    batches, pairs = [torch.rand(2, 4), -torch.rand(2, 4)], [("output[y]", "output[y]")]
    reference = with_python_ops(teacher, student)
    assert_trains_like_by_hand(teacher, student, batches, pairs, reference=reference)


def test_tracing_the_other_branch_leaves_no_fake_tensor():
    table = functools.cache(lambda size: torch.arange(size))

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x + table(4), (x,))

    x = torch.rand(2, 4)
    output = merge(nn.Identity(), Net(forward), x)(-x).output
    assert type(output) is torch.Tensor
    close(output, torch.arange(4) - x)


def test_a_control_flow_op_under_checkpointing_is_refused():
    def forward(self, x):
        return checkpoint(cube, self, x, use_reentrant=False)

    merged = merge(nn.Identity(), Net(forward, w=nn.Parameter(torch.tensor(2.0))), torch.ones(1))
    with pytest.raises(DistillError, match="while_loop under activation checkpointing"):
        merged(torch.ones(1))


@pytest.mark.parametrize("forward", TAPS)
def test_to_fx_keeps_sub_graphs(device, forward):
    teacher, student = build(forward, 7).to(device), build(forward, 5).to(device)
    batches = [batch.to(device) for batch in varied()[:3]]
    merged = merge(teacher, student, batches[0])
    for name in ("output", *TAPS[forward]):
        merged.add_loss(losses.MSE(), name.rstrip("*"), name.rstrip("*"))
    graph = merged.to_fx(batches[1])
    bodies = [name for name, x in graph.named_children() if isinstance(x, torch.fx.GraphModule)]
    assert {name.partition("_")[0] for name in bodies} == {"teacher", "student"}
    for x in batches:
        outcomes = []
        for program in (merged, graph):
            torch.manual_seed(1)
            result = program(x)
            gradients = torch.autograd.grad(
                result.loss, list(merged.parameters()), allow_unused=True
            )
            outcomes.append([result.output, result.terms, gradients])
        close(*outcomes)
