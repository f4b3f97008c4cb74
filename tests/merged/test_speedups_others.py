"""Folding, sharing, compiling and CUDA streams are taken where due, and equal the plain way."""

import copy
import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

from distill import losses, merge
from distill.errors import InputError
from distill.graph.speedups.selection import Thresholds
from distill.models import ResNet
from tests.by_hand import close
from tests.merged.both_ways import Watch, both_ways
from tests.pruning.by_hand import Wired

pytestmark = pytest.mark.usefixtures("speedups")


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
        with merged.owning_teachers(), Watch() as watch:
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


def failing_backend(stage):
    def fail(*_):
        raise OSError("no compiler here")

    def works(graph, _):
        return make_boxed_func(graph.forward)

    return fail if stage == "forward" else aot_autograd(fw_compiler=works, bw_compiler=fail)


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_compiling_that_was_not_asked_for_falls_back_with_one_warning(stage):
    x, outcomes = torch.randn(4, 3, 8, 8), []
    teacher, student = ResNet(8, [4, 4, 4]), ResNet(8, [4, 4, 4])

    def run(compiles):
        merged = merge(teacher, copy.deepcopy(student), x, compile=compiles)
        merged.add_loss(losses.KD(), "output", "output")
        torch._dynamo.reset()
        with torch.compiler.set_stance(force_backend=failing_backend(stage)):
            for _ in range(2):
                merged(x).loss.backward()
        outcomes.append(([x.grad for x in merged.parameters()], merged.state_dict()))

    with pytest.warns(UserWarning, match="Compiling failed") as warned:
        run("auto")
    run(False)
    close(*outcomes)
    assert sum("Compiling failed" in str(warning.message) for warning in warned) == 1
    with pytest.raises(Exception, match="no compiler here"):
        run(True)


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
