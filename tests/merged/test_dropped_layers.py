"""A model that skips layers has the same terms whichever the example skipped."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import Trainer, losses, merge
from distill.graph.model import Model
from tests.by_hand import close
from tests.models import Net
from tests.train.test_trainer import QUIET

DEPTH = 8
# Whether to keep each layer, drawn when it is that layer's turn or for all at once.
DRAWS = {
    "torch": lambda m: (torch.rand(()) >= 0.6 for _ in m.layers),
    "survival": lambda m: (torch.rand(1).item() < 0.4 for _ in m.layers),
    "bernoulli": lambda m: (torch.bernoulli(torch.tensor(0.5)) for _ in m.layers),
    "numpy": lambda m: (np.random.uniform(0, 1) >= 0.6 for _ in m.layers),
    "python": lambda m: (random.random() < 0.4 for _ in m.layers),
    "at once": lambda m: torch.empty(len(m.layers)).uniform_() > 0.6,
    "own generator": lambda m: (m.generator.random() > 0.6 for _ in m.layers),
}


class Stack(nn.Module):
    def __init__(self, width, draw=None, always=False):
        super().__init__()
        self.stem, self.head = nn.Linear(4, width), nn.Linear(width, 3)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(DEPTH)
        )
        self.draw, self.always = draw, always
        self.generator = random.Random(random.random())

    def forward(self, x):
        x = self.stem(x)
        drops = self.draw is not None and (self.training or self.always)
        keeps = DRAWS[self.draw](self) if drops else [True] * DEPTH
        for layer, keep in zip(self.layers, keeps, strict=True):
            if keep:
                x = x + layer(x)
        return self.head(x)


def seed_all(seed):
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("draw", DRAWS)
def test_the_pairs_are_those_of_a_student_that_drops_nothing(draw, always):
    x, teacher = torch.randn(2, 5, 4), Stack(8)
    expected = merge(teacher, Stack(6), x).match()
    for seed in range(3):
        seed_all(seed)
        merged = merge(teacher, Stack(6, draw, always), x)
        assert merged.match() == expected
        terms = merged.add_loss(losses.MSE(), "layers.*.0", "layers.*.0")
        assert [term.name for term in terms] == [f"MSE/layers.{n}.0" for n in range(DEPTH)]
        assert {repr(term.adapter) for term in terms} == {"linear 6 -> 8"}


def test_looking_for_layers_draws_nothing_from_the_users_generators():
    def after(action):
        student = Stack(6, "numpy")
        seed_all(1)
        action(student)
        return random.random(), np.random.rand(), torch.rand(()).item()

    teacher, x = Stack(8), torch.randn(2, 4)
    assert after(lambda student: merge(teacher, student, x)) == after(id)


@pytest.mark.parametrize("draw", ["python", "at once"])
def test_what_only_train_mode_returns_is_kept(draw):
    def forward(self, x):
        return (self.body(x), self.aux(x)) if self.training else self.body(x)

    student = Net(forward, body=Stack(6, draw), aux=nn.Linear(4, 3))
    merged = merge(Stack(8), student, torch.randn(2, 4))
    assert {"output[1]", *(f"body.layers.{n}" for n in range(DEPTH))} <= set(merged.variables)


def test_a_step_leaves_out_the_terms_of_its_dropped_layers():
    teacher, student, x = Stack(6), Stack(6, "torch"), torch.randn(2, 4)
    merged = merge(teacher, student, x)
    merged.add_loss(losses.MSE(), "layers.*", "layers.*", name="hint")
    seen = {}
    for layer in (*teacher.layers, *student.layers):
        layer.register_forward_hook(lambda module, _, output: seen.update({module: output}))
    result = merged(x)
    expected = {
        f"hint/layers.{n}": functional.mse_loss(seen[layer], seen[teacher.layers[n]])
        for n, layer in enumerate(student.layers)
        if layer in seen
    }
    close(result.terms, expected)
    assert 0 < len(result.skipped) == DEPTH - len(expected)


def test_a_numbered_op_stays_with_its_layer():
    x, student = torch.randn(2, 4), Stack(6, "python")
    merged, names = merge(Stack(6), student, x), [f"/add@{n}" for n in range(DEPTH)]
    sums = {}
    for name, layer in zip(names, student.layers, strict=True):
        layer.register_forward_hook(lambda _, x, y, name=name: sums.update({name: x[0] + y}))
    for _ in range(3):
        sums.clear()
        fetched = merged.fetch(names, x)
        close({name: value for name, value in fetched.items() if value is not None}, sums)


def test_a_copied_teacher_numbers_its_ops_by_layer_too():
    def forward(self, x):
        skips = bool(x.mean() > 100)
        for n, layer in enumerate(self.layers):
            if n or not skips:
                x = x + layer(x)
        return x

    teacher = Net(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    merged, x = merge(teacher, nn.Linear(4, 4), torch.randn(2, 4)), torch.full((2, 4), 1e3)
    for _ in range(2):
        fetched = merged.fetch(["teacher_/add@0", "teacher_/add@1"], x)
        assert fetched["teacher_/add@0"] is None
        close(fetched["teacher_/add@1"], x + teacher.layers[1](x))


def test_a_layer_that_the_examples_data_skips_is_paired():
    def forward(self, x):
        for n, layer in enumerate(self.layers):
            if n != 1 or x.mean() > 100:
                x = x + layer(x).mean(-1, keepdim=True)
        return x

    teacher, student = (
        Net(forward, layers=nn.ModuleList(nn.Sequential(nn.Linear(4, n)) for _ in range(3)))
        for n in (5, 2)
    )
    merged = merge(teacher, student, torch.randn(2, 4))
    merged.add_loss(losses.MSE(), "layers.*", "layers.*")
    assert list(merged(torch.full((2, 4), 1e4)).terms) == [f"MSE/layers.{n}" for n in range(3)]


def test_a_pattern_finds_the_layers_of_the_other_mode():
    def forward(self, x):
        return [head(x) for head in (self.heads if self.training else self.heads[1:])][-1]

    teacher = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    student = Net(forward, heads=nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 3)])).eval()
    terms = merge(teacher, student, torch.randn(2, 4)).add_loss(losses.MSE(), "heads.*", "*")
    assert [repr(term.adapter) for term in terms] == ["linear 2 -> 4", "linear 3 -> 4"]


def test_a_model_with_a_fixed_path_is_recorded_once(monkeypatch):
    roles, record = [], Model.record
    monkeypatch.setattr(
        Model, "record", lambda self, *a, **k: roles.append(self.role) or record(self, *a, **k)
    )
    student = Net(lambda s, x: s.drop(s.used(x)), drop=nn.Dropout(), used=nn.Linear(4, 3))
    student.unused = nn.Linear(2, 2)
    merge(Stack(8), student, torch.randn(2, 4))
    assert roles.count("the student") == 1


@pytest.mark.filterwarnings("ignore:The teacher's accuracy")
@pytest.mark.parametrize(("draw", "accumulate"), [("python", 1), ("python", 3), ("torch", 3)])
def test_the_trainer_teaches_every_layer(tmp_path, draw, accumulate):
    data = list(zip(torch.randn(24, 4), torch.randint(3, (24,)), strict=True))
    settings = {"batch_size": 6, "max_steps": 16, "accumulate": accumulate, **QUIET}
    trainer = Trainer(Stack(8), Stack(6, draw), data, output_dir=tmp_path, **settings)
    trainer.fit()
    hints = [term for term in trainer.merged.terms.all() if term.name.startswith("hint")]
    assert len(hints) == DEPTH and all(term.balance.influence > 0 for term in hints)
    assert 0 < max(trainer.merged.skipped.values()) < 16 * accumulate
