"""add_loss: adapters, masks, and optimisers."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import DistillError, losses, merge
from distill.errors import ShapeMismatch, StaleOptimizer
from tests.by_hand import close
from tests.models import MLP, Net


def test_the_documented_example(device):
    teacher, student = MLP(8).to(device).eval(), MLP().to(device).eval()
    x, y = torch.randn(5, 4, device=device), torch.randint(3, (5,), device=device)
    merged = merge(teacher, student, x)
    merged.add_loss(losses.KD(temperature=4.0), student="output", teacher="output", weight=0.9)
    merged.add_loss(losses.CrossEntropy(), student="output", target="labels", weight=0.1)
    result = merged(x, labels=y)
    soft = [(model(x) / 4).log_softmax(1) for model in (student, teacher)]
    kd = 16 * functional.kl_div(*soft, reduction="batchmean", log_target=True)
    ce = functional.cross_entropy(student(x), y)
    close([result.loss, result.terms], [0.9 * kd + 0.1 * ce, {"KD": kd, "CrossEntropy": ce}])


@pytest.mark.parametrize("loss", [losses.MSE(), functional.mse_loss])
@pytest.mark.parametrize(
    "change",
    [
        lambda y: y[:, :1],
        lambda y: y[:1],
        lambda y: y[0],
        lambda y: y[None],
        lambda y: y[:, :1, :2],
    ],
)
def test_shapes_never_broadcast(loss, change):
    teacher = Net(lambda self, x: change(self.layer(x)), layer=nn.Linear(4, 4))
    merged = merge(teacher, nn.Linear(4, 4), torch.randn(2, 5, 4))
    with pytest.raises(ShapeMismatch, match=r"is \[2, 5, 4\], but 'teacher_output' is"):
        merged.add_loss(loss, "output", "output")


def test_shapes_that_only_differ_later_do_not_broadcast_either():
    merged = merge(Net(lambda self, x: x[:, :1]), nn.Tanh(), torch.randn(2, 1, 4))
    merged.add_loss(functional.mse_loss, "output", "output")
    with pytest.raises(ShapeMismatch, match=r"'mse_loss'.*\[2, 5, 4\].*\[2, 1, 4\]"):
        merged(torch.randn(2, 5, 4))


def test_no_adapter_over_classes():
    with pytest.raises(ShapeMismatch, match="same positions and classes"):
        merge(MLP(classes=5), MLP(), torch.randn(2, 4)).add_loss(losses.KD(), "output", "output")


def test_an_adapter_of_ones_own_or_none():
    teacher, student, x = nn.Conv1d(4, 3, 1), nn.Conv1d(4, 3, 3), torch.randn(2, 4, 9)
    merged = merge(teacher, student, x)
    merged.add_loss(losses.MSE(), "output", "output", adapter=nn.Upsample(9))
    close(merged(x).loss, functional.mse_loss(nn.Upsample(9)(student(x)), teacher(x)))

    teacher, student, x = nn.Linear(4, 1), nn.Linear(4, 3), torch.randn(2, 4)
    merged = merge(teacher, student, x)
    merged.add_loss(lambda s, t: (s @ s.T - t @ t.T).norm(), "output", "output", adapter=None)
    assert len(list(merged.parameters())) == 2 and merged(x).loss > 0


def own_masked(student, teacher, mask):
    return (student - teacher)[mask.bool()].square().sum() / (mask.sum() * student.shape[-1]).clamp(
        min=1
    )


@pytest.mark.parametrize("loss", [losses.MSE(), functional.mse_loss, nn.MSELoss(), own_masked])
def test_junk_and_more_padding_under_the_mask_change_nothing(device, loss):
    """Even a NaN. `bias` gets the gradient of each position and never multiplies the junk."""
    student = Net(lambda self, x: x[..., :3] + self.bias, bias=nn.Parameter(torch.randn(3)))
    x, mask = (
        torch.randn(2, 3, 4, device=device),
        torch.tensor([[1, 1, 0], [1, 0, 0]], device=device),
    )
    merged = merge(nn.Identity(), student.to(device), x)
    adapter = merged.add_loss(loss, "output", "output", mask="mask").adapter

    def outcome(x, mask):
        value = merged(x, mask=mask).loss
        gradients = torch.autograd.grad(value, list(merged.parameters()))
        return value, gradients

    expected = outcome(x, mask)
    close(expected[0], functional.mse_loss(adapter(student(x))[mask.bool()], x[mask.bool()]))
    longer = functional.pad(mask, (0, 4))
    for junk in (1e30, float("nan"), float("inf")):
        padded = functional.pad(x, (0, 0, 0, 4)).masked_fill(longer[..., None] == 0, junk)
        close(outcome(padded, longer), expected)
    value, gradients = outcome(padded, longer * 0)
    assert value == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("loss", [losses.MSE(), functional.mse_loss])
def test_a_mask_over_a_map_whose_channels_equal_its_height(loss):
    teacher, student, x = nn.Conv2d(2, 3, 1), nn.Conv2d(2, 3, 1), torch.randn(2, 2, 3, 3)
    merged, mask = merge(teacher, student, x), torch.rand(2, 3, 3) > 0.5
    merged.add_loss(loss, "output", "output", mask="mask")
    close(merged(x, mask=mask).loss, (student(x) - teacher(x)).movedim(1, -1)[mask].square().mean())


def test_masks_and_targets_may_be_variables_or_inputs():
    class Model(nn.Linear):
        def forward(self, x, mask=None):
            y = super().forward(x)
            return {"y": y, "valid": x[..., 0] > 0, "best": y.argmax(-1)}

    teacher, student, x = Model(4, 3), Model(4, 3), torch.randn(2, 6, 4)
    merged = merge(teacher, student, x)
    merged.add_loss(losses.MSE(), "output[y]", "output[y]", mask="mask", name="input")
    merged.add_loss(losses.MSE(), "output[y]", "output[y]", mask="output[valid]", name="variable")
    merged.add_loss(losses.CrossEntropy(), "output[y]", target="teacher_output[best]", name="hard")
    ours, theirs = student(x), teacher(x)
    squares, mask = (ours["y"] - theirs["y"]).square(), torch.rand(2, 6) > 0.5
    hard = functional.cross_entropy(ours["y"].flatten(0, 1), theirs["best"].flatten())
    expected = {
        "input": squares[mask].mean(),
        "variable": squares[ours["valid"]].mean(),
        "hard": hard,
    }
    close(merged(x, mask).terms, expected)
    close(merged(x).terms["input"], squares.mean())


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def forward(self, student, teacher):
        return functional.mse_loss(student, teacher) / self.log_variance.exp() + self.log_variance


def test_adapters_and_a_losss_parameters_are_trained_and_saved():
    teacher, x = MLP(8), torch.randn(6, 4)

    def build(order):
        merged = merge(teacher, MLP(), x)
        for name in order:
            merged.add_loss(Learned(), name, name, name=f"hint.{name}")
        return merged

    merged = build(["first", "norm"])
    before = {key: value.clone() for key, value in merged.terms.state_dict().items()}
    optimizer = torch.optim.SGD(merged.parameters(), lr=0.1)
    merged(x).loss.backward()
    optimizer.step()
    assert len(before) == 6
    assert not any(torch.equal(before[key], x) for key, x in merged.terms.state_dict().items())
    other = build(["norm", "first"])
    other.load_state_dict(merged.state_dict())
    close(other.eval()(x).loss, merged.eval()(x).loss)


@pytest.mark.parametrize("remedy", ["none", "rebuild", "add group", "second", "freeze"])
def test_an_optimiser_built_before_add_loss_is_caught(remedy):
    x = torch.randn(6, 4)
    merged = merge(MLP(8), MLP(), x)
    optimizers = [torch.optim.SGD(merged.parameters(), lr=0.1)]
    term = merged.add_loss(losses.MSE(), "first", "first", name="hint")
    if remedy == "rebuild":
        optimizers[0] = torch.optim.SGD(merged.parameters(), lr=0.1)
    elif remedy == "add group":
        optimizers[0].add_param_group({"params": term.parameters()})
    elif remedy == "second":
        optimizers.append(torch.optim.SGD(term.parameters(), lr=0.1))
    elif remedy == "freeze":
        term.requires_grad_(False)
    merged(x).loss.backward()
    before = merged.student.first.weight.clone()
    if remedy == "none":
        with pytest.raises(StaleOptimizer, match="'hint'.*after the last add_loss"):
            optimizers[0].step()
    else:
        optimizers[0].step()
    assert torch.equal(merged.student.first.weight, before) == (remedy == "none")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": losses.MSE}, "such as losses.MSE"),
        ({"loss": "mse"}, "a function or an instance"),
        ({"teacher": None}, "teacher= or target="),
        ({"target": "labels"}, "teacher= or target="),
        ({"weight": float("nan")}, "finite number"),
        ({"weight": "1"}, "finite number"),
        ({"name": "MSE"}, "already a loss named 'MSE'"),
        ({"adapter": "deep"}, "adapter is a module"),
    ],
)
def test_mistakes_in_add_loss(arguments, message):
    merged = merge(MLP(), MLP(), torch.randn(2, 4))
    good = {"loss": losses.MSE(), "student": "output", "teacher": "output"}
    merged.add_loss(**good)
    with pytest.raises(DistillError, match=message):
        merged.add_loss(**good | arguments)


def test_a_loss_must_return_a_scalar():
    x = torch.randn(2, 4)
    merged = merge(MLP(), MLP(), x)
    merged.add_loss(lambda s, t: s - t, "output", "output")
    with pytest.raises(DistillError, match=r"'lambda': it must return one number.*\[2, 3\]"):
        merged(x)
