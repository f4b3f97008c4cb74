"""How much goes, which channels, what is frozen, and the check."""

import copy
import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import distill
from distill.errors import InputError, PruningMismatch, RecordingError
from distill.models import HRNet, ResNet
from distill.pruning import channel_groups, recalibrate
from distill.pruning.rules import indexing
from tests.by_hand import close
from tests.pruning.by_hand import Wired, count, exactly, masked, noise, stirred, unit


def mlp(*widths):
    layers = [x for a, b in pairwise(widths) for x in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model.eval()(x)
    return counter.get_total_flops()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(33, 300), st.floats(0.3, 0.95), st.sampled_from([None, 1, 4, 16]))
def test_widths_are_rounded_to_a_multiple_near_the_ratio(width, ratio, multiple):
    pruned = distill.prune(mlp(2, width, 2), torch.randn(1, 2), ratio, multiple=multiple)
    step, kept = multiple or (8 if width >= 64 else 4), pruned.model[0].out_features
    assert kept % step == 0 and (abs(kept - width * (1 - ratio)) < step or kept == step)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_a_budget_is_met_closely_by_the_real_counts(share):
    model, x = HRNet([32, 48, 64]), torch.randn(1, 3, 16, 16)
    pruned = distill.prune(model, x, flops=share, multiple=1)
    assert (
        share - 0.04 < flops(pruned.model, x) / flops(model, x) == pruned.shares["flops"] <= share
    )
    most = int(share * count(model))
    smaller = distill.prune(model, x, {"stem": 0}, parameters=most, multiple=1).model
    assert 0.93 * most < count(smaller) <= most and smaller.stem[0].out_channels == 32


def test_ratios_by_name_pattern_and_kind():
    model, x = ResNet(8, [16, 32, 64]), torch.randn(1, 3, 8, 8)
    ratios = {"*": 0.5, "residual": 0.25, "stages.2": 0, "stages.2.0.body.0": 0.75}
    pruned = distill.prune(model, x, ratios)
    widths = [stage[0].body[k].out_channels for stage in pruned.model.stages for k in (0, 3)]
    assert widths == [8, 12, 16, 24, 16, 64]
    assert "stages.1.0.body.3  residual  32 -> 24" in str(pruned)
    assert [x.name for x in channel_groups(model, x)] == [x.name for x in pruned.groups]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1}, "from 0 to below 1"),
        ({"ratio": 35}, "from 0 to below 1"),
        ({"ratio": "0.3"}, "from 0 to below 1"),
        ({"ratio": math.nan}, "from 0 to below 1"),
        ({"ratio": {"00": 0.5}}, "No group of channels matches '00'. Nearest: 0"),
        ({"ratio": {"heads": 0.5}}, "No group of channels matches 'heads'"),
        ({"ratio": 0.3, "flops": 0.5}, "one ratio or a budget"),
        ({"flops": 0}, "share to keep"),
        ({"flops": 0.001}, "cannot be met: the most that can go leaves"),
        ({"importance": "l1"}, "one of magnitude"),
        ({"importance": "taylor"}, "needs batches"),
        ({"recalibrate": True}, "needs batches"),
        ({"batches": []}, "at least one batch"),
        ({"batches": [{"y": 1}]}, "inputs that the example has"),
        ({"multiple": 0}, "whole number"),
        ({"batches": [torch.ones(1, 2)], "loss": lambda model, batch: 1.0}, "need a gradient"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        distill.prune(mlp(2, 16, 2), torch.randn(1, 2), **options)


def test_a_model_that_cannot_run_says_so():
    with pytest.raises(RecordingError, match="fails on the example inputs"):
        distill.prune(mlp(2, 16, 2), torch.randn(1, 3))
    with pytest.raises(InputError, match="no values yet"):
        distill.prune(nn.LazyLinear(3), torch.randn(1, 3))


def test_magnitude_is_the_sum_of_squares_on_both_sides():
    model = mlp(5, 12, 3)
    rows, columns = model[0].weight.square().sum(1), model[2].weight.square().sum(0)
    best = (rows / rows.mean() + columns / columns.mean()).topk(6).indices
    plan = distill.prune(model, torch.randn(1, 5), 0.5).plan
    assert plan.kept["0.weight"] == {0: sorted(best.tolist())}


def test_activations_and_taylor_scores_follow_their_definitions(device):
    model = mlp(5, 12, 3).to(device)
    batches = [[torch.randn(32, 5), torch.randint(3, (32,))] for _ in range(3)]

    def loss(model, batch):
        return functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))

    energy = taylor = 0
    for batch in batches:
        own = model[:2](batch[0].to(device)).square().sum(0)
        energy += own / own.mean()
        first, last = torch.autograd.grad(loss(model, batch), [model[0].weight, model[2].weight])
        taylor += (first * model[0].weight).square().sum(1) + (last * model[2].weight).square().sum(
            0
        )
    for scores, options in ((energy, {"importance": "activations"}), (taylor, {"loss": loss})):
        pruned = distill.prune(model, batches[0][0].to(device), 0.5, batches=batches, **options)
        assert pruned.plan.kept["0.bias"][0] == sorted(scores.topk(6).indices.tolist())


