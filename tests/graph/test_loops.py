"""Python loops and branches."""

import pytest
import torch
from torch import nn

from distill import DistillError, losses, merge
from tests.by_hand import assert_trains_like_by_hand, close, is_copied, run
from tests.models import Net, TwoCells, sequences

LENGTHS = [(2, 5), (3, 1), (1, 17), (5, 5)]


def kinds(merged, prefix=""):
    own = [b for b in merged.blocks if b.name.startswith("teacher_") == bool(prefix)]
    return [block.kind for block in own]


@pytest.mark.parametrize("example", [(2, 5), (1, 1), (4, 4)])
def test_same_names_different_widths_and_filters(device, example):
    pairs = [("output", "output"), ("cell[0]*", "cell[0]*"), ("cell2*", "cell[1]*")]
    pairs.append(("conv2", "conv1"))
    merged = assert_trains_like_by_hand(
        TwoCells(8, 5),
        TwoCells(6),
        sequences(*LENGTHS),
        pairs,
        device,
        example=sequences(example)[0],
    )
    assert is_copied(merged)
    assert kinds(merged) == kinds(merged, "teacher_") == ["main", "loop"]
    assert merged.variables["teacher_cell[0]"].shape == (*example, 8)


class NoLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 5)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.cell(x).mean(1))


def test_only_one_side_has_a_loop(device):
    batches = sequences(*LENGTHS)
    assert_trains_like_by_hand(TwoCells(8), NoLoop(), batches, [("cell", "cell[0]*")], device)
    assert_trains_like_by_hand(NoLoop(), TwoCells(8), batches, [("cell[0]*", "cell")], device)


class Nested(nn.Module):
    """A data-dependent `if` and `while` inside a loop that runs backwards."""

    def __init__(self, width):
        super().__init__()
        self.cell = nn.GRUCell(4, width)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.ponder = nn.Linear(width, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        h = None
        for t in reversed(range(x.shape[1])):
            h = self.cell(x[:, t], h)
            if x[0, t, 0] > 0:  # noqa: SIM108
                h = self.up(h)
            else:
                h = self.down(h)
            budget = x[0, t, 1].abs()
            while budget > 0.4:
                h = h + self.ponder(h).tanh()
                budget = budget / 2
        return self.head(h)


def test_nested_loops_and_branches(device):
    batches = sequences((2, 9), *LENGTHS, (2, 9), (2, 9))
    pairs = [(name, name) for name in ("output", "cell*", "up*", "down*", "ponder*")]
    merged = assert_trains_like_by_hand(Nested(8), Nested(5), batches, pairs, device)
    blocks = {block.name: block for block in merged.blocks}
    assert sorted(kinds(merged)) == ["branch", "loop", "loop", "main"]
    assert blocks[merged.variables["up"].block].kind == "branch"
    assert blocks[merged.variables["ponder"].block].parent == merged.variables["cell"].block


def test_different_trip_counts_suit_a_loss_that_reduces_over_steps():
    def every_other(self, x):
        h = None
        for t in range(0, x.shape[1], 2):
            h = self.cell(x[:, t], h)
        return h

    teacher, student = TwoCells(6), Net(every_other, cell=nn.GRUCell(4, 6))
    merged = merge(teacher, student, torch.randn(2, 5, 4))
    with pytest.raises(DistillError, match=r"\[2, 3, 6\].*\[2, 5, 6\]"):
        merged.add_loss(losses.MSE(), "cell", "cell2", adapter=None)
    merged.add_loss(lambda s, t: (s.mean(1) - t.mean(1)).square().mean(), "cell", "cell2")
    for x in sequences(*LENGTHS, (2, 2)):
        ours, theirs = run(student, x, ["cell*"])[1], run(teacher, x, ["cell2*"])[1]
        close(merged(x).loss, (ours["cell*"].mean(1) - theirs["cell2*"].mean(1)).square().mean())


def by_iteration(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


def by_index(self, x):
    for i in range(len(self.layers)):
        x = x + self.layers[i](x)
    return x


def by_counter(self, x):
    i = 0
    while i < len(self.layers):
        x = self.layers[i](x)
        i += 1
    return x


def by_getattr(self, x):
    for i in range(len(self.layers)):
        x = getattr(self.layers, f"{i}")(x)
    return x


def by_helper(self, x):
    def apply(index, x):
        return self.layers[index](x)

    for i in range(len(self.layers)):
        x = apply(i, x)
    return x


def by_comprehension(self, x):
    return sum([layer(x) for layer in self.layers])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "forward", [by_iteration, by_index, by_counter, by_getattr, by_helper, by_comprehension]
)
def test_a_loop_over_layers_is_no_block(forward, count):
    model = Net(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(count)))
    merged = merge(model, model, torch.randn(2, 4))
    assert kinds(merged) == ["main"]
    assert merged.variables["layers.0"].shape == (2, 4)


def layers_inside(self, x):
    states = [None, None]
    for t in range(x.shape[1]):
        h = x[:, t]
        for depth in range(2):
            h = states[depth] = self.cells[depth](h, states[depth])
    return h


def steps_inside(self, x):
    rows = x.unbind(1)
    for cell in self.cells:
        h, outputs = None, []
        for row in rows:
            h = cell(row, h)
            outputs.append(h)
        rows = outputs
    return h


