"""The whole program as one graph."""

import copy

import pytest
import torch
from torch import fx, nn

from distill import losses, merge
from distill.errors import GuardFailed
from tests.by_hand import close, forward_calls
from tests.models import MLP, Net, TwoCells


def inputs(batch=2, length=5):
    keywords = {"mask": torch.rand(batch, length) > 0.3, "labels": torch.randint(3, (batch,))}
    return torch.randn(batch, length, 4), keywords


@pytest.fixture
def merged():
    merged = merge(TwoCells(8, 5), TwoCells(6), inputs(1, 1)[0])
    merged.add_loss(losses.KD(), "output", "output", weight=0.9)
    merged.add_loss(losses.MSE(), "cell[0]", "cell[0]", mask="mask")
    merged.add_loss(losses.CrossEntropy(), "output", target="labels", weight=0.1)
    return merged


def outcome(merged, program, x, keywords):
    result = program(x, **keywords)
    return [result.loss, result.terms, result.output], torch.autograd.grad(
        result.loss, merged.parameters()
    )


def test_same_result_without_any_python_of_the_models(merged):
    x, keywords = inputs()
    graph = merged.to_fx(x, **keywords)
    assert isinstance(graph, fx.GraphModule)
    graph.graph.lint()
    batch = inputs()
    with forward_calls(merged.student) as calls:
        found = outcome(merged, graph, *batch)
    assert not calls
    close(found, outcome(merged, merged, *batch))
    close(fx.Interpreter(graph).run(batch[0], *batch[1].values()).loss, found[0][0])
    close(copy.deepcopy(graph)(batch[0], **batch[1]).loss, found[0][0])


def test_the_teachers_ops_and_parameters_are_prefixed_and_keep_their_attributes(merged):
    x, keywords = inputs()
    graph = merged.to_fx(x, **keywords)
    parameters = dict(graph.named_parameters())
    assert parameters["teacher_conv1.weight"].shape == (8, 4, 5)
    assert parameters["student.conv1.weight"] is merged.student.conv1.weight
    convolutions = [node for node in graph.graph.nodes if node.target is torch.conv1d]
    assert [node.meta["prefix"] for node in convolutions] == ["teacher_"] * 2 + ["student."] * 2
    assert convolutions[0].args[3:] == ((1,), "same", (1,), 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, keywords: (x[:, :4], keywords),
        lambda x, keywords: (x[:1], keywords),
        lambda x, keywords: (x.double(), keywords),
        lambda x, keywords: (x, keywords | {"mask": None}),
    ],
)
def test_another_kind_of_input_raises(merged, change):
    x, keywords = inputs()
    graph = merged.to_fx(x, **keywords)
    x, keywords = change(x, keywords)
    with pytest.raises(GuardFailed, match="This graph holds where (x|mask) is"):
        graph(x, **keywords)


def test_autocast_is_guarded(merged):
    x, keywords = inputs()
    graph = merged.to_fx(x, **keywords)
    with torch.autocast("cpu"), pytest.raises(GuardFailed, match="autocast"):
        graph(x, **keywords)


@pytest.mark.parametrize("side", [0, 1])
def test_another_path_raises_even_after_fxs_own_pass(side):
    models = [nn.Tanh(), nn.Tanh()]
    models[side] = Net(lambda self, x: x * 2 if x.sum() > 0 else x * 3)
    x = torch.rand(2, 4)
    merged = merge(*models, x)
    merged.add_loss(losses.MSE(), "output", "output")
    graph = merged.to_fx(x)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    close(graph(x * 2).loss, merged(x * 2).loss)
    with pytest.raises(
        GuardFailed, match=r"test_to_fx.py:\d+ reads True, but this input gives False"
    ):
        graph(-x)


def test_training_through_the_graph_updates_the_students_buffers(device):
    x = torch.randn(6, 4, device=device)
    merged = merge(MLP(8), MLP(), x.cpu()).to(device)
    merged.add_loss(losses.MSE(), "norm", "norm")
    twin = copy.deepcopy(merged)
    for program, owner in ((merged.to_fx(x), merged), (twin, twin)):
        optimizer = torch.optim.SGD(owner.parameters(), lr=0.1)
        torch.manual_seed(1)
        for _ in range(3):
            optimizer.zero_grad()
            program(x).loss.backward()
            optimizer.step()
    close(merged.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda teacher, student: student.train(),
        lambda teacher, student: setattr(teacher.norm, "eps", 1.0),
        lambda teacher, student: setattr(student.first, "bias", nn.Parameter(torch.ones(6))),
    ],
)
def test_a_graph_refuses_to_run_once_a_model_has_changed(change):
    teacher, student, x = MLP(), MLP().eval(), torch.randn(3, 4)
    merged = merge(teacher, student, x)
    merged.add_loss(losses.MSE(), "output", "output")
    graph = merged.to_fx(x)
    close(graph(x).loss, merged(x).loss)
    change(teacher, student)
    with pytest.raises(GuardFailed, match="Call to_fx again"):
        graph(x)


def test_compiling_a_graph_is_refused_with_advice_that_works():
    x = torch.randn(4, 3)
    merged = merge(nn.Linear(3, 2), nn.Linear(3, 2), x)
    merged.add_loss(losses.KD(), "output", "output")
    with pytest.raises(GuardFailed, match=r"torch.compile cannot take.*torch.compile\(merged\)"):
        torch.compile(merged.to_fx(x), backend="eager")(x)
    close(torch.compile(merged, backend="eager")(x).loss, merged(x).loss)
