"""Ops and models that few architectures have. Each is pruned exactly, frozen or refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import distill
from distill.errors import InputError, Unsupported
from distill.pruning.scratch import reinitialise
from tests.pruning.by_hand import Wired, exactly, noise


def around(middle, width=16):
    """Two hidden layers, with `middle` after the first. The second can always shrink."""
    return nn.Sequential(nn.Linear(3, 16), middle, nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 2))


def halves_multiplied(m, x):
    first, second = x.tensor_split([m.width], -1)
    return first * second


def heads_scaled(m, x):
    heads = x.unflatten(-1, (m.heads, 2))
    return (heads * heads[..., :1].sigmoid()).reshape_as(x)


def causally_mixed(m, x):
    return torch.einsum("...ab,...bc", (x @ x.mT).tril(), x)


def gated_by_position(m, x):
    return x * x.argmax(1).unsqueeze(1)


@pytest.mark.parametrize(
    ("wiring", "width"),
    [(halves_multiplied, 8), (heads_scaled, 16), (causally_mixed, 16), (gated_by_position, 16)],
)
def test_channels_are_followed(wiring, width):
    model = around(Wired(wiring, width=8, heads=8), width)
    pruned = exactly(model, noise(2, 5, 3), noise(3, 4, 3), ratio=0.5)
    assert pruned.model[2].in_features == width // 2


@pytest.mark.parametrize(
    ("wiring", "width", "reason"),
    [
        (lambda m, x: x.reshape(2, -1, 5).reshape(2, 5, -1), 16, "mixes them with other axes"),
        (lambda m, x: x.view(torch.int64).view(torch.float64), 16, "has no rule"),
        (lambda m, x: x.unfold(-1, 2, 2).sum(-1), 8, "has no rule"),
        (lambda m, x: x.tensor_split(3, -1)[0], 6, "has no rule"),
        (lambda m, x: x[..., : torch.tensor(4)], 4, "has no rule"),
        (lambda m, x: x[True][0], 16, "has no rule"),
        (lambda m, x: x.repeat_interleave(torch.full([16], 2), -1), 32, "has no rule"),
    ],
)
def test_channels_that_no_rule_follows_stay(wiring, width, reason):
    pruned = exactly(around(Wired(wiring), width), noise(2, 5, 3), ratio=0.5, frozen=reason)
    assert (pruned.model[0].out_features, pruned.model[2].out_features) == (16, 4)


def test_heads_stay_where_their_weights_are_used():
    def attend(m, x):
        mixed, weights = m.attention(x, x, x)
        return mixed + weights @ x

    attention = nn.MultiheadAttention(16, 4, batch_first=True)
    model = around(Wired(attend, attention=attention))
    pruned = exactly(model, noise(2, 5, 3), ratio=0.5, frozen="its weights are used")
    assert pruned.model[1].attention.num_heads == 4


def test_an_unused_matrix_keeps_the_channels_that_it_may_read():
    def with_spare(m, x):
        return x @ m.spare if len(x) > 2 else x.relu()

    model = around(Wired(with_spare, spare=nn.Parameter(noise(16, 16))))
    exactly(model, noise(2, 3), noise(3, 3), ratio=0.5, frozen="the example does not use")


def test_a_standardised_weight_is_standardised_over_what_is_kept():
    def standardised(m, x):
        weight = functional.batch_norm(m.weight.unsqueeze(0), None, None, training=True)
        return functional.linear(x, weight.view_as(m.weight))

    model = around(Wired(standardised, weight=nn.Parameter(torch.randn(16, 16))))
    student = distill.prune(model, torch.randn(2, 3), 0.5).model
    assert student[1].weight.shape == (8, 8) and student(torch.randn(4, 3)).shape == (4, 2)


def test_code_that_fails_at_another_width_freezes_its_channels():
    def with_hidden_width(m, x):
        if str(x.shape[-1]) != "16":  # no size can be traced through text
            raise ValueError("16 channels, please")
        return x.relu()

    model = around(Wired(with_hidden_width))
    exactly(model, noise(2, 3), ratio=0.5, frozen="it fails with ValueError: 16 channels")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_refuses_float64_is_still_checked(dtype):
    def by_width(m, x):
        assert x.dtype != torch.float64
        return x * float(str(x.shape[-1]))

    model, x = around(Wired(by_width)).to(dtype), torch.randn(2, 3, dtype=dtype)
    with pytest.warns(UserWarning, match="does not follow when they go: it gives other values"):
        student = distill.prune(model, x, 0.5).model
    assert (student[0].out_features, student[2].out_features) == (16, 4)


def test_a_budget_that_the_named_ratios_meet_takes_nothing_more():
    pruned = distill.prune(around(nn.ReLU()), torch.randn(2, 3), {"0": 0.5}, flops=0.9)
    assert (pruned.model[0].out_features, pruned.model[2].out_features) == (8, 8)


def test_new_weights_for_parameters_that_no_module_resets():
    model = Wired(None, bias=nn.Parameter(torch.ones(3)), gain=nn.Parameter(torch.arange(3.0)))
    reinitialise(model)
    assert model.bias.tolist() == [0, 0, 0] and model.gain.tolist() == [1, 1, 1]


def test_what_cannot_be_pruned_or_scored_is_refused():
    model, x = around(nn.ReLU()), torch.randn(2, 3)
    with pytest.raises(InputError, match=r"must be an nn\.Module, not a function"):
        distill.prune(lambda x: x, x)
    with pytest.raises(Unsupported, match="TorchScript"):
        distill.prune(torch.jit.script(model), x)
    with pytest.raises(InputError, match="loss is a function"):
        distill.prune(model, x, batches=[x], loss="mse")
    with pytest.raises(InputError, match="more_inputs is a list"):
        distill.prune(model, x, more_inputs=x)
    with pytest.raises(InputError, match="gives nan for the whole model"):
        distill.sensitivity(model, x, lambda _: torch.nan)
    with pytest.raises(InputError, match="Give a budget"):
        distill.sensitivity(model, x, lambda _: 1.0, progress=False).prune()
