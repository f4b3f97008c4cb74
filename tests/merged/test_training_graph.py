"""The training graph against autograd, the optimisers, the FLOP counter and the profiler."""

import copy
import json
import operator
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import distill
from distill import losses, merge
from distill.errors import GuardFailed, InputError, Unsupported
from distill.models import ResNet, RowRNN
from experiments.benchmarks.measuring import peak_bytes
from tests.by_hand import close
from tests.pruning.by_hand import Wired
from tests.pruning.test_sequences import TEXT_MODELS

OPTIMIZERS = {
    "sgd": lambda x: torch.optim.SGD(x, 0.01, momentum=0.9, weight_decay=0.01, nesterov=True),
    "adamw": lambda x: torch.optim.AdamW(x, 0.001, weight_decay=0.1),
    "adam": lambda x: torch.optim.Adam(x, 0.001, weight_decay=0.1),
}


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def fanned_out(m, x):
    x = m.first(x)
    total = torch.tensor([1.0], dtype=x.dtype, device=x.device).add_(x.mean())
    return m.head(
        x * x.sigmoid() + functional.dropout(m.again(m.again(x))) + Tripled.apply(x) + total
    )


def five_users():
    layers = {"first": nn.Linear(3, 8), "again": nn.Linear(8, 8), "head": nn.Linear(8, 2)}
    return Wired(fanned_out, idle=nn.Linear(2, 2), **layers), lambda: torch.randn(4, 3)


def resnet18():
    return pytest.importorskip("torchvision").models.resnet18(), lambda: torch.randn(4, 3, 64, 64)


def bert():
    return TEXT_MODELS["bert"](), lambda: torch.randint(1, 50, (4, 9))


def cell_loop():
    return RowRNN([4], [8, 8]), lambda: torch.rand(4, 1, 8, 8)


def stock_lstm():
    model = Wired(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(3, 4, 2, batch_first=True))
    return model, lambda: torch.randn(4, 5, 3)


def entropy(output, target):
    return functional.cross_entropy(getattr(output, "logits", output), target)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("case", [five_users, resnet18, bert, cell_loop, stock_lstm])
def test_three_steps_equal_autograd_and_the_optimiser(case, kind, device):
    model, batch = case()
    plain = copy.deepcopy(model.to(device, torch.float64))
    batches = [(batch().to(device), torch.randint(2, (4,), device=device)) for _ in range(4)]
    batches = [(x.double() if x.is_floating_point() else x, y) for x, y in batches]
    state, optimizer = torch.get_rng_state(), OPTIMIZERS[kind](plain.parameters())
    x, y = batches.pop()
    graph = distill.training_graph(
        model, entropy, x, target=y, optimizer=OPTIMIZERS[kind](model.parameters())
    )
    assert torch.equal(state, torch.get_rng_state()) and all(
        x.grad is None for x in model.parameters()
    )
    close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for seed, (x, y) in enumerate(batches):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        (loss := entropy(plain(x), y)).backward()
        optimizer.step()
        torch.manual_seed(seed)
        close(graph.run(x, target=y), loss.detach())
    close(model.state_dict(), plain.state_dict())
    assert graph.unreached == [name for name, x in plain.named_parameters() if x.grad is None]


@pytest.mark.parametrize("case", [five_users, resnet18, bert, cell_loop])
def test_flops_and_peak_memory_are_those_of_a_real_step(case, device):
    model, batch = case()
    x = batch().to(device)
    x = x.repeat(8, *[1] * (x.ndim - 1))
    y, optimizer = (
        torch.zeros(len(x), dtype=torch.long, device=device),
        torch.optim.SGD(model.to(device).parameters()),
    )
    graph = distill.training_graph(model, entropy, x, target=y)

    def step():
        entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    with FlopCounterMode(display=False) as counter:
        step()
    assert graph.flops == counter.get_total_flops() > 0
    used = [x for name, x in model.state_dict().items() if not name.startswith("idle")]
    measured = peak_bytes(step, x.device) + sum(each.nbytes for each in (*used, x, y))
    assert graph.peak_bytes == pytest.approx(measured, rel=0.2)


