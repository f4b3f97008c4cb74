"""Positions are paired by their place in the input, however a model has moved them."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from distill import losses, merge
from distill.errors import AmbiguousAxes
from tests.by_hand import close
from tests.models import Net

mse = functional.mse_loss


def countdown(x):
    return torch.arange(x.shape[1] - 1, -1, -1)


def exchange(x):
    return torch.eye(x.shape[1]).flip(0)


def step_by_step(x):
    out = torch.zeros(x.shape)
    for t in range(x.shape[1]):
        out[:, x.shape[1] - 1 - t] = x[:, t]
    return out


def assigned(x):
    out = torch.empty_like(x)
    out[:, countdown(x)] = x
    return out


def through_views(x):
    out = torch.zeros_like(x)
    for t in range(x.shape[1]):
        out[:, -1 - t].copy_(x[:, t])
    return out


def in_place(x):
    x = x.clone()
    x[:] = x.flip(1)
    return x


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.flip(1)


REVERSALS = {
    "through views": through_views,
    "in place": in_place,
    "own function": Flip.apply,
    "array index": lambda x: x[:, np.arange(x.shape[1] - 1, -1, -1)],
    "hstack": lambda x: torch.hstack(x.split(1, 1)[::-1]),
    "sample by sample": lambda x: torch.stack([sample.flip(0) for sample in x]),
    "linear": lambda x: functional.linear(x.mT, exchange(x)).mT,
    "flip": lambda x: x.flip(1),
    "flip by keyword": lambda x: torch.flip(x, dims=[-2]),
    "flip of two axes": lambda x: x.flip(1, 2).flip(2),
    "fliplr": torch.fliplr,
    "flipud": lambda x: x.transpose(0, 1).flipud().transpose(0, 1),
    "rot90": lambda x: x.rot90(-1, (1, 2)).mT,
    "tensor index": lambda x: x[:, countdown(x)],
    "list index": lambda x: x[:, list(range(x.shape[1]))[::-1]],
    "index_select": lambda x: x.index_select(1, countdown(x)),
    "gather": lambda x: x.gather(1, countdown(x)[:, None].expand_as(x)),
    "take_along_dim": lambda x: x.take_along_dim(countdown(x)[None, :, None], 1),
    "scatter": lambda x: torch.zeros_like(x).scatter(1, countdown(x)[:, None].expand_as(x), x),
    "assigned": assigned,
    "step by step": step_by_step,
    "stack": lambda x: torch.stack(x.unbind(1)[::-1], 1),
    "cat": lambda x: torch.cat(x.split(1, 1)[::-1], 1),
    "comprehension": lambda x: torch.stack([x[:, t] for t in countdown(x)], 1),
    "reversed": lambda x: reversed(x.transpose(0, 1)).transpose(0, 1),
    "matrix": lambda x: exchange(x) @ x,
    "matrix on the right": lambda x: (x.mT @ exchange(x)).mT,
    "einsum": lambda x: torch.einsum("st,btc->bsc", exchange(x), x),
}


def around_an_rnn(before, after):
    """Its module `seen` gives the RNN's steps once `after` has had them."""
    return Net(
        lambda s, x: s.seen(after(s.rnn(before(x))[0])).sum(),
        rnn=nn.GRU(4, 3, batch_first=True),
        seen=nn.Identity(),
    )


def attached(teacher, student, example, name="seen", **more):
    merged = merge(teacher, student, example)
    merged.add_loss(losses.MSE(), "output", name, **more)
    return merged


@pytest.mark.parametrize("way", REVERSALS)
def test_any_reversal_before_an_rnn_after_it_or_both(way):
    reverse, flip, keep = REVERSALS[way], REVERSALS["flip"], lambda x: x
    student, example, x = nn.Linear(4, 3), torch.randn(2, 5, 4), torch.randn(3, 7, 4)
    assert torch.equal(reverse(x), x.flip(1))
    for before, after in ((reverse, keep), (keep, reverse), (reverse, flip), (flip, reverse)):
        teacher = around_an_rnn(before, after)
        steps = teacher.rnn(x)[0] if before is keep else teacher.rnn(x.flip(1))[0].flip(1)
        close(attached(teacher, student, example)(x).loss, mse(student(x), steps))


def test_a_reversal_that_no_recorded_op_shows():
    def in_numpy(x):
        return torch.from_numpy(x.numpy()[:, ::-1].copy())

    student, x = nn.Linear(4, 3), torch.randn(2, 5, 4)
    for after in (torch.clone, torch.fliplr):
        teacher = around_an_rnn(in_numpy, after)
        steps = teacher.rnn(x.flip(1))[0].flip(1)
        close(attached(teacher, student, x)(x).loss, mse(student(x), steps))


