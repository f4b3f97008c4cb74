"""Random nestings of loops, branches and in-place ops, merged and run by hand."""

import itertools

import pytest
import torch
from torch import nn

from distill import losses, merge
from distill.errors import GuardFailed
from tests.by_hand import assert_trains_like_by_hand, close, fetch, run, seed
from tests.models import Net, TorchOps, with_python_ops

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

SIMPLE = {
    "layer": ["h = self.{m}(h).tanh()"],
    "relu": ["h = self.{m}(h)", "h = h.relu_()", "h = h * 0.7"],
    "residual": ["y = self.{m}(h)", "y += outer", "h = y.sin()"],
    "view": ["h = self.{m}(h)", "column = h[:, 1]", "h[:, 0] = 0.5", "column.mul_(0.5)"],
    "dead": ["unused = self.{m}(h).exp()"],
    "dropout": ["h = self.drop(self.{m}(h))"],
}
PYTHON = ("for", "reversed", "while", "if")
FUNCTIONAL = ("cond", "while_loop", "scan", "map")


def programs(kinds):
    leaf = st.lists(st.sampled_from(sorted(SIMPLE)), min_size=1, max_size=2)

    def nest(inner):
        block = st.tuples(st.sampled_from(kinds), inner, inner)
        return st.lists(block | st.sampled_from(sorted(SIMPLE)), min_size=1, max_size=2)

    return st.recursive(leaf, nest, max_leaves=5).filter(lambda tree: depth(tree) in (1, 2, 3))


def depth(tree):
    return max(0 if isinstance(x, str) else 1 + max(depth(x[1]), depth(x[2])) for x in tree)


class Writer:
    """Turns a tree into the source of a `forward`, and notes which layers lie in loops."""

    def __init__(self):
        self.numbers = itertools.count()
        self.taps = []

    def lines(self, tree, looped):
        return [line for item in tree for line in self.item(item, looped)]

    def item(self, item, looped):
        n = next(self.numbers)
        if isinstance(item, str):
            self.taps.append(f"m{n}{'*' * looped}")
            return [line.format(m=f"m{n}") for line in SIMPLE[item]]
        kind, first, second = item
        is_branch = kind in ("if", "cond")
        body = ["    " + line for line in self.lines(first, looped or not is_branch)]
        other = ["    " + line for line in self.lines(second, looped)] if is_branch else []
        test, trips = f"x[0, 0, {n % 4}] > 0", f"(x[0, 0, {n % 4}] * 2).clamp(0, 2).round()"
        rows = "x[:, :3].transpose(0, 1)"
        return {
            "for": [f"for t{n} in range(x.shape[1]):", f"    h = h + x[:, t{n}]", *body],
            "reversed": ["for row in x.unbind(1)[:3][::-1]:", "    h = h * row.cos()", *body],
            "while": [f"k{n} = {trips}", f"while k{n} > 0:", *body, f"    k{n} = k{n} - 1"],
            "if": [f"if {test}:", *body, "else:", *other],
            "cond": [
                *(f"def yes{n}(h):", *body, "    return h * 1"),
                *(f"def no{n}(h):", *other, "    return h * 1"),
                f"h = self.ops.cond({test}, yes{n}, no{n}, (h,))",
            ],
            "while_loop": [
                *(f"def body{n}(k, h):", *body, "    return k - 1, h * 1"),
                f"h = self.ops.while_loop(lambda k, h: k > 0, body{n}, ({trips}, h))[1]",
            ],
            "scan": [
                *(f"def step{n}(h, row):", "    h = h + row", *body, "    return h * 1, h * 2"),
                f"h, ys = self.ops.scan(step{n}, h, {rows})",
                "h = (h + ys.mean(0)) / 3",
            ],
            "map": [
                *(f"def each{n}(row, h):", "    h = h + row", *body, "    return h * 1"),
                f"h = self.ops.map(each{n}, {rows}, h).mean(0)",
            ],
        }[kind]


def build(tree):
    writer = Writer()
    lines = ["outer = self.first(x[:, 0])", "h = outer * 1", *writer.lines(tree, False)]
    source = "\n    ".join(["def forward(self, x):", *lines, "return self.last(h)"])
    hypothesis.note(source)
    scope = {}
    exec(source, scope)
    names = ["first", "last", *(tap.rstrip("*") for tap in writer.taps)]
    layers = {name: nn.Linear(4, 4) for name in names}
    return Net(scope["forward"], ops=TorchOps, drop=nn.Dropout(0.2), **layers).double(), writer.taps


def inputs(*shapes):
    return [torch.randn(batch, length, 4, dtype=torch.float64) for batch, length in shapes]


def settings(count):
    checks = list(hypothesis.HealthCheck)
    return hypothesis.settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=checks,
    )


ANY = programs(PYTHON + FUNCTIONAL)


@settings(60)
@hypothesis.given(ANY, ANY, st.integers(0, 1000))
def test_training_and_every_variable_equal_by_hand(first, second, number):
    seed(number)
    (teacher, teachers_taps), (student, students_taps) = build(first), build(second)
    batches = inputs((2, 2), (2, 2), (1, 1), (3, 4), (2, 2))
    pairs = [("output", "output"), ("first", "last")]
    merged = assert_trains_like_by_hand(
        teacher, student, batches, pairs, reference=with_python_ops(teacher, student)
    )
    hand_teacher, hand_student = with_python_ops(teacher, student)
    merged.eval()
    for x in batches:
        for model, taps, prefix in (
            (hand_teacher, teachers_taps, "teacher_"),
            (hand_student, students_taps, ""),
        ):
            expected = list(run(model.eval(), x, taps)[1].values())
            names = [prefix + tap.rstrip("*") for tap in taps]
            close(list(fetch(merged, names, x).values()), expected)
            close(fetch(merged, names[:1], x)[names[0]], expected[0])


@settings(40)
@hypothesis.given(ANY, ANY, st.integers(0, 1000))
def test_to_fx_equals_by_hand_or_raises(first, second, number):
    seed(number)
    teacher, student = build(first)[0].eval(), build(second)[0]
    example, *others = inputs(*[(2, 2)] * 5)
    merged = merge(teacher, student, example)
    merged.add_loss(losses.MSE(), "output", "output")
    graph = merged.to_fx(example)
    hand_teacher, hand_student = with_python_ops(teacher, student)
    for x in (example, *others):
        seed(number)
        try:
            loss = graph(x).loss
        except GuardFailed:
            assert x is not example and any(
                f"'{kind}'" in str((first, second)) for kind in ("if", "while")
            )
            continue
        seed(number)
        expected = (hand_student(x) - hand_teacher(x).detach()).square().mean()
        close(loss, expected)
        close(
            torch.autograd.grad(loss, student.parameters(), allow_unused=True),
            torch.autograd.grad(expected, hand_student.parameters(), allow_unused=True),
        )
