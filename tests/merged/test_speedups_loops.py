"""Loops are fused where they should be, and equal their plain steps."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from distill import losses, merge
from distill.errors import ModelError
from tests.by_hand import close
from tests.merged.both_ways import both_ways
from tests.pruning.by_hand import Wired

pytestmark = pytest.mark.usefixtures("speedups")


def stacked(m, x):
    first = second = None
    steps = x.unbind(1)
    for step in steps[::-1] if m.backwards else steps:
        first = m.first(m.read(step), first)
        second = m.second(first[0], second)
    return m.head(second), first[1]


def recurrent(width, backwards=False):
    cells = {"first": nn.LSTMCell(4, width), "second": nn.GRUCell(width, width)}
    return Wired(
        stacked, read=nn.Embedding(9, 4), head=nn.Linear(width, 3), backwards=backwards, **cells
    )


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("tap", ["second", "first[0]", "first[1]"])
def test_loops_run_ahead_with_their_taps_intact(tap, backwards, live, device):
    ids = torch.randint(9, (3, 150), device=device)

    def attach(merged):
        merged.add_loss(losses.MSE(), tap, tap)
        merged.add_loss(losses.KD(), "output[0]", "output[0]")
        merged.keep_live() if live else None

    models = (recurrent(width, backwards).to(device) for width in (8, 6))
    fast, plain = both_ways(*models, ids[:, :5], attach, lambda merged: merged(ids), steps=2)
    assert plain.kernels["embedding"] == 300
    if device == "cpu":  # elsewhere, a look at the indices would wait for the device
        assert fast.kernels["embedding"] <= 6
        assert fast.kernels["tanh_"] < plain.kernels["tanh_"] * 0.8


def erratic(m, x, plan):
    state, outputs = (x.new_zeros(len(x), 4),) * 2, []
    for index, twist in plan:
        step = x[:, index]
        step = step * 2 if twist == "input" else step
        state = (state[0], state[1] / 2) if twist == "memory" else state
        state = state[::-1] if twist == "swap" else state
        with torch.set_grad_enabled(twist != "frozen" and torch.is_grad_enabled()):
            state = m.cell(step, state)
        outputs.append(m.head(state[0]))
    return torch.stack(outputs, 1)


TWISTS = st.sampled_from(["", "", "", "", "", "input", "memory", "swap", "frozen"])


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.sampled_from([1, 1, 1, 1, 0, 2, -1]), TWISTS), min_size=1, max_size=9))
def test_a_loop_that_does_not_do_as_guessed_is_still_exact(moves):
    x, place, plan = torch.randn(2, 24, 3), 3, []
    x[:, 22:] = torch.nan  # which the loop never reaches
    for move, twist in moves:
        plan.append((place := place + move, twist))
    models = [Wired(erratic, cell=nn.LSTMCell(3, 4), head=nn.Linear(4, 2)) for _ in range(2)]
    for batch in (x, x.nan_to_num()):
        both_ways(
            *models,
            (batch, [(0, ""), (1, "")]),
            lambda merged: merged.add_loss(losses.MSE(), "output", "output"),
            lambda merged, batch=batch: merged(batch, plan),
        )


def test_a_hook_on_a_state_keeps_the_loop_as_it_is():
    def clipped(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
            if state.requires_grad:
                state.register_hook(lambda gradient: gradient / 2)
        return state

    x, models = torch.randn(2, 9, 3), [Wired(clipped, cell=nn.GRUCell(3, 4)) for _ in range(2)]
    both_ways(
        *models, x, lambda merged: merged.add_loss(losses.MSE(), "output", "output"), lambda m: m(x)
    )


def test_a_gradient_reversed_through_a_view_reaches_the_loops_input():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def adversarial(m, x):
        state, x = None, Reversed.apply(m.read(x))
        for t in range(x.shape[1]):
            state = m.cell(x[:, t], state)
        return state

    x = torch.randn(2, 9, 3)
    models = [Wired(adversarial, read=nn.Linear(3, 3), cell=nn.GRUCell(3, 4)) for _ in range(2)]
    fast, plain = both_ways(
        *models, x, lambda merged: merged.add_loss(losses.MSE(), "output", "output"), lambda m: m(x)
    )
    assert fast.kernels["addmm"] < plain.kernels["addmm"]


def test_the_states_that_a_model_returns_have_their_whole_gradients():
    def every_state(m, x):
        states = [None]
        for step in x.unbind(1):
            states.append(m.cell(step, states[-1]))
        return states[1:]

    x, models = torch.randn(2, 9, 3), [Wired(every_state, cell=nn.GRUCell(3, 4)) for _ in range(2)]
    merged = merge(*models, x)
    merged.add_loss(losses.MSE(), "output[8]", "output[8]")
    result, states = merged(x), models[1](x)
    loss = functional.mse_loss(states[8], models[0](x)[8])
    close(torch.autograd.grad(result.loss, result.output), torch.autograd.grad(loss, states))


def from_a_state(m, x, start):
    state = start, start
    for step in x.unbind(1):
        state = m.cell(step, state)
    return m.head(state[0])


def test_a_students_cell_runs_ahead_from_its_first_step_if_its_operands_fit():
    x, start = torch.randn(2, 9, 3), torch.randn(2, 4)
    student = Wired(from_a_state, cell=nn.LSTMCell(3, 4), head=nn.Linear(4, 2))
    teacher = Wired(lambda m, x, start: start[:, :2])

    def attach(merged):
        merged.add_loss(losses.MSE(), "output", "output")

    fast, plain = both_ways(teacher, student, (x, start), attach, lambda m: m(x, start))
    assert plain.kernels["addmm"] == 19 and fast.kernels["addmm"] < 19
    merged = merge(teacher, student, (x, start))
    attach(merged)
    for wrong in ((x[..., :2], start), (x, start[:1]), (x, start[:, :3])):
        with pytest.raises(ModelError, match=r"(?i)input|hidden"):
            merged(*wrong)