def through_a_helper(self, x):
    def step(t, states):
        first = self.cells[0](x[:, t], states[0])
        return first, self.cells[1](first, states[1])

    states = (None, None)
    for t in range(x.shape[1]):
        states = step(t, states)
    return states[1]


def first_step_apart(self, x):
    t = 0
    while t < x.shape[1]:
        if t == 0:
            first = self.cells[0](x[:, t])
            second = self.cells[1](first)
            t += 1
            continue
        first = self.cells[0](x[:, t], first)
        second = self.cells[1](first, second)
        t += 1
    return second


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    "forward", [layers_inside, steps_inside, through_a_helper, first_step_apart]
)
def test_stacked_cells_however_the_loop_is_written(forward, length):
    teacher, student = (
        Net(forward, cells=nn.ModuleList([nn.GRUCell(4, n), nn.GRUCell(n, n)])) for n in (7, 5)
    )
    pairs = [("cells.0*", "cells.0*"), ("cells.1*", "cells.1*")]
    example = torch.randn(2, length, 4)
    assert_trains_like_by_hand(teacher, student, sequences(*LENGTHS), pairs, example=example)


def test_a_cell_that_also_runs_before_its_loop():
    def peeled(self, x):
        h = self.cell(x[:, 0])
        for t in range(1, x.shape[1]):
            h = self.cell(x[:, t], h)
        return h

    teacher, student = (Net(peeled, cell=nn.GRUCell(4, n)) for n in (7, 5))
    assert_trains_like_by_hand(teacher, student, sequences(*LENGTHS), [("cell*", "cell*")])

    merged = merge(teacher, student, torch.randn(2, 1, 4))
    for name in ("cell", "teacher_cell"):
        with pytest.raises(DistillError, match="called more often on this input"):
            merged.fetch([name, "teacher_output"], torch.randn(2, 3, 4))


def test_two_calls_in_each_step_are_two_variables():
    def twice(self, x):
        firsts, seconds = [], []
        for row in x.unbind(1):
            firsts.append(self.act(row))
            seconds.append(self.act(row[:, :2] * 3))
        return torch.stack(firsts, 1), torch.stack(seconds, 1)

    model = Net(twice, act=nn.Tanh())
    merged = merge(model, model, torch.randn(2, 1, 4))
    x = torch.randn(3, 5, 4)
    for prefix in ("", "teacher_"):
        found = merged.fetch([f"{prefix}act@0", f"{prefix}act@1", f"{prefix}/mul"], x)
        close(list(found.values()), [*model(x), x[..., :2] * 3])
    with pytest.raises(DistillError, match=r"act@0 \[2, 1, 4\], act@1 \[2, 1, 2\]"):
        merged.fetch(["act"], x)


def test_one_step_of_a_loop_and_steps_that_do_not_stack():
    def growing(self, x):
        return [self.layer(x[:, : t + 1]) for t in range(x.shape[1])]

    model = Net(growing, layer=nn.Linear(4, 2))
    x = torch.randn(2, 3, 4)
    merged = merge(model, model, x)
    for prefix in ("", "teacher_"):
        close(merged.fetch(f"{prefix}layer@1", x)[f"{prefix}layer@1"], model(x)[1])
        assert merged.fetch(f"{prefix}layer@2", x[:, :2]) == {f"{prefix}layer@2": None}
    with pytest.raises(DistillError, match=r"layer@2 \[2, 3, 2\]"):
        merged.fetch("layer", x)
    with pytest.raises(DistillError, match="cannot be stacked"):
        merge(model, model, x[:, :1]).fetch("layer", x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.relu = nn.ReLU()

    def forward(self, x):
        h = self.relu(self.first(x))
        if x.mean() > 0:
            h = self.relu(self.extra(h))
        return self.relu(self.last(h))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_tap_in_a_branch_not_taken_is_skipped_and_counted(device, sign):
    batches = [s * torch.rand(3, 4) for s in (sign, -1, 1, -1, 1)]
    pairs = [("output", "output"), ("extra", "extra")]
    merged = assert_trains_like_by_hand(Gated(), Gated(), batches, pairs, device)
    assert merged.skipped == {"MSE_2": 2 + (sign < 0)}
    result = merged(-torch.rand(3, 4, device=device))
    assert result.skipped == ("MSE_2",) and list(result.terms) == ["MSE"]
    assert "skipped" in repr(merged)


def test_a_branch_not_taken_never_renumbers_calls():
    model, x = Gated(), torch.rand(3, 4)
    merged = merge(model, model, x)
    for prefix in ("", "teacher_"):
        found = merged.fetch([f"{prefix}relu@1", f"{prefix}relu@2"], -x)
        assert found[f"{prefix}relu@1"] is None
        close(found[f"{prefix}relu@2"], model(-x))


def test_when_every_term_is_skipped_backward_still_works_and_a_warning_comes():
    merged = merge(Gated(), Gated(), torch.rand(3, 4))
    merged.add_loss(losses.MSE(), "extra", "extra")
    with pytest.warns(UserWarning, match="has never run"):
        for _ in range(100):
            result = merged(-torch.rand(3, 4))
    result.loss.backward()
    assert result.loss == 0
