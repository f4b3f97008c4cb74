import random

import numpy as np
import pytest
import torch

torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
torch.backends.cudnn.deterministic = True
torch.backends.cudnn.allow_tf32 = False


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
