"""Layers whose weights are computed: the student's must be the teacher's kept entries."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import distill
from distill.pruning import Plan
from tests.by_hand import close
from tests.pruning.by_hand import noise

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
NORMS = {
    "weight": parametrizations.weight_norm,
    "weight by columns": lambda x: parametrizations.weight_norm(x, dim=1),
    "weight as a whole": lambda x: parametrizations.weight_norm(x, dim=None),
    "spectral": parametrizations.spectral_norm,
    "hooked weight": nn.utils.weight_norm,
    "hooked spectral": nn.utils.spectral_norm,
}
LAYERS = {
    "linear": (nn.Linear, (), (5, 3)),
    "convolution": (nn.Conv1d, (3,), (5, 3, 9)),
    "transposed": (nn.ConvTranspose1d, (2,), (5, 3, 4)),
}


def chain(wrap, layer="linear"):
    kind, kernel, shape = LAYERS[layer]
    layers = [kind(a, b, *kernel).double() for a, b in ((3, 8), (8, 12), (12, 2))]
    plain = copy.deepcopy(nn.Sequential(*layers))
    model, x = nn.Sequential(layers[0], wrap(layers[1]), layers[2]), noise(*shape)
    with torch.no_grad():
        for _ in range(5):
            model(x)  # a hooked spectral norm starts from random vectors
        model.eval()(x)
        plain[1].weight.copy_(model[1].weight)
    return model, plain, x


def silenced(plain, plan):
    """The plain chain, with the removed channels' outputs zeroed."""
    for index in (0, 1):
        if kept := plan.kept.get(f"{index}.bias"):
            mask = torch.zeros_like(plain[index].bias).index_fill(0, torch.tensor(kept[0]), 1)
            plain[index].register_forward_hook(
                lambda _, __, y, mask=mask: (y.movedim(1, -1) * mask).movedim(-1, 1)
            )
    return plain


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("norm", NORMS)
def test_a_stock_norm_keeps_the_teachers_weights_and_still_trains(norm, layer, tmp_path):
    model, plain, x = chain(NORMS[norm], layer)
    before = copy.deepcopy(model.state_dict())
    pruned = distill.prune(model, x, 0.5)
    student = pruned.model
    assert sorted(student[1].weight.shape[:2]) == [4, 6]
    sides = "features" if layer == "linear" else "channels"
    assert [getattr(student[1], f"{side}_{sides}") for side in ("in", "out")] == [4, 6]
    close(student(x), silenced(plain, pruned.plan)(x))
    close(model.state_dict(), before)
    pruned.plan.save(tmp_path / "plan.json")
    close(Plan.load(tmp_path / "plan.json").apply(model)(x), student(x))
    student.train()(x).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in student.parameters())


def test_a_row_that_loses_all_its_weight_stays_finite():
    model, _, x = chain(parametrizations.weight_norm)
    with torch.no_grad():
        model[0].weight[:4], model[0].bias[:4] = 0, 0
        model[1].parametrizations.weight.original1[0, 4:] = 0
    student = distill.prune(model, x, {"0": 0.5}, importance="activations", batches=[x]).model
    close(student(x), model(x))


class Computed(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, weight):
        return self.function(weight)


@pytest.mark.filterwarnings("ignore:Some channels")
@pytest.mark.parametrize(
    ("function", "width"),
    [
        (torch.tanh, 4),
        (lambda w: w / w.norm(dim=1, keepdim=True), 8),
        (lambda w: w - w.mean(), 8),
        (lambda w: nn.functional.normalize(w, dim=1), 8),
    ],
)
def test_any_other_parametrization_is_cut_only_where_its_weights_stay(function, width):
    def wrap(layer):
        return parametrize.register_parametrization(layer, "weight", Computed(function))

    model, plain, x = chain(wrap)
    tail = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2)).double()
    pruned = distill.prune(model.append(tail), x, {"*": 0.5, "2": 0})
    assert pruned.model[0].out_features == width and pruned.model[3][0].out_features == 4
    close(pruned.model[:3](x), silenced(plain, pruned.plan)(x))
