"""The teacher's copied ops are what runs, and only those that are needed."""

import random

import pytest
import torch
from torch import nn

from distill import losses, merge
from distill.graph import Thresholds
from distill.models import ResNet
from tests.by_hand import Operations, close, forward_calls, is_copied, teacher_block
from tests.models import MLP, Net, TwoCells


def taught(merged, *inputs, name="teacher_output"):
    return merged.fetch(name, *inputs)[name]


def test_the_teachers_python_does_not_run():
    teacher, x = TwoCells(8), torch.randn(2, 5, 4)
    merged = merge(teacher, TwoCells(4), x)
    merged.add_loss(losses.MSE(), "cell[0]", "cell[0]")
    with forward_calls(teacher) as calls:
        for _ in range(3):
            merged(torch.randn_like(x))
    assert not calls and is_copied(merged)


@pytest.fixture
def usual_repeats(at_any_size, monkeypatch):
    monkeypatch.setattr(Thresholds, "repeats", 2)


def test_a_shape_is_recorded_once_it_repeats(usual_repeats):
    teacher, is_copied_at = MLP(), []
    merged = merge(teacher, MLP(), torch.randn(2, 4))
    with forward_calls(teacher) as calls:
        for size in (5, 2, 5, 5, 2, 5, 5):
            taught(merged, torch.randn(size, 4))
            is_copied_at.append(is_copied(merged))
    assert len(calls) == 3 and is_copied_at == [False, True, False, True, True, True, True]


def test_ever_changing_shapes_are_never_recorded_and_leave_the_copy_in_use(usual_repeats):
    teacher = TwoCells(8)
    merged = merge(teacher, TwoCells(4), torch.randn(2, 1, 4))
    for length in [*range(2, 12)] * 3:
        x = torch.randn(2, length, 4)
        close(taught(merged, x), teacher(x))
        assert "rare" in teacher_block(merged).why
    taught(merged, torch.randn(2, 1, 4))
    assert is_copied(merged)


def test_shapes_that_repeat_only_for_a_while_go_live_for_good(usual_repeats):
    teacher = TwoCells(8)
    merged = merge(teacher, TwoCells(4), torch.randn(2, 1, 4))
    for length in sorted([*range(2, 12)] * 3):
        x = torch.randn(2, length, 4)
        close(taught(merged, x), teacher(x))
    assert "shapes" in teacher_block(merged).why and "live (its inputs'" in repr(merged)


def test_a_planned_run_gets_the_same_bits_at_a_shapes_first_call(usual_repeats, monkeypatch):
    monkeypatch.setattr(Thresholds, "folding", 0)
    teacher, x = ResNet(8), torch.randn(3, 3, 8, 8)
    teacher(x)
    merged = merge(teacher, nn.Identity(), x[:2])
    merged.total_steps = 10
    first, *later = (taught(merged, x) for _ in range(4))
    assert all(torch.equal(first, values) for values in later)


def test_ever_changing_values_go_live():
    teacher = Net(lambda self, x: x / x.abs().max().item())
    merged = merge(teacher, nn.Identity(), torch.randn(2, 4))
    for _ in range(12):
        x = torch.randn(2, 4)
        close(taught(merged, x), teacher(x))
    assert "path keeps changing" in teacher_block(merged).why


def side_branches(self, x):
    unused = self.drop(torch.cos(x).add_(1))
    h = self.first(x)
    if torch.tan(h).sum() > 1e9:
        h = h * 0
    return self.head(torch.sin(h)) + unused[:, :3]


def test_unneeded_ops_are_dropped():
    teacher = Net(side_branches, first=nn.Linear(4, 4), head=nn.Linear(4, 3), drop=nn.Dropout())
    x = torch.randn(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    with Operations() as ran:
        value = taught(merged, x, name="teacher_first")
    close(value, teacher.first(x))
    assert ran.names.count("linear") == 1
    assert not {"cos", "add_", "dropout", "tan", "sin"} & set(ran.names)


def writes_through_a_view(self, x):
    y = self.first(x)
    row = y[0]
    y[:, 0] = 0
    y.view(-1)[1].add_(5)
    y.data[1].mul_(2)
    torch.add(row, 1, out=row)
    return self.head(y)


def test_writes_through_views_are_kept_and_do_not_reach_a_tap():
    teacher = Net(writes_through_a_view, first=nn.Linear(4, 4), head=nn.Linear(4, 3))
    merged = merge(teacher, nn.Identity(), torch.randn(2, 4))
    x = torch.randn(2, 4)
    with torch.no_grad():
        found = merged.fetch(["teacher_first", "teacher_head"], x)
        close(list(found.values()), [teacher.first(x), teacher(x)])
    assert is_copied(merged)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * len(x[x > 0]),
        lambda self, x: x * x.gt(0).nonzero().shape[0],
        lambda self, x: x * len(x[x[:, 0] > 0].unbind(0)),
        lambda self, x: x * torch.arange((x > 0).sum()).numel(),
        lambda self, x: x * x.flatten()[: (x > 0).sum()].exp().size(0),
        lambda self, x: x * x.round().unique().shape[0],
        lambda self, x: x * sum((x > 0).flatten().tolist()),
        lambda self, x: x * len(range((x > 0).sum())),
    ],
)
def test_sizes_that_depend_on_data_are_guarded(forward):
    teacher = Net(forward)
    merged = merge(teacher, nn.Identity(), torch.randn(5, 4))
    for _ in range(4):
        x = torch.randn(5, 4) * 3
        close(taught(merged, x), teacher(x))


