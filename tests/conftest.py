import random

import numpy as np
import pytest
import torch

from distill.graph.speedups.selection import Thresholds
from tests.by_hand import close

torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
torch.backends.cudnn.deterministic = True


def pytest_addoption(parser):
    parser.addoption("--speedups", action="store_true", help="take every speed-up at any size")


@pytest.fixture
def speedups(monkeypatch):
    """The tests' models are too small for any speed-up to be worth taking."""
    # Not oneDNN's products, which would make the last digits depend on the CPU's maker.
    for name in "folding replays repeats storing steps looped_weights classes logits".split():
        monkeypatch.setattr(Thresholds, name, 2 if name in ("steps", "classes") else 0)


@pytest.fixture(autouse=True)
def at_any_size(request, monkeypatch):
    # These tests try copies at other shapes than the example's, most of them in a single call.
    if request.path.parent.name in ("graph", "merged"):
        monkeypatch.setattr(Thresholds, "repeats", 0)
    if request.config.getoption("speedups"):
        request.getfixturevalue("speedups")


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "tf32"))])
def device(request, monkeypatch):
    """`tf32` is CUDA with PyTorch's defaults, under which cuDNN keeps 10 bits of mantissa."""
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "tf32":
        monkeypatch.setitem(close.keywords, "rtol", 2e-2)
        monkeypatch.setitem(close.keywords, "atol", 2e-3)
    return "cpu" if request.param == "cpu" else "cuda"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
