"""A teacher's products through oneDNN equal the plain ones, with the same bits live and copied."""

import pytest
import torch
from torch import nn

from distill import merge
from distill.errors import ModelError
from distill.graph import Thresholds, private
from tests.by_hand import close, is_copied
from tests.merged.both_ways import Watch
from tests.pruning.by_hand import Wired

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch, speedups):
    monkeypatch.setattr(private, "prefers_onednn", lambda: True)
    monkeypatch.setattr(Thresholds, "weights", 0)
    monkeypatch.setattr(Thresholds, "rows", 0)


def decoding(m, x):
    first, second = None, None
    for step in x.unbind(1):
        first = m.first(step + (0 if second is None else m.back(second)), first)
        second = m.second(first[0], second)
    return m.head(x), second, first[1]


def decoder(bias=True):
    cells = {"first": nn.LSTMCell(4, 5, bias), "second": nn.GRUCell(5, 6, bias)}
    return Wired(decoding, back=nn.Linear(6, 4, bias), head=nn.Linear(4, 3, bias), **cells)


def taught(merged, x):
    with Watch() as watch:
        output = merged.fetch("teacher_output", x)["teacher_output"]
    return output, watch.kernels


@pytest.mark.parametrize("bias", [True, False])
def test_live_recorded_and_copied_runs_agree_to_the_bit(bias, monkeypatch):
    monkeypatch.setattr(Thresholds, "repeats", 1)
    teacher, x, outputs = decoder(bias), torch.randn(3, 4, 4), []
    merged = merge(teacher, nn.Identity(), x[:2].clone())
    for copied in (False, True, True):
        output, kernels = taught(merged, x)
        assert kernels["_linear_pointwise"] == 20 and is_copied(merged) == copied
        outputs.append(output)
    close(outputs[0], teacher(x))
    close(outputs[1:], outputs[:1] * 2, rtol=0, atol=0)
    teacher.head.weight.data *= 2
    close(taught(merged, x)[0], teacher(x))


@pytest.mark.parametrize("unusual", ["double", "autocast", "strided", "empty", "not asked for"])
def test_other_operands_take_the_usual_kernel(unusual):
    teacher, x = nn.Linear(4, 3), torch.randn(4, 4)
    merged = merge(teacher, nn.Identity(), x, optimize=unusual != "not asked for")
    x = {"double": x.double(), "strided": x.T, "empty": x[:0]}.get(unusual, x)
    merged.to(x.dtype)
    with torch.autocast("cpu", enabled=unusual == "autocast"):
        output, kernels = taught(merged, x)
        close(output, teacher(x))
    assert not kernels["_linear_pointwise"]


def test_an_input_of_the_wrong_width_gets_the_models_own_error():
    merged = merge(decoder(), nn.Identity(), torch.randn(2, 3, 4))
    with pytest.raises(ModelError, match="input_size"):
        taught(merged, torch.randn(2, 3, 5))


@pytest.mark.parametrize(("owner", "name"), [(torch.Tensor, "cos"), (nn.functional, "linear")])
def test_a_patch_of_pytorch_is_applied_once(owner, name, monkeypatch):
    teacher, x = Wired(lambda m, x: m.layer(x).cos(), layer=nn.Linear(4, 3)), torch.randn(2, 4)
    merged, original = merge(teacher, nn.Identity(), x), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: 2 * original(*args))
    close(taught(merged, x)[0], teacher(x))