def test_attributes_keep_their_value_and_type():
    def forward(self, x):
        y = x[..., None, 1::2].to(torch.float64).masked_fill(x[..., None, ::2] > 0, float("-inf"))
        with torch.autocast("cpu", torch.bfloat16):
            low = x @ x.mT
        return {
            "y": y.reshape(torch.Size([-1])).div(2, rounding_mode="floor") ** 2,
            "low": low,
            "parts": [2 - x, 1 / x, x.max(0), torch.fft.fft(x) * 1j, x.long() // 2],
            "plain": (x.shape, 'it\'s "text"', None, 3, 3.0, True),
        }

    teacher = Net(forward)
    merged = merge(teacher, nn.Identity(), torch.randn(2, 4))
    x = torch.randn(2, 4)
    found, expected = taught(merged, x), teacher(x)
    assert is_copied(merged)
    assert repr(found) == repr(expected)


def test_a_teacher_that_writes_to_its_input_leaves_the_students_alone():
    teacher, x = Net(lambda self, x: x.mul_(2)), torch.ones(2, 4)
    for merged in (merge(teacher, nn.Tanh(), x), merge(teacher, nn.Tanh(), x).keep_live()):
        found = merged.fetch(["teacher_output", "output"], x)
        close(list(found.values()), [torch.full((2, 4), 2.0), torch.ones(2, 4).tanh()])
        assert x.eq(1).all()


@pytest.mark.parametrize("live", [False, True])
def test_a_random_teacher_draws_as_it_would_by_hand(live):
    def noisy(self, x):
        h = self.first(x) + torch.randn_like(x)
        return h * 2 if torch.rand(()) > 0.5 else h

    teacher, student, x = Net(noisy, first=nn.Linear(4, 4)), MLP(), torch.randn(8, 4)
    merged = merge(teacher, student, x)
    if live:
        merged.keep_live()
    for name in ("teacher_first", "teacher_output"):
        for seed in range(6):
            torch.manual_seed(seed)
            found = merged.fetch([name, "output"], x)
            torch.manual_seed(seed)
            output = teacher(x)
            close(found[name], output if name == "teacher_output" else teacher.first(x))
            close(found["output"], student(x))
    assert is_copied(merged) != live


def test_an_object_that_no_guard_can_see_into_makes_the_teacher_live():
    level = memoryview(bytearray([1]))
    teacher = Net(lambda self, x: x * level[0])
    x = torch.randn(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    level[0] = 2
    close(taught(merged, x), x * 2)
    assert "uses a memoryview, level" in teacher_block(merged).why


def three_layers(self, x):
    self.early(self)
    h = self.first(x)
    state = None
    for _ in range(3):
        state = self.cell(h, state)
    y = self.head(torch.sin(self.after(state)))
    self.late(self)
    return y * self.steps


def count(model):
    model.steps = model.steps + 1


def staged(early=lambda _: None, late=lambda _: None):
    layers = {name: nn.Linear(4, 4) for name in ("first", "after", "head")}
    return Net(three_layers, early=early, late=late, cell=nn.GRUCell(4, 4), steps=0, **layers)


@pytest.mark.parametrize(
    "early", [count, lambda _: random.random(), lambda m: m.first.bias.detach().numpy()]
)
@pytest.mark.parametrize(("name", "cells"), [("teacher_first", 0), ("teacher_cell", 3)])
def test_a_live_teacher_stops_after_its_last_needed_value(early, name, cells):
    x = torch.randn(2, 4)
    merged = merge(staged(early=early), nn.Identity(), x)
    assert not is_copied(merged)
    with Operations() as ran:
        taught(merged, x, name=name)
    assert ran.names.count("linear") == 1 and ran.names.count("gru_cell") == cells


def test_a_hook_that_keeps_a_value_fires_after_the_last_needed_one():
    teacher, x, seen = MLP(), torch.randn(2, 4), {}
    teacher.head.register_forward_hook(lambda _, __, output: seen.update(head=output))
    merged = merge(teacher, nn.Identity(), x)
    taught(merged, x, name="teacher_first")
    close(seen.pop("head"), teacher.eval()(x))


def test_a_live_teacher_is_not_stopped_before_it_updates_its_state():
    teacher, x = staged(late=count), torch.randn(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    for _ in range(3):
        taught(merged, x, name="teacher_first")
    assert teacher.steps == 3


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_fused_path_of_a_stock_transformer(padded):
    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    teacher = Net(forward, encoder=nn.TransformerEncoder(layer, 2)).eval()
    x = torch.randn(2, 5, 4)
    padding = torch.arange(5) >= torch.tensor([[4], [2]]) if padded else None
    merged = merge(teacher, teacher, (x, padding))
    found = merged.fetch(["teacher_output", "teacher_encoder.layers.1"], x, padding)
    with torch.no_grad():
        close(list(found.values()), [teacher(x, padding)] * 2)
    assert is_copied(merged) != padded