@pytest.mark.parametrize("importance", ["activations", "taylor"])
def test_scoring_finds_dead_channels_and_changes_nothing(importance, device):
    model = nn.Sequential(unit(3, 8), nn.Dropout(), nn.Conv2d(8, 2, 1)).to(device).train()
    with torch.no_grad():
        model[0][1].bias[::2], model[0][1].weight[::2] = -50, 2
    before, x = copy.deepcopy(model.state_dict()), torch.randn(8, 3, 4, 4, device=device)
    state = torch.get_rng_state()
    pruned = distill.prune(model, x, 0.5, importance=importance, batches=[x, x])
    assert pruned.plan.kept["2.weight"] == {1: [1, 3, 5, 7]}
    close(model.state_dict(), before)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert all(x.grad is None for x in (*model.parameters(), *pruned.model.parameters()))


def test_taylor_scores_of_an_lstm(device):
    parts = {"rnn": nn.LSTM(3, 8, 2), "head": nn.Linear(8, 2)}
    model = Wired(lambda m, x: m.head(m.rnn(x)[0]), **parts).to(device)
    with torch.no_grad():
        model.head.weight[:, :4] = model.rnn.weight_hh_l1[:, :4] = 0
    x = torch.randn(5, 2, 3, device=device)
    pruned = distill.prune(model, x, 0.5, batches=[x])
    assert pruned.plan.kept["head.weight"] == {1: [4, 5, 6, 7]}
    pruned.model.train()(x).sum().backward()


def test_recalibration_weighs_every_sample_alike():
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 4), nn.BatchNorm1d(4))
    batches = [torch.randn(size, 3) for size in (40, 10, 1)]
    student = distill.prune(model, batches[0], 0.5, batches=batches, recalibrate=True).model
    assert student.training and student[3].training and student[3].momentum == 0.1
    close(student[3].running_mean, student[2](student[0](torch.cat(batches[:2]))).mean(0).detach())
    assert not model[3].running_mean.any()
    recalibrate(student, batches[1:])
    close(student[3].running_var, student[2](student[0](batches[1])).var(0).detach())


