import random

import numpy as np
import pytest
import torch

from distill.graph.speedups.selection import Thresholds

torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
torch.backends.cudnn.deterministic = True
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption("--speedups", action="store_true", help="take every speed-up at any size")


@pytest.fixture
def speedups(monkeypatch):
    """The tests' models are too small for any speed-up to be worth taking."""
    for name in ("folding", "replays", "storing", "steps", "classes", "logits"):
        monkeypatch.setattr(Thresholds, name, 2 if name in ("steps", "classes") else 0)


@pytest.fixture(autouse=True)
def at_any_size(request):
    if request.config.getoption("speedups"):
        request.getfixturevalue("speedups")


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
