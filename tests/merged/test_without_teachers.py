"""A merged program of one model, which learns from its labels alone."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from distill.data.batches import Part
from distill.graph import Model, Speedups
from distill.merged import Merged
from distill.merged.input_router import InputRouter
from distill.merged.members import MergedModel, MergedModels
from distill.routing import Signature
from distill.train.counts import planned
from tests.by_hand import close


def alone(model, example):
    speedups = Speedups.of(optimize="all", compile=False)
    recorded = Model(model, "the model", ((example,), {}), debug=False, speedups=speedups)
    members = MergedModels(MergedModel(recorded), [])
    return Merged(members, InputRouter(members, Signature.of(model), {"input"}), False)


@pytest.mark.usefixtures("speedups")
def test_it_equals_the_model_trained_by_hand():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))
    by_hand, x = copy.deepcopy(model), torch.randn(5, 4)
    labels = torch.tensor([0, 2, -100, 1, 1])
    merged = alone(model, x).keep_live().place_teachers("cpu").store_teachers()
    merged.total_steps = 10
    merged.add_default_losses(target="labels")
    with merged.owning_teachers() as verify:
        loss = merged(x, labels=labels).loss
        verify()
    expected = functional.cross_entropy(by_hand(x), labels)
    close(loss, expected)
    close(
        torch.autograd.grad(loss, list(merged.parameters())),
        torch.autograd.grad(expected, list(by_hand.parameters())),
    )
    close(model.state_dict(), by_hand.state_dict())
    (term,) = merged.terms.all()
    assert planned(merged, term, Part({"input": x, "labels": labels}, 5), False) == 4
    assert "teacher" not in str(merged) and not merged.stores
