"""A notebook's cell that is run twice."""

import pytest
import torch

from distill import losses, merge
from distill.errors import InputError, NameClash
from distill.models import ResNet

CELL = """
merged.add_loss(losses.KD(2.0), "output", "output", weight=0.5)
merged.add_loss(losses.MSE(), "stages.*", "stages.*")
merged.add_loss(lambda ours, theirs: (ours - theirs).abs().mean(), "output", "output")
merged.add_default_losses()
"""
X = torch.randn(2, 3, 8, 8)


@pytest.fixture
def merged():
    return merge(ResNet(8), ResNet(8, [4, 4, 4]), X)


def test_the_same_calls_again_add_nothing(merged):
    scope = {"merged": merged, "losses": losses}
    exec(CELL, scope)
    terms, parameters = merged.terms.all(), list(map(id, merged.parameters()))
    exec(CELL, scope)
    assert merged.terms.all() == terms and list(map(id, merged.parameters())) == parameters


def test_calls_that_differ_in_anything_add_a_term_each(merged):
    functions = [lambda x, y: x.sum(-1)[0], lambda x, y: x.sum(-2)[0], lambda x, y: y.sum(-2)[0]]
    scaled = [lambda x, y, k=k: k * x.sum() for k in (1, 2)]
    for loss in (*functions, *scaled, losses.KD(2.0), losses.KD(3.0)):
        for weight in (1, 2):
            merged.add_loss(loss, "output", "output", weight=weight)
    assert len(merged(X).terms) == 14


def test_a_name_is_free_again_once_its_loss_is_removed(merged):
    merged.add_loss(losses.KD(), "output", "output", name="soft")
    merged.add_loss(losses.MSE(), "stages.*", "stages.*", name="hint")
    with pytest.raises(NameClash, match="remove_loss"):
        merged.add_loss(losses.KD(), "output", "output", name="soft")
    merged.remove_loss("hint/*")
    assert list(merged(X).terms) == ["soft"]
    assert list(map(id, merged.parameters())) == list(map(id, merged.student.parameters()))
    with pytest.raises(InputError, match="There are .'soft'."):
        merged.remove_loss("hard")
    merged.remove_loss()
    merged.add_loss(losses.MSE(), "output", "output", name="soft")
