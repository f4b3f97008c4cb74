"""Choosing layers, against a plain greedy search; and the counts that follow them."""

import copy
import io
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import distill
from distill.pruning import layer_search, layer_trials
from tests.pruning.by_hand import Wired
from tests.pruning.test_sequences import TEXT_MODELS, block

SCALES = 0.9, 0.05, 0.7, 0.1, 0.2, 1.2, 0.4


def greedy(model, stack, batches, count):
    """Really delete each layer in turn, and drop the one that changes the logits least."""

    def log_probabilities(kept):
        shallow = copy.deepcopy(model).eval()
        layers = shallow.get_submodule(stack)
        for position in sorted(set(range(len(layers))) - set(kept), reverse=True):
            del layers[position]
        outputs = [shallow(batch) for batch in batches]
        return torch.cat([getattr(x, "logits", x) for x in outputs]).log_softmax(-1)

    kept = list(range(len(model.get_submodule(stack))))
    whole = log_probabilities(kept)
    for _ in range(count):
        options = [[x for x in kept if x != position] for position in kept]
        kept = min(options, key=lambda x: (whole.exp() * (whole - log_probabilities(x))).sum())
    return kept


def plain(m, x):
    for layer in m.layers:
        x = layer(x)
    return x


def in_place(m, x):
    for layer in m.layers:
        x = layer(x).clamp_(-3, 3)
    return x


def stack_of(wiring):
    return Wired(wiring, layers=nn.ModuleList(map(block, SCALES)))


@pytest.fixture(params=["exact", "raced"])
def search(request, monkeypatch):
    if request.param == "raced":
        monkeypatch.setattr(layer_search, "_SMALL", 0)
        monkeypatch.setattr(layer_trials, "_CLASSES", 20)


@pytest.mark.parametrize("wiring", [plain, in_place])
def test_the_choice_is_that_of_a_plain_greedy_search(wiring, search):
    model, batches = stack_of(wiring), list(torch.rand(2, 256, 4))
    plan = distill.prune(model, batches[0], layers=0.45, batches=batches).plan
    assert plan.layers == {"layers": greedy(model, "layers", batches, 3)}


@pytest.mark.parametrize("holder", [dict, SimpleNamespace])
def test_logits_decide_wherever_they_stand_among_the_outputs(holder):
    """The first layer moves all classes alike: most in squared error, and not at all in KL."""
    layers = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(3))
    for layer, shift in zip(layers, ([5.0, 5.0], [0.5, 0.0], [0.0, 1.0]), strict=True):
        layer[0].load_state_dict({"weight": torch.eye(2), "bias": torch.tensor(shift)})

    def kept(key):
        model = Wired(lambda m, x: holder(features=x, **{key: plain(m, x)}), layers=layers)
        x = torch.rand(8, 2)
        return distill.prune(model, x, layers=0.3, batches=[x]).plan.layers["layers"]

    assert kept("logits") == [1, 2] and kept("last_hidden_state") == [0, 2]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_language_model_loses_the_layers_that_do_least(labelled, search):
    model = TEXT_MODELS["gpt2"](num_hidden_layers=5, initializer_range=0.2, use_cache=False)
    with torch.no_grad():
        for position, scale in ((1, 0.05), (3, 0.15)):
            for part in ("attn", "mlp"):
                model.transformer.h[position].get_submodule(part).c_proj.weight.mul_(scale)
    ids = list(torch.randint(1, 50, (2, 4, 32)))
    batches = [{"input_ids": x, "labels": x} if labelled else x for x in ids]
    plan = distill.prune(model, batches[0], layers=0.4, batches=batches).plan
    assert plan.layers["transformer.h"] == greedy(model, "transformer.h", ids, 2) == [0, 2, 4]


def test_layers_that_pass_tensors_on_the_side_all_run(search):
    def forward(m, x):
        shared = {}
        for layer in m.layers:
            x = layer(x, shared)
        return x

    def sharing(m, x, shared):
        y = m.layer(x).tanh()
        return x + m.scale * (y + shared.setdefault("first", y))

    layers = nn.ModuleList(Wired(sharing, layer=nn.Linear(4, 4), scale=x) for x in SCALES)
    model, batches = Wired(forward, layers=layers), list(torch.rand(2, 128, 4))
    plan = distill.prune(model, batches[0], layers=0.3, batches=batches).plan
    assert plan.layers == {"layers": greedy(model, "layers", batches, 2)}


def test_a_batch_whose_first_axis_is_time_is_not_split(search):
    def forward(m, x):
        return plain(m, x.cumsum(0) / 50)

    model, batches = stack_of(forward), list(torch.rand(2, 64, 4))
    plan = distill.prune(model, batches[0], layers=0.45, batches=batches).plan
    assert plan.layers == {"layers": greedy(model, "layers", batches, 3)}


def test_the_race_runs_a_small_part_of_the_layers(monkeypatch):
    monkeypatch.setattr(layer_search, "_SMALL", 0)
    model, batches, rows = stack_of(plain), list(torch.rand(2, 256, 4)), []
    for layer in model.layers:
        layer.layer.register_forward_hook(lambda _, __, y: rows.append(len(y)))
    distill.prune(model, batches[0][:2], layers=0.45, batches=batches)
    assert sum(rows) < (7 + 6 + 5) * 7 * 512 / 6


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("progress", [True, False])
def test_a_bar_shows_the_choice_unless_it_is_turned_off(progress, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    model, x = stack_of(plain), torch.randn(64, 4)
    distill.prune(model, x, layers=0.3, batches=[x], progress=progress)
    wishes = distill.Pruning(layers=0.3, batches=1)
    distill.Trainer(model, wishes, x, output_dir=tmp_path, progress=progress).prune()
    assert (terminal.getvalue().count("choosing layers:   0%") >= 2) == progress
    assert ("choosing layers" in terminal.getvalue()) == progress


@pytest.mark.parametrize(("counts", "expected"), [("first", 3), ("second", 2)])
def test_a_count_that_two_stacks_share_follows_the_one_that_uses_it(counts, expected):
    def forward(m, x):
        for name in ("first", "second"):
            stack = getattr(m, name)
            for index in range(m.config.num_layers if name == counts else len(stack)):
                x = stack[index](x)
            x = x.sin()
        return x

    stacks = {x: nn.ModuleList(block() for _ in range(3)) for x in ("first", "second")}
    model = Wired(forward, config=SimpleNamespace(num_layers=3), **stacks)
    student = distill.prune(model, torch.randn(2, 4), layers={"second": [0, 2]}).model
    assert student.config.num_layers == expected