@pytest.mark.parametrize(
    ("middle", "why"),
    [
        (lambda m, x: torch.fft.fft(x).real, "fft_fft at .*test_choices.py:\\d+ has no rule"),
        (lambda m, x: torch.from_numpy(x.detach().numpy()), "numpy at .* has no rule"),
        (lambda m, x: x.view(-1, 8), "view at .* has their number written into the code"),
        (lambda m, x: x.softmax(1), "softmax at .* works across them"),
        (lambda m, x: x / math.sqrt(x.shape[1]), "code at .* depends on their number"),
        (lambda m, x: x / x.size(1), "uses their number as a value"),
        (lambda m, x: x * x[:, 3, None], "picks among them"),
        (lambda m, x: x if len(x) < 9 else m.spare(x), "'1.spare' has weights that the example"),
        (lambda m, x: x * (1 / float(len(x[0]))), "Wired does not follow when they go"),
        (lambda m, x: x.reshape(len(x), len(x[0]) // 4, 4).flatten(1), "written into the code"),
    ],
)
def test_what_cannot_be_followed_is_frozen_and_reported(middle, why):
    spare = {"spare": nn.Linear(8, 8)} if "spare" in why else {}
    model = nn.Sequential(nn.Linear(3, 8), Wired(middle, **spare), *mlp(8, 8, 6, 2))
    with pytest.warns(UserWarning, match=f"Frozen in 0.*: .*{why}"):
        distill.prune(model, torch.randn(2, 3), 0.5)
    student = exactly(model, noise(2, 3), noise(11, 3), ratio=0.5, frozen="Frozen in 0").model
    assert (student[0].out_features, student[4].out_features) == (8, 3)


def test_a_further_example_reaches_the_other_branch():
    middle = Wired(lambda m, x: x if len(x) < 9 else m.spare(x), spare=nn.Linear(8, 8))
    model, more = nn.Sequential(nn.Linear(3, 8), middle, nn.Linear(8, 2)), noise(11, 3)
    student = exactly(model, noise(2, 3), more, ratio=0.5, more_inputs=[more]).model
    assert student[1].spare.weight.shape == (4, 4)


def joined(m, x):
    return m.head(m.last(torch.cat([m.a(x), m.b(x)], 1))) * 1e-30 + 1


def test_the_check_catches_right_shapes_with_wrong_columns(monkeypatch):
    """Even where the fault has faded from the output."""
    model = Wired(joined, a=unit(3, 8), b=unit(3, 8), last=unit(16, 8), head=unit(8, 2))

    def reversed_rule(t):
        indexing.concatenate(t)
        axes = t.axes(t.result)
        t.set_axes([axes[0], axes[1][::-1].copy(), *axes[2:]])

    monkeypatch.setitem(distill.pruning.rules._RULES, "cat", reversed_rule)
    monkeypatch.setattr(distill.pruning.pruner, "_MOST_REPAIRS", 0)
    with pytest.raises(PruningMismatch, match="in 'last.0': it gives other values"):
        distill.prune(stirred(model), noise(2, 3, 4, 4), 0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_student_trains_in_its_own_dtype_and_device(dtype, device):
    model, x = HRNet([8, 16]).to(device, dtype), torch.randn(4, 3, 8, 8).to(device, dtype)
    student = distill.prune(model, x).model
    student(x).square().sum().backward()
    assert all(x.grad.dtype == dtype and x.grad.any() for x in student.parameters())


class Graph:
    """Callable and iterable, as torch_geometric's `Data` is."""

    __slots__ = ("store", "x")

    def __init__(self, x, edges):
        self.x, self.store = x, {"edges": edges}

    def __call__(self):
        return iter(self.store.items())

    __iter__ = __call__


@pytest.mark.parametrize("importance", ["magnitude", "activations", "taylor"])
def test_an_object_is_an_input_like_any_other_and_stays_as_it_is(importance):
    def convolve(m, graph):
        graph.x = m.first(graph.x).relu()
        source, target = graph.store["edges"]
        return m.last(torch.zeros_like(graph.x).index_add(0, target, graph.x[source]))

    def graph():
        return Graph(x, edges)

    x, edges = noise(5, 3), torch.randint(5, (2, 9))
    model, example = stirred(Wired(convolve, first=nn.Linear(3, 8), last=nn.Linear(8, 2))), graph()
    pruned = distill.prune(model, example, 0.5, importance=importance, batches=example)
    assert example.x is x and pruned.model.last.in_features == 4
    close(pruned.model(graph()), masked(model, pruned.plan)(graph()))
