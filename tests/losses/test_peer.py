"""Value and gradient against torchdistill's losses, on the benchmark's own cases."""

import pytest
import torch

pytest.importorskip("torchdistill")

from experiments.benchmarks import losses as benchmark
from tests.by_hand import close

NAMES = ["KD", "KD, standardised", "DIST", "AT", "RKD", "PKT", "VID", "ReviewKD", "CRD"]


@pytest.mark.parametrize("name", NAMES)
def test_equal_to_torchdistill(device, name):
    device = torch.device(device)
    case = next(case for case in benchmark.cases(16, device) if case.name == name)
    student, teacher, leaves = benchmark.inputs(case, 16, device)
    found = []
    for loss in (case.ours, case.theirs):
        value = loss(student, teacher)
        found.append([value, *torch.autograd.grad(value, leaves)])
    for ours, theirs in zip(*found, strict=True):
        close(ours, theirs, rtol=1e-3, atol=1e-3 * float(theirs.detach().abs().max()))


def test_rkd_at_batch_512_stays_far_below_a_gigabyte():
    assert 512 * 2048 * 4 < benchmark.rkd_memory(512, torch.device("cpu")) < 1e8