MOVES = [
    *REVERSALS.values(),
    lambda x: x.roll(2, 1),
    lambda x: x.roll(-2, 1),
    lambda x: torch.cat([x[:, 2:], x[:, :2]], 1),
    lambda x: torch.cat([x[:, -2:], x[:, :-2]], 1),
    lambda x: x[:, [1, 0, 3, 2, 5, 4]],
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x.flatten(0, 1).clone().view(x.shape),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_moves_are_undone_or_refused(seed):
    """The truth comes from sending the positions' own numbers through the same moves."""
    torch.manual_seed(seed)
    rolls = torch.randint(len(REVERSALS), len(MOVES), (seed % 3,))
    drawn = torch.cat([rolls, torch.randint(len(MOVES), (2,))])
    moves = [MOVES[n] for n in drawn[torch.randperm(len(drawn))]]

    def moved(x):
        return list(itertools.accumulate(moves, lambda x, move: move(x), initial=x))[-1]

    teacher = Net(lambda s, x: s.seen(moved(s.f(x))).sum(), f=nn.Linear(4, 3), seen=nn.Identity())
    student, x = nn.Linear(4, 3), torch.randn(2, 6, 4)
    places = moved(torch.arange(6.0)[:, None].repeat(2, 1, 3))[0, :, 0].tolist()
    if places in (sorted(places), sorted(places)[::-1]):
        close(attached(teacher, student, x)(x).loss, mse(student(x), teacher.f(x)))
    else:
        with pytest.raises(AmbiguousAxes, match="teacher's positions have been moved"):
            attached(teacher, student, x)
        as_moved = mse(student(x), moved(teacher.f(x)))
        close(attached(teacher, student, x, axes="btc")(x).loss, as_moved)


def by_length(x, mask):
    steps = torch.arange(x.shape[1])
    mirrored = mask.sum(1, keepdim=True) - 1 - steps
    return x.gather(1, torch.where(mirrored >= 0, mirrored, steps)[..., None].expand_as(x))


def packed(rnn, x, mask):
    return pad_packed_sequence(rnn(pack_padded_sequence(x, mask.sum(1), True, False))[0], True)[0]


@pytest.mark.parametrize("lengths", [(5, 5), (5, 2)])
@pytest.mark.parametrize("run", [lambda rnn, x, mask: rnn(x)[0], packed])
def test_a_reversal_by_each_samples_length_is_only_undone_by_another(lengths, run):
    def forward(self, x, mask):
        steps = self.before(run(self.rnn, by_length(x, mask), mask))
        return self.flipped(steps.flip(1)).sum() + self.seen(by_length(steps, mask)).sum()

    taps = {name: nn.Identity() for name in ("before", "flipped", "seen")}
    teacher = Net(forward, rnn=nn.GRU(4, 3, batch_first=True), **taps)
    student = Net(lambda s, x, mask: s.f(x), f=nn.Linear(4, 3))
    x, mask = torch.randn(2, 5, 4), torch.arange(5) < torch.tensor(lengths)[:, None]
    merged = copy.deepcopy(merge(teacher, student, (x, mask)))
    for name in ("before", "flipped"):
        with pytest.raises(AmbiguousAxes, match="moved by gather"):
            merged.add_loss(losses.MSE(), "output", name)
    merged.add_loss(losses.MSE(), "output", "seen")
    steps = by_length(run(teacher.rnn, by_length(x, mask), mask), mask)
    close(merged(x, mask).loss, mse(student.f(x), steps))
    assert merge(teacher, copy.deepcopy(teacher), (x, mask)).add_loss(mse, "before", "before")


def test_an_order_that_weights_choose_is_refused():
    def by_score(x):
        return x.gather(1, x[..., :1].argsort(1).expand_as(x))

    with pytest.raises(AmbiguousAxes, match="moved by gather"):
        attached(around_an_rnn(torch.clone, by_score), nn.Linear(4, 3), torch.randn(2, 5, 4))


@pytest.mark.parametrize("move", [torch.fliplr, lambda x: x.roll(1, 1)])
def test_two_outputs_of_one_shape_are_compared_as_they_are(move):
    teacher = Net(lambda s, x: move(s.f(x)), f=nn.Linear(4, 3))
    student, x = nn.Linear(4, 3), torch.randn(2, 5, 4)
    close(attached(teacher, student, x, "output")(x).loss, mse(student(x), teacher(x)))


def backward_loop(self, x):
    state, x = None, x[:, : x.shape[1]].chunk(2, 2)[0].repeat(1, 1, 2)
    for t in reversed(range(x.shape[1])):
        state = self.seen(x[:, t], state)
    return state


@pytest.mark.parametrize("length", [1, 2, 5])
def test_an_example_of_any_length_shows_the_direction(length):
    student, example, x = nn.Linear(4, 3), torch.randn(2, length, 4), torch.randn(2, 6, 4)
    teacher = around_an_rnn(torch.fliplr, torch.clone)
    steps = teacher.rnn(x.flip(1))[0].flip(1)
    close(attached(teacher, student, example)(x).loss, mse(student(x), steps))

    teacher, states = Net(backward_loop, seen=nn.GRUCell(4, 3)), [None]
    for frame in x[..., :2].repeat(1, 1, 2).flip(1).unbind(1):
        states.append(teacher.seen(frame, states[-1]))
    steps = torch.stack(states[:0:-1], 1)
    close(attached(teacher, student, example)(x).loss, mse(student(x), steps))