def test_each_op_has_its_phase_and_origin():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 6, 1), nn.Flatten(), nn.Linear(24, 5)
    )
    graph = distill.training_graph(model, torch.sum, torch.randn(2, 3, 4, 4), optimizer="adamw")
    found = {(op.origin, op.phase): op.flops for op in graph.ops if op.flops}
    each = {"0": 2 * 2 * 16 * 27, "2": 2 * 2 * 24 * 4, "4": 2 * 2 * 24 * 5}
    phases = ("forward", "backward", "weight_gradient")
    assert found == {
        (x, y): n for x, n in each.items() for y in phases if (x, y) != ("0", "backward")
    }
    assert {op.phase for op in graph.ops if op.origin == "1"} == set(phases)
    assert {op.origin for op in graph.ops if op.phase == "update"} == set(
        dict(model.named_parameters())
    )
    first = graph.ops[0]
    assert [x.shape for x in first.inputs + first.outputs] == [
        (2, 3, 4, 4),
        (4, 3, 3, 3),
        (4,),
        (2, 4, 2, 2),
    ]
    assert first.bytes == 4 * (96 + 108 + 4 + 32) and first.inputs[1].name == "0.weight"


def test_a_merged_programs_graph_trains_the_student_and_its_adapters(speedups):
    teacher, x, y = ResNet(8), torch.randn(3, 4, 3, 8, 8).double(), torch.randint(10, (4,))
    merged = merge(teacher.double(), ResNet(8, [4, 8, 8]).double(), x[0])
    merged.add_loss(losses.MSE(), "stages.1", "stages.1")
    merged.add_loss(losses.CrossEntropy(), "output", target="labels", weight=0.5)
    plain, frozen = copy.deepcopy(merged), copy.deepcopy(teacher.state_dict())
    optimizer = torch.optim.AdamW(plain.parameters())
    merged(x[0], labels=y), plain(x[0], labels=y)
    graph = merged.training_graph(x[0], labels=y, optimizer="adamw")
    for batch in x:
        optimizer.zero_grad()
        (loss := plain(batch, labels=y).loss).backward()
        optimizer.step()
        close(graph.run(batch, labels=y), loss.detach())
    close(merged.state_dict(), plain.state_dict())
    close(teacher.state_dict(), frozen)
    assert {phase for model, phase in graph.costs() if model == "teacher"} == {"forward"}
    assert not any(op.origin.startswith("teacher_stages.2") for op in graph.ops)
    assert graph.costs()["losses", "weight_gradient"]["flops"] and "peak memory" in str(graph)


def test_the_json_is_enough_to_run_the_step(tmp_path):
    model, x = ResNet(8, [4, 4, 4]), torch.randn(2, 3, 4, 4)
    graph = distill.training_graph(model, lambda y: y.square().mean(), x)
    graph.save(tmp_path / "graph.json")
    saved, weights = (
        json.loads((tmp_path / "graph.json").read_text()),
        copy.deepcopy(model.state_dict()),
    )
    assert (saved["format"], saved["version"]) == ("distill.training_graph", 1)
    values = {each["index"]: weights.get(each["name"], x) for each in saved["tensors"]}

    def argument(given):
        if isinstance(given, dict):
            ((kind, text),) = given.items()
            return (
                values[text]
                if kind == "tensor"
                else text
                if kind == "device"
                else getattr(torch, text)
            )
        return list(map(argument, given)) if isinstance(given, list) else given

    for op in saved["ops"]:
        keywords = {key: argument(x) for key, x in op["kwargs"].items()}
        result = operator.attrgetter(op["name"])(torch.ops)(*argument(op["args"]), **keywords)
        results = [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]
        values.update(zip(op["outputs"], results, strict=True))
    close(values[saved["loss"]], graph.run(x))
    close(weights, model.state_dict())


def test_another_path_or_shape_is_refused_and_changes_nothing():
    parts = {"norm": nn.BatchNorm1d(2), "layer": nn.Linear(2, 2)}
    for read in (lambda x: x.sum() > 0, lambda x: x.sign().tolist()[0][0] > 0):
        model = Wired(lambda m, x, read=read: m.layer(m.norm(x)) * (1 if read(x) else -1), **parts)
        x = torch.rand(3, 2)
        graph, before = (
            distill.training_graph(model, torch.sum, x),
            copy.deepcopy(model.state_dict()),
        )
        for other in (-x, x[:2]):
            with pytest.raises(GuardFailed):
                graph.run(other)
        close(model.state_dict(), before)
    model = Wired(lambda m, x, n: m.rnn(pack_padded_sequence(x, n))[1], rnn=nn.GRU(2, 2))
    graph = distill.training_graph(
        model, torch.sum, x := torch.randn(4, 2, 2), torch.tensor([4, 2])
    )
    with pytest.raises(GuardFailed):
        graph.run(x, torch.tensor([3, 3]))


