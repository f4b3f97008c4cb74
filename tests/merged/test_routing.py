"""From a batch to a model's arguments."""

import gc
import inspect
import weakref
from types import MethodType

import pytest
import torch
from torch import nn

from distill import merge
from distill.arguments import CallArgs
from distill.errors import InputError
from distill.routing import Signature, route


def model_with(forward):
    return type("Model", (nn.Module,), {"forward": forward})()


@pytest.mark.parametrize(
    ("forward", "keys", "with_labels", "expected"),
    [
        (lambda self, x: x, "input labels sample_index", False, {}),
        (lambda self, x, mask=None: x, "input attention_mask", False, {"mask": "attention_mask"}),
        (lambda self, x, attention_mask=0, mask=0: x, "input mask", False, {"mask": "mask"}),
        (lambda self, a, b, c=0: a, "b p q", False, {"a": "p", "b": "b"}),
        (lambda self, x, labels=None: x, "input labels", False, {}),
        (lambda self, x, labels=None: x, "input labels", True, {"labels": "labels"}),
        (lambda self, x, labels, y: x, "input labels p", False, {"labels": "labels", "y": "p"}),
        (lambda self, x, targets: x, "input labels", False, {"targets": "labels"}),
        (lambda self, a, **more: a, "p q labels sample_index", False, {"a": "p", "q": "q"}),
        (lambda self, x, **more: x, "input p labels", True, {"labels": "labels"}),
    ],
)
def test_entries_go_by_name_and_the_rest_fill_required_arguments(
    forward, keys, with_labels, expected
):
    batch = {key: key for key in keys.split()}
    args = ("input",) if "input" in batch else ()
    assert route(model_with(forward), batch, with_labels) == (args, expected)


def test_a_batch_with_too_few_entries_is_refused():
    with pytest.raises(InputError, match=r"needs \['c'\]"):
        route(model_with(lambda self, a, b, c: a), {"input": 0, "p": 1})


def test_a_signature_is_read_once_and_a_replaced_forward_is_seen(monkeypatch):
    model = model_with(lambda self, a: a)
    assert Signature.of(model).names == ("a",)
    with monkeypatch.context() as patch:
        patch.setattr(inspect, "signature", None)
        assert Signature.of(type(model)()).names == ("a",)
    type(model).forward.__code__ = (lambda self, b: b).__code__
    assert Signature.of(model).names == ("b",)
    type(model).forward = lambda self, c: c
    assert Signature.of(model).names == ("c",)
    model.forward = MethodType(lambda self, d: d, model)
    assert Signature.of(model).names == ("d",)
    model.forward = model.forward.__func__
    assert Signature.of(model).names == ("self", "d")


def test_routing_keeps_no_model_alive():
    def routed():
        model = nn.Linear(2, 2)
        model.forward = MethodType(lambda self, x: model.weight * x, model)
        route(model, {"input": 0})
        return weakref.ref(model)

    reference = routed()
    gc.collect()
    assert reference() is None


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
        self.head = nn.Linear(6, 2)

    def forward(self, x, attention_mask):
        return self.head(self.layers(x))


def test_similarity_is_the_same_for_every_form_of_a_batch():
    x, mask, labels = torch.randn(8, 5, 3), torch.rand(8, 5) < 0.6, torch.zeros(8)
    merged = merge(Tagger(), Tagger(), (x, mask))
    named = {"x": x, "attention_mask": mask, "labels": labels}
    expected = merged.similarity([named]).matrix
    for batch in ((x, mask), [x, mask, labels], CallArgs((x, mask), {"labels": labels})):
        torch.testing.assert_close(merged.similarity([batch]).matrix, expected)
    assert not torch.allclose(merged.similarity([(x, torch.ones_like(mask))]).matrix, expected)
