"""The parts of `make gpu-check` that must work when something else goes wrong."""

import os
import time

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from experiments.benchmarks import sides, workloads
from experiments.gpu_check import parts
from experiments.gpu_check.results import Result, from_table, markdown
from experiments.gpu_check.workspace import Workspace

SUITE = """
import pytest
pytestmark = pytest.mark.gpu
def test_passes(): assert True
def test_fails(): assert 1 + 1 == 3
def test_skips(): pytest.importorskip("absent_one", reason="needs absent_one")
def test_imports(): import absent_two
def test_crashes(): __import__("os")._exit(7)
"""


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("check"))


def test_outcomes_outlive_a_crash_of_pytest(space, monkeypatch):
    monkeypatch.setattr(parts, "find_spec", lambda _: None)
    (space.root / "pytest.ini").write_text("[pytest]\ntestpaths = suite\nmarkers = gpu\n")
    (space.root / "suite").mkdir()
    (space.root / "suite/test_some.py").write_text(SUITE)
    results = list(parts.tests(space, time.monotonic() + 100))
    assert results[0].outcome == "1 passed, 1 failed, 2 skipped, 1 unfinished"
    failures = {x.item.rpartition(":")[2]: x.outcome for x in results if x.is_failure}
    assert set(failures) == {"pytest", "test_fails", "test_crashes"}
    assert "(1 + 1) == 3" in failures["test_fails"]
    assert {"skipped: needs absent_one", "skipped: needs absent_two"} < {x.outcome for x in results}


def test_a_process_is_stopped_at_its_deadline_and_its_rows_are_kept(space):
    code = r"""import os, time
print(os.getpid(), "\n| Side | Time | Note |\n|---|---|---|\n| B | 2 ms | |\n| A | | skipped |")
time.sleep(100)"""
    run = space.python("slow", "-c", code, deadline=time.monotonic() + 1.5)
    assert run.why() == "FAILED: ran out of its share of the time"
    assert markdown(from_table("step", run.stdout)).splitlines()[2:] == [
        "| step | B | Time: 2 ms |",
        "| step | A | skipped |",
    ]
    with pytest.raises(ProcessLookupError):
        os.kill(int(run.stdout.split()[0]), 0)


@pytest.mark.parametrize(("module", "fails"), [("absent_package", False), ("distill.absent", True)])
def test_only_a_missing_package_of_others_is_a_skip(space, module, fails):
    run = space.python("import", "-c", f"import {module}", deadline=time.monotonic() + 100)
    assert Result("", "", run.why()).is_failure == fails
    assert module in run.why()


@pytest.mark.parametrize("other", [1.0, 1.0000001, float("nan")])
def test_a_resumed_student_must_be_equal_to_the_bit(tmp_path, other):
    for name, value in (("a", 1.0), ("b", other)):
        save_file({"weight": np.full(2, value, np.float32)}, tmp_path / name)
    assert parts.compare_weights(tmp_path / "a", tmp_path / "b").startswith(
        "passed" if other == 1 else "FAILED"
    )


def test_sentences_are_padded_to_their_longest_and_both_sides_mask_alike():
    pytest.importorskip("transformers")
    work = workloads.sentences(small=True)
    samples = work.batch(size=2000)
    lengths = samples[0]["attention_mask"].sum(1).float()
    assert (lengths.mean(), lengths.std()) == pytest.approx((25, 11), abs=1)
    batch = work.select(samples, torch.arange(4))
    assert batch[0]["input_ids"].shape == (4, lengths[:4].max())
    pair = sides.ours(work, batch[0]), sides.by_hand(work)
    torch.testing.assert_close(*(side.loss(*batch) for side in pair))