def test_what_no_graph_can_stand_for():
    x, layer = torch.randn(2, 2), nn.Linear(2, 2)
    with pytest.raises(Unsupported, match="Python random numbers"):
        distill.training_graph(
            Wired(lambda m, x: m.layer(x) * random.random(), layer=layer), torch.sum, x
        )
    with pytest.raises(Unsupported, match="without RMSprop"):
        distill.training_graph(
            layer, torch.sum, x, optimizer=torch.optim.RMSprop(layer.parameters())
        )
    with pytest.raises(InputError, match="one number"):
        distill.training_graph(layer, torch.abs, x)
    with pytest.raises(InputError, match="needs a loss"):
        merge(layer, layer, x).training_graph(x)


def flops_by_phase(model, *inputs):
    costs = distill.training_graph(model, torch.sum, *inputs).costs()
    phases = "forward", "backward", "weight_gradient"
    return [costs["model", phase]["flops"] for phase in phases]


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_each_gradient_of_a_grouped_convolution_costs_its_forward_pass(kind, groups):
    layer = kind(4, 8, 3, 2, groups=groups)
    positions = 2 * 2 if kind is nn.Conv2d else 5 * 5
    each_pass = 2 * 3 * positions * 4 * 8 * 9 // groups
    model = nn.Sequential(nn.PReLU(), layer)
    assert flops_by_phase(model, torch.randn(3, 4, 5, 5)) == [each_pass] * 3


def test_fused_attention_costs_what_its_products_do():
    def attend(m, x):
        y = m.gain(x)
        return functional.scaled_dot_product_attention(y, y, y) if m.fused else y @ y.mT @ y

    x = torch.randn(2, 3, 5, 8)
    fused, plain = (
        flops_by_phase(Wired(attend, gain=nn.PReLU(), fused=way), x) for way in (True, False)
    )
    assert fused[0] == plain[0] > 0
    assert fused[1] == plain[1] + plain[0] // 2  # it computes the scores again


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_graph_follows_a_scheduler_an_attribute_and_the_optimisers_own_steps(kind):
    model = Wired(lambda m, x: m.layer(x) * m.gain, layer=nn.Linear(3, 2), gain=1.0).double()
    models, x = (model, copy.deepcopy(model)), torch.randn(4, 3).double()
    optimizers = [OPTIMIZERS[kind](variant.parameters()) for variant in models]
    graph = distill.training_graph(model, torch.linalg.norm, x, optimizer=optimizers[0])
    for step in range(6):
        for variant, optimizer in zip(models, optimizers, strict=True):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step // 2)
            variant.gain = 1.0 if step < 3 else 2.0
            if variant is model and step != 4:
                graph.run(x)
            else:
                optimizer.zero_grad()
                torch.linalg.norm(variant(x)).backward()
                optimizer.step()
        close(*(variant.state_dict() for variant in models))
    model.eval()
    with pytest.raises(GuardFailed, match="modes"):
        graph.run(x)


def test_a_graph_follows_balancing_and_schedules():
    x = torch.randn(13, 4, 3).double()
    pair = (nn.Sequential(nn.Linear(3, n), nn.Tanh(), nn.Linear(n, 2)).double() for n in (8, 4))
    merged = merge(*pair, x[0])
    merged.add_loss(losses.MSE(), "1", "1", balance=True)
    merged.add_loss(losses.MSE(), "output", "output", weight=lambda step: 1 + step)
    plain = copy.deepcopy(merged)
    optimizer, graph = torch.optim.SGD(plain.parameters()), merged.training_graph(x[0])
    for batch in x:
        optimizer.zero_grad()
        (loss := plain(batch).loss).backward()
        optimizer.step()
        close(graph.run(batch), loss.detach())
