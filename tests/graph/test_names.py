"""The name table."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from distill import DistillError, losses, merge
from tests.by_hand import close
from tests.models import MLP, Net, TwoCells


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += x
        return self.relu(out)


@pytest.fixture(params=["student", "copied", "live"])
def tap(request):
    """Fetches from a model in each of the three ways that it can run."""

    def fetch(model, example, names, *inputs):
        merged = merge(model, model, example)
        if request.param == "live":
            merged.keep_live()
        prefix = "" if request.param == "student" else "teacher_"
        return list(merged.fetch([prefix + name for name in names], *inputs).values())

    return fetch


def test_values_are_as_they_were_before_in_place_ops(tap):
    model = nn.Sequential(Residual(), Residual()).eval()
    x = torch.randn(3, 2, 2, 2)
    first = model[0](x)
    normed = model[1].bn(model[1].conv(first))
    names = ["1.bn", "1/add", "1.relu:input", "1.relu", "1:input", "output"]
    expected = [normed, normed + first, normed + first, (normed + first).relu(), first, model(x)]
    close(tap(model, torch.randn(1, 2, 2, 2), names, x), expected)


def test_the_gradient_of_a_tap_before_an_in_place_op():
    model, x = Residual(), torch.randn(3, 2, 2, 2)
    found = merge(Residual(), model, x).fetch("bn", x)["bn"]
    by_hand = model.bn(model.conv(x))
    close(*(torch.autograd.grad(y.pow(3).sum(), model.parameters()) for y in (found, by_hand)))


def three_relus():
    relu = nn.ReLU()
    return nn.Sequential(nn.Linear(4, 5), relu, nn.Linear(5, 6), relu, nn.Linear(6, 7), relu)


def test_one_module_called_three_times(tap):
    model, x = three_relus(), torch.randn(2, 4)
    expected = [model[:2](x), model[:4](x), model[:5](x), model(x)]
    close(tap(model, x, ["1@0", "1@1", "1@2:input", "5@2"], x), expected)
    with pytest.raises(DistillError, match=r"1@0 \[2, 5\], 1@1 \[2, 6\], 1@2 \[2, 7\]"):
        tap(model, x, ["1"], x)
    with pytest.raises(DistillError, match=r"no variable '1@3'.\nNearest: 1@0"):
        tap(model, x, ["1@3"], x)


@dataclass(frozen=True)
class Outputs:
    logits: torch.Tensor
    extras: dict
    note: str | None = None


def structured(self, x):
    y = self.output(x)
    return Outputs(y * 2, {"pair": (y, [y + 1, None]), "best": y.max(1), 3: -y}, "note")


def test_parts_and_a_module_called_output(tap):
    model, x = Net(structured, output=nn.Linear(4, 3)), torch.randn(2, 4)
    y = model.output(x)
    names = ["output[logits]", "output[0]", "output['extras'][pair][-1][0]", "output[extras][3]"]
    names += ["output[extras][best][0]", "self.output", "self.output:input", "/add", "add"]
    expected = [y * 2, y * 2, y + 1, -y, y.max(1)[0], y, x, y + 1, y + 1]
    close(tap(model, x, names, x), expected)
    (whole,) = tap(model, x, ["output"], x)
    assert (
        isinstance(whole, Outputs) and whole.note == "note" and whole.extras["pair"][1][1] is None
    )


def test_a_first_input_given_by_keyword(tap):
    model = Net(lambda self, x: self.pair(input2=x * 2, input1=x), pair=nn.Bilinear(4, 4, 2))
    x = torch.randn(2, 4)
    close(tap(model, x, ["pair:input"], x), [x])


def test_every_listed_variable_can_be_fetched_with_its_shape():
    x = torch.randn(2, 5, 4)
    merged = merge(TwoCells(8), TwoCells(6), x)
    variables = merged.variables
    found = merged.fetch(variables, x)
    assert {"teacher_conv1.weight", "conv1.weight", "cell:input", "teacher_cell[1]"} <= set(found)
    for name, variable in variables.items():
        assert (found[name].shape, found[name].dtype) == (variable.shape, variable.dtype), name
        assert variable.block in {block.name for block in merged.blocks}
    steps = merged.fetch("cell", x)["cell"]
    close(steps, (found["cell[0]"], found["cell[1]"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"student": "frist"}, r"student has no variable 'frist'.\nNearest: first \[2, 6\]"),
        ({"teacher": "nrom"}, r"teacher has no variable 'nrom'.\nNearest: norm \[2, 6\]"),
        ({"student": "layer*"}, r"no variable 'layer\*'.\nNearest"),
        ({"student": "first[0]"}, r"no variable 'first\[0\]'.\nNearest: first \[2, 6\]\."),
        ({"student": "teacher_first"}, "student has no variable"),
        ({"student": 3}, "is a string"),
        ({"mask": "norm.x"}, "no variable 'norm.x'"),
    ],
)
def test_a_wrong_name_is_an_error_with_the_nearest(arguments, message):
    merged = merge(MLP(), MLP(), torch.randn(2, 4))
    with pytest.raises(DistillError, match=message):
        merged.add_loss(losses.MSE(), **{"student": "first", "teacher": "first", **arguments})
    assert "losses: none yet" in repr(merged)


def test_a_wrong_name_in_fetch():
    x = torch.randn(2, 4)
    with pytest.raises(DistillError, match="Nearest: teacher_first"):
        merge(MLP(), MLP(), x).fetch(["teacher_frist"], x)


def test_a_loss_needs_one_tensor():
    merged = merge(TwoCells(8), TwoCells(6), torch.randn(2, 5, 4))
    with pytest.raises(DistillError, match=r"Choose a part: cell\[0\] \[2, 5, 6\], cell\[1\]"):
        merged.add_loss(losses.MSE(), "cell", "cell[0]")


@pytest.mark.parametrize("name", ["layers", "attention.out_proj", "direct"])
def test_a_module_that_is_never_called_as_one_is_refused(name):
    def forward(self, x):
        return self.direct.forward(self.layers[0](self.attention(x, x, x)[0]))

    layers = nn.ModuleList([nn.Linear(4, 4)])
    model = Net(
        forward, layers=layers, attention=nn.MultiheadAttention(4, 2), direct=nn.Linear(4, 4)
    )
    with pytest.raises(DistillError, match="never called as a module"):
        merge(model, model, torch.randn(2, 4)).add_loss(losses.MSE(), name, name)


def test_a_head_that_only_runs_in_train_mode():
    def forward(self, x):
        return self.aux(x) if self.training else x

    student, x = Net(forward, aux=nn.Linear(4, 2)).eval(), torch.randn(2, 4)
    merged = merge(MLP(), student, x)
    assert merged.add_loss(losses.MSE(), "aux", "first", name="aux").adapter is not None
    assert not student.training and merged(x).skipped == ("aux",)
    assert list(merged.train()(x).terms) == ["aux"]


def test_prefixes_and_clashes():
    x = torch.randn(2, 4)
    assert "big/first" in merge(MLP(), MLP(), x, name_prefix="big/").variables
    student = Net(lambda self, x: self.teacher_first(x), teacher_first=nn.Linear(4, 3))
    with pytest.raises(DistillError, match="'teacher_first.*both.*name_prefix"):
        merge(MLP(), student, x)
    with pytest.raises(DistillError, match="name_prefix"):
        merge(MLP(), MLP(), x, name_prefix="")


def test_a_students_name_may_look_like_a_teachers():
    student = Net(lambda self, x: self.teacher_gate(x), teacher_gate=nn.Linear(4, 3))
    x = torch.randn(2, 4)
    merged = merge(MLP(), student, x)
    merged.add_loss(losses.MSE(), "teacher_gate", "output")
    merged(x).loss.backward()
    assert student.teacher_gate.weight.grad.any()
    assert "student.teacher_gate.weight" in merged.state_dict()


def test_odd_module_names_stay_text():
    names = ['"); raise SystemExit #', "a/b", "c@1", "d[0]", "class", "é"]
    parts = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
    model = Net(lambda self, x: sum(part(x) for part in self.parts.values()), parts=parts)
    x = torch.randn(2, 4)
    merged = merge(model, model, x, name_prefix="t'\"")
    for name in names:
        merged.add_loss(losses.MSE(), f"parts.{name}", "output", name=name)
    expected = sum((part(x) - model(x)).square().mean() for part in parts.values())
    close([merged(x).loss, merged.to_fx(x)(x).loss], [expected] * 2)
