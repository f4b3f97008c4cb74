"""Each speed-up is taken where it should be, and equals the plain way."""

import copy
import math
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from distill import losses, merge, trees
from distill.errors import InputError, Unsupported
from distill.graph.speedups.selection import Thresholds
from distill.losses import chunked
from distill.models import ResNet
from tests.by_hand import close
from tests.pruning.by_hand import Wired
from tests.pruning.test_sequences import TEXT_MODELS, language_model

pytestmark = pytest.mark.usefixtures("speedups")


class Watch(TorchDispatchMode):
    """The kernels that run, and the shapes that they make."""

    def __enter__(self):
        self.kernels, self.shapes = Counter(), set()
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.kernels[func.overloadpacket.__name__] += 1
        self.shapes.update(tuple(x.shape) for x in trees.tensors_in(result) if not x.is_meta)
        return result


def both_ways(teacher, student, example, attach, call, steps=1, **options):
    """Asserts equal terms, gradients and outputs. Returns what each way ran in its last step."""
    outcomes, watches = [], []
    for settings_ in (
        {"optimize": ["loops", "heads", "fold", "share"], **options},
        {"optimize": False},
    ):
        torch.manual_seed(0)
        merged = merge(*copy.deepcopy((teacher, student)), example, **settings_)
        attach(merged)
        optimizer = torch.optim.SGD(merged.parameters(), 0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            with Watch() as watch:
                result = call(merged)
                result.loss.backward()
            optimizer.step()
        outputs = trees.tensors_in(getattr(result.output, "logits", result.output))
        assert all(type(x) is torch.Tensor for x in outputs)
        outcomes.append(
            (result.terms, result.counts, outputs, [x.grad for x in merged.parameters()])
        )
        watches.append(watch)
    close(*outcomes)
    return watches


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
    assert plain.kernels["embedding"] == 300 and fast.kernels["embedding"] <= 6
    assert device != "cpu" or fast.kernels["tanh_"] < plain.kernels["tanh_"] * 0.8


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


def test_batch_norm_is_folded_and_follows_the_weights(device):
    teacher, x = ResNet(8).to(device), torch.randn(2, 3, 8, 8, device=device)
    teacher(x)
    merged = merge(teacher, ResNet(8).to(device), x)
    names = ["teacher_stages.1", "teacher_stem.0"]
    for change in (int, lambda: teacher.stem[1].running_var.data.mul_(3)):
        change()
        with torch.no_grad():
            expected = teacher.eval().stages[:2](teacher.stem(x)), teacher.stem[0](x)
        found = merged.fetch(names, x)
        close(tuple(found.values()), expected)
        assert all(value.is_contiguous() for value in found.values())
        with Watch() as watch:
            merged.fetch(names, x)
        assert sum(n for name, n in watch.kernels.items() if "batch_norm" in name) == 1


def test_weights_are_cast_once_and_a_view_of_a_map_still_works():
    parts = {"layer": nn.Conv2d(3, 4, 3), "head": nn.Linear(16, 2)}
    teacher = Wired(lambda m, x: m.head(m.layer(x).view(len(x), -1)), **parts)
    x = torch.randn(2, 3, 4, 4)
    merged = merge(teacher, nn.Identity(), x)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        for _ in range(2):  # to record it under autocast, and to fold it
            merged.fetch("teacher_output", x)
        with Watch() as watch:
            found = merged.fetch("teacher_output", x)["teacher_output"]
        close(found, teacher(x))
    assert watch.kernels["_to_copy"] == 1 and not any(block.live for block in merged.blocks[1:])


def test_a_shared_frozen_backbone_runs_once():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).requires_grad_(False)
    models = [
        nn.Sequential(backbone, nn.ReLU(True), nn.Flatten(), nn.Linear(16, 2)) for _ in range(2)
    ]
    x = torch.randn(2, 3, 4, 4)
    for is_eval in (True, False):
        backbone.train(not is_eval)
        fast, _ = both_ways(
            *models,
            x,
            lambda merged: merged.add_loss(losses.KD(), "output", "output"),
            lambda m: m(x),
            2,
        )
        assert fast.kernels["convolution"] == (1 if is_eval else 2)


def test_compiled_blocks_with_taps_between_them():
    x = torch.randn(4, 3, 8, 8)
    teacher, student = ResNet(8, [4, 4, 4]), ResNet(8, [4, 4, 4])
    outcomes = []
    for compiles in (True, False):
        merged = merge(teacher, copy.deepcopy(student), x, compile=compiles)
        merged.add_loss(losses.MSE(), "stages.0", "stages.0")
        merged.add_loss(losses.MSE(), "stages.1.0.body.0", "stages.1.0.body.0")
        merged.add_loss(losses.KD(), "output", "output")
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        with torch.compiler.set_stance(force_backend="aot_eager"):
            result = merged(x)
        result.loss.backward()
        assert bool(torch._dynamo.utils.counters["stats"]["unique_graphs"]) == compiles
        outcomes.append((result.terms, [x.grad for x in merged.parameters()], merged.state_dict()))
        assert not any("forward" in vars(module) for module in merged.modules())
    close(*outcomes)
    with pytest.raises(InputError, match="or some of"):
        merge(teacher, student, x, optimize=["fast"])


@pytest.mark.usefixtures("small_chunks")
def test_a_new_length_does_not_make_the_teachers_logits_whole():
    merged = merge(plain(8), plain(6), torch.randint(37, (2, 3)))
    merged.add_loss(losses.KD(), "output", "output")
    with Watch() as watch:
        merged(torch.randint(37, (3, 7))).loss.backward()
    assert not {(3, 7, 37), (21, 37)} & watch.shapes


def overwriting(m, x):
    return m.layers(x.mul_(2))


@pytest.mark.parametrize("optimize", ["overlap", "graphs", "all"])
def test_a_side_stream_and_a_cuda_graph_follow_inputs_and_weights(optimize, device, monkeypatch):
    monkeypatch.setattr(Thresholds, "capturing", math.inf)
    teacher, student = (Wired(overwriting, layers=ResNet(n)).to(device) for n in (14, 8))
    merged = merge(teacher, student, torch.randn(4, 3, 8, 8, device=device), optimize=optimize)
    merged.add_loss(losses.MSE(), "output", "output")
    for step in range(8):
        if step == 3:
            teacher.layers.head.bias.data += 1
        if step == 5:
            teacher.layers.head.weight.data = torch.randn_like(teacher.layers.head.weight)
        x = torch.randn(4, 3, 8, 8, device=device)
        theirs, ours = copy.deepcopy(teacher).eval(), copy.deepcopy(student)
        close(merged(x.clone()).loss, functional.mse_loss(ours(x.clone()), theirs(x.clone())))
    if device == "cuda" and optimize == "graphs":
        with Watch() as watch:
            merged.fetch("teacher_output", x), watch.kernels.clear()
            merged.fetch("teacher_output", x)
        assert not watch.kernels["convolution"]
