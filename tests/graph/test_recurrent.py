"""Stock LSTM, GRU and RNN."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from distill import losses, merge
from tests.by_hand import assert_trains_like_by_hand, close, is_copied
from tests.models import sequences

KINDS = [
    (nn.LSTM, {}),
    (nn.LSTM, {"bidirectional": True, "proj_size": 3, "dropout": 0.3}),
    (nn.LSTM, {"batch_first": False, "dropout": 0.3}),
    (nn.GRU, {"bidirectional": True, "bias": False}),
    (nn.RNN, {"nonlinearity": "relu", "dropout": 0.3}),
]
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Stock(nn.Module):
    def __init__(self, kind, width, options):
        super().__init__()
        self.rnn = kind(4, width, num_layers=3, **{"batch_first": True, **options})
        self.head = nn.Linear((self.rnn.proj_size or width) * (1 + self.rnn.bidirectional), 3)

    def forward(self, x, lengths=None):
        if lengths is not None:
            packed = pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
            return self.head(pad_packed_sequence(self.rnn(packed)[0], True)[0])
        if self.rnn.batch_first:
            return self.head(self.rnn(x)[0])
        return self.head(self.rnn(x.transpose(0, 1))[0].transpose(0, 1))


def batches(packed):
    xs = sequences((3, 5), (3, 5), (1, 1), (4, 17))
    lengths = ([2, 5, 3], [5, 1, 1], [1], [9, 17, 1, 12])
    return [(x, torch.tensor(n)) for x, n in zip(xs, lengths, strict=True)] if packed else xs


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_equal_at_any_batch_and_length(device, kind, options, packed):
    teacher, student = Stock(kind, 8, options), Stock(kind, 6, options)
    last = "rnn[1][0]" if kind is nn.LSTM else "rnn[1]"
    pairs = [("output", "output"), (last, last)]
    merged = assert_trains_like_by_hand(teacher, student, batches(packed), pairs, device)
    assert is_copied(merged)
    assert [block.kind for block in merged.blocks] == ["main", "loop"] * 2


def first_layers(rnn, count, x, lengths):
    """The first `count` layers of `rnn` as a module of their own, run on `x`."""
    short = copy.deepcopy(rnn)
    names = [name for name in rnn._flat_weights_names if int(name.split("_l")[1][0]) < count]
    short.num_layers, short.batch_first, short._flat_weights_names = count, True, names
    short._init_flat_weights()
    if lengths is None:
        return short(x)[0]
    packed = pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    return pad_packed_sequence(short(packed)[0], True)[0]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_inner_layers(kind, options, packed):
    model = Stock(kind, 8, options).eval()
    inputs = [batch if packed else (batch, None) for batch in batches(packed)]
    merged = merge(model, model, inputs[0])
    for x, lengths in inputs:
        for index in range(3):
            names = [f"rnn/layer{index}", f"teacher_rnn/layer{index}"]
            expected = first_layers(model.rnn, index + 1, x, lengths)
            close(list(merged.fetch(names, x, lengths).values()), [expected] * 2)
    assert merged.variables["rnn/layer0"].shape[:2] == (3, 5)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_opening_the_layers_changes_no_gradient_and_no_dropout(kind, options, packed):
    student = Stock(kind, 6, options)
    batch = batches(packed)[0] if packed else (batches(packed)[0],)
    merged = merge(Stock(kind, 8, options), student, batch)
    merged.add_loss(losses.MSE(), "rnn/layer0", "rnn/layer1")
    outcomes = []
    for program in (student, lambda *batch: merged(*batch).output):
        torch.manual_seed(1)
        output = program(*batch)
        outcomes.append([output, torch.autograd.grad(output.square().sum(), student.parameters())])
    close(*outcomes)
    merged(*batch).loss.backward()
    assert student.rnn.weight_ih_l0.grad.any() and student.rnn.weight_ih_l1.grad is None


def test_a_loss_on_packed_steps_counts_only_real_ones():
    teacher, student = Stock(nn.GRU, 6, {}), Stock(nn.GRU, 6, {})
    x, lengths = batches(packed=True)[0]
    merged = merge(teacher, student, (x, lengths))
    merged.add_loss(losses.MSE(), "rnn[0]", "rnn[0]")
    packed = pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    expected = (student.rnn(packed)[0].data - teacher.rnn(packed)[0].data).square().mean()
    close(merged(x, lengths).loss, expected)


def test_a_bare_lstm_with_a_packed_input():
    teacher, student = nn.LSTM(4, 8, 2), nn.LSTM(4, 5)
    packed = pack_padded_sequence(torch.randn(5, 3, 4), torch.tensor([5, 3, 2]))
    merged = merge(teacher, student, packed)
    term = merged.add_loss(losses.MSE(), "output[0]", "output[0]")
    expected = (term.adapter.projection(student(packed)[0].data) - teacher(packed)[0].data).square()
    close(merged(packed).loss, expected.mean())
