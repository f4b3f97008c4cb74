"""A large head is computed with its losses, never whole, and equals the plain way."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import losses, merge
from distill.errors import Unsupported
from distill.graph import Thresholds
from distill.losses import chunked
from tests.by_hand import close
from tests.merged.both_ways import Watch, both_ways
from tests.pruning.by_hand import Wired
from tests.pruning.test_sequences import TEXT_MODELS, language_model

pytestmark = pytest.mark.usefixtures("speedups")


def capped(m, ids):
    hidden = m.mix(m.embed(ids))
    return torch.tanh(hidden @ m.embed.weight.T / m.cap) * m.cap


def tied(width, classes=37):
    return Wired(capped, embed=nn.Embedding(classes, width), mix=nn.Linear(width, width), cap=3.0)


def plain(width, classes=37):
    return nn.Sequential(nn.Embedding(37, width), nn.Linear(width, classes))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_PRODUCT", {"cpu": 200, "cuda": 200})
    monkeypatch.setattr(chunked, "_CACHED", 80)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("models", [(tied, tied), (plain, tied), (lambda n: plain(n, 40), plain)])
def test_heads_are_computed_with_their_losses_and_never_whole(models, balance, device):
    ids = torch.randint(37, (3, 7), device=device)
    labels = ids.masked_fill(torch.rand(3, 7, device=device) < 0.4, -100)

    def attach(merged):
        options = {"mask": "labels:next", "balance": balance}
        merged.add_loss(losses.KD(2.0), "output", "output", weight=0.5, **options)
        merged.add_loss(losses.KD(1.0, reverse=True), "output", "output", **options)
        merged.add_loss(losses.JSD(0.3), "output", "output", mask="kept", weight=2)
        merged.add_loss(losses.CrossEntropy(0.1, shift=1), "output", target="labels", mask="kept")

    def call(merged):
        return merged(ids, labels=labels, kept=ids > 5)

    teacher, student = models[0](8).to(device), models[1](6).to(device)
    fast, slow = both_ways(teacher, student, ids, attach, call, steps=12)
    assert (3, 7, 37) in slow.shapes
    assert not {(3, 7, 37), (21, 37), (3, 7, 40), (21, 40)} & fast.shapes
    assert fast.kernels["addmm_"] == -(
        -int((ids > 5).logical_or(functional.pad(labels[:, 1:] >= 0, (0, 1))).sum()) // 5
    )


def test_the_next_token_is_shifted_once_and_a_prompt_does_not_count():
    teacher, student, ids = plain(8), plain(6), torch.randint(37, (2, 6))
    labels = ids.masked_fill(torch.arange(6) < torch.tensor([[2], [4]]), -100)
    merged = merge(teacher, student, ids)
    merged.add_default_losses("labels", task="language_model")
    terms = merged(ids, labels=labels).terms
    ours, theirs = (torch.cat([x(ids)[0, 1:5], x(ids)[1, 3:5]]) for x in (student, teacher))
    close(terms["task"], functional.cross_entropy(ours, labels[labels >= 0]))
    expected = functional.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean")
    close(terms["logits"], expected)


def test_terms_that_are_weighted_anew_after_the_call_get_the_right_gradients():
    ids = torch.randint(37, (3, 7))

    def attach(merged):
        merged.add_loss(losses.KD(), "output", "output")
        merged.add_loss(losses.CrossEntropy(), "output", target="labels")

    def call(merged):
        result = merged(ids, labels=ids)
        result.terms["KD"].backward(retain_graph=True)
        result.loss = result.share({"KD": 100, "CrossEntropy": 3}) + result.output.square().mean()
        return result

    both_ways(plain(8), plain(6), ids, attach, call)


@pytest.mark.parametrize(
    "make",
    [
        TEXT_MODELS["gpt2"],
        lambda: language_model("Gemma2", intermediate_size=8, head_dim=8, num_key_value_heads=3),
    ],
)
def test_a_hugging_face_models_own_loss_joins_the_pass(make):
    ids = torch.randint(1, 50, (2, 7))
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids < 20, -100)}

    def attach(merged):
        merged.add_default_losses("labels", task="language_model")

    fast, slow = both_ways(make(), make(), {"input_ids": ids}, attach, lambda m: m(**batch), 2)
    assert (2, 7, 50) in slow.shapes and not {(2, 7, 50), (14, 50)} & fast.shapes


def test_a_transducers_lattice_and_a_loss_that_needs_it_whole():
    def join(m, x):
        return m.head(torch.tanh(m.first(x)[:, :, None] + m.second(x[:, :3])[:, None]))

    def joiner(n):
        return Wired(join, first=nn.Linear(2, n), second=nn.Linear(2, n), head=nn.Linear(n, 11))

    x, keep = torch.randn(2, 5, 2), torch.rand(2, 5, 3) < 0.6
    for loss, is_whole in ((losses.KD(axis=-1), False), (losses.MSE(axis=-1), True)):
        fast, _ = both_ways(
            joiner(6),
            joiner(4),
            x,
            lambda merged, loss=loss: merged.add_loss(loss, "output", "output", mask="keep"),
            lambda merged: merged(x, keep=keep),
        )
        assert ((2, 5, 3, 11) in fast.shapes) == is_whole


def test_a_wholly_masked_batch_and_autocast():
    teacher, student, ids = plain(8), plain(6), torch.randint(37, (3, 7))
    results = []
    for optimize in (True, False):
        merged = merge(teacher, student, ids, optimize=optimize)
        merged.add_loss(losses.KD(), "output", "output", mask="keep")
        loss = merged(ids, keep=ids < 0).loss
        assert loss == 0 and not torch.autograd.grad(loss, student[1].weight)[0].any()
        with torch.autocast("cpu", torch.bfloat16):
            result = merged(ids, keep=ids > 3)
        results.append(
            (result.loss, result.output, torch.autograd.grad(result.loss, student[1].weight))
        )
    close(*results, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("way", ["copied", "stored", "compiled"])
def test_a_teachers_head_follows_the_arguments_of_each_call(way):
    def tempered(m, ids, temperature):
        logits = m.layers(ids) / temperature
        return logits if temperature > 1 else logits[..., list(range(36, -1, -1))]

    teacher, student = Wired(tempered, layers=plain(8)), Wired(tempered, layers=plain(6))
    ids = torch.randint(37, (3, 7))
    merged = merge(teacher, student, (ids, 2.0), optimize=["heads"], compile=way == "compiled")
    merged.add_loss(losses.KD(1.0), "output", "output")
    if way == "stored":
        merged.store_teachers()
    for temperature in (2.0, 3.0, 1.0) * 4:
        logs = (x(ids, temperature).log_softmax(-1) for x in (student, teacher))
        expected = functional.kl_div(*logs, log_target=True, reduction="sum") / ids.numel()
        close(merged(ids, temperature).loss, expected)
    assert way != "stored" or merged.stores["teacher_"].hits >= 27


def test_a_fused_head_has_the_true_second_derivative():
    ids, outcomes = torch.randint(37, (3, 7)), []
    teacher, student = tied(8).double(), tied(6).double()
    for optimize in (True, False):
        merged = merge(teacher, student, ids, optimize=optimize)
        merged.add_loss(losses.KD(), "output", "output", mask="keep")
        merged.add_loss(losses.CrossEntropy(), "output", target="labels")
        loss = merged(ids, keep=ids > 9, labels=ids).loss
        slopes = torch.autograd.grad(loss, student.parameters(), create_graph=True)
        outcomes.append(
            torch.autograd.grad(sum(x.square().sum() for x in slopes), student.parameters())
        )
        assert ("in chunks" in str(merged)) == optimize
    close(*outcomes, rtol=1e-9, atol=1e-12)


def test_asking_for_the_gradient_of_fused_logits_is_refused():
    ids = torch.randint(37, (3, 7))
    merged = merge(plain(8), plain(6), ids)
    merged.add_loss(losses.KD(), "output", "output")
    result = merged(ids)
    result.output.retain_grad()
    with pytest.raises(Unsupported, match="optimize=False"):
        result.loss.backward()


@pytest.mark.usefixtures("small_chunks")
def test_a_new_length_does_not_make_the_teachers_logits_whole(monkeypatch):
    monkeypatch.setattr(Thresholds, "repeats", 2)
    merged = merge(plain(8), plain(6), torch.randint(37, (2, 3)))
    merged.add_loss(losses.KD(), "output", "output")
    with Watch() as watch:
        merged(torch.randint(37, (3, 7))).loss.backward()
    assert not {(3, 7, 37), (21, 37)} & watch.shapes
