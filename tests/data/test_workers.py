"""Workers change no batch, last for a run, and start by themselves only where that is safe."""

import gc
import multiprocessing
import os
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from distill.data import Augment, Images, Splits, cores, image_folder, table, workers
from distill.data.batches import Batches, Division
from distill.data.views import Preprocessing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these data sets need a fork")


class Noise:
    """Random images, each with the id of the process that made it."""

    def __init__(self, held=None, in_worker=lambda: None):
        self.held, self.in_worker, self.parent = held, in_worker, os.getpid()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if os.getpid() != self.parent:
            self.in_worker()
        image = torch.randint(256, (3, 8, 8), dtype=torch.uint8)
        return {"input": image, "labels": index, "process": os.getpid()}


def taken(batches, start=0, end=6):
    """Training batches with a validation after each, and the processes that made them."""
    parts = []
    for step in batches.training(start, end):
        parts += [*step, *batches.evaluation(batches.data.validation or batches.data.train)]
    finished = [batches.on_device(part.batch, dict) for part in parts]
    return finished, {int(batch.pop("process")[0]) for batch in finished}


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_stride=True)


def children():
    return {process.pid for process in multiprocessing.active_children()}


@pytest.mark.parametrize("defers", [False, True])
def test_the_same_workers_serve_a_whole_run_with_the_same_bits(defers):
    augment = Augment(crop=0.3, flip=True, mixup=1, cutmix=1)
    data = Splits(Noise(), validation=Noise(), augment=augment, classes=16)
    forms = Preprocessing(Images(6, 0.5, 0.2), {"": Images(10, interpolation="bicubic")})
    before, batches = children(), Batches(data, Division(4, 2), 1, forms, 2, defers=defers)
    made, processes = taken(batches)
    assert_same_bits(made, taken(Batches(data, Division(4, 2), 1, forms))[0])
    assert taken(batches, 6, 9)[1] == processes == children() - before and len(processes) == 2
    batches.close()
    assert children() <= before
    assert_same_bits(taken(batches)[0], made)
    del batches
    gc.collect()
    assert children() <= before


@pytest.mark.filterwarnings("error:A worker")
def test_an_iterator_outlives_its_workers_and_other_data_needs_none():
    batches = Batches(Splits(Noise()), Division(4), workers=1)
    steps = batches.training(0, 8)
    first = next(steps)
    batches.close()
    indices = torch.cat([part.batch["sample_index"] for (part,) in (first, *steps)])
    assert indices.bincount().tolist() == [2] * 16
    assert next(batches.evaluation(Noise())).batch["process"][0] == os.getpid()


def test_workers_are_forked_in_a_spawned_rank_and_leave_signals_to_it(monkeypatch):
    spawning = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", spawning)
    batches = Batches(Splits(Noise(held=lambda: "does not pickle")), Division(4), workers=1)
    (worker,) = taken(batches)[1] - {os.getpid()}
    for kind in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        os.kill(worker, kind)
    assert taken(batches)[1] == {worker}


@pytest.mark.parametrize(
    "failure, reason", [(lambda: os._exit(1), "it ended"), (lambda: 1 / 0, "ZeroDivisionError")]
)
def test_a_run_goes_on_without_workers_that_fail(failure, reason):
    batches = Batches(Splits(Noise(in_worker=failure)), Division(4), workers=2)
    with pytest.warns(UserWarning, match=f"{reason}.*goes on without workers") as caught:
        made, _ = taken(batches)
    assert_same_bits(made, taken(Batches(Splits(Noise()), Division(4)))[0])
    assert batches.workers == 0 and sum("A worker" in str(x.message) for x in caught) == 1


def automatic(monkeypatch, samples, seconds=0.5, count=4, device="cuda"):
    """How many workers start by themselves on `count` cores, if a step takes `seconds` to make."""
    ticks = iter(np.arange(1000) * seconds)
    monkeypatch.setattr(workers, "perf_counter", ticks.__next__)
    monkeypatch.setattr(workers, "_TRIAL_SECONDS", 2.5 * seconds)
    monkeypatch.setattr(workers, "cores_per_rank", lambda ranks: count)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    batches = Batches(Splits(samples), Division(4), workers=None, device=device)
    assert len(list(batches.training(0, 5))) == 5
    return batches.workers


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, 3),
        ({"count": 1}, 0),
        ({"seconds": 0.001}, 0),
        ({"seconds": 0.007}, 2),
        ({"device": "cpu"}, 0),
        ({"device": "cpu", "count": 5}, 1),
    ],
)
def test_workers_start_where_they_pay_on_the_spare_cores(monkeypatch, options, expected):
    assert automatic(monkeypatch, list(torch.rand(16, 2)), **options) == expected


def test_no_workers_start_for_tensors_or_for_what_they_cannot_share(monkeypatch, tmp_path):
    (path := tmp_path / "rows.csv").write_text("x,label\n" + "0.5,a\n1.5,b\n" * 4)
    assert automatic(monkeypatch, table(str(path)).train, count=2) == 1
    assert automatic(monkeypatch, TensorDataset(torch.zeros(16, 2))) == 0
    assert automatic(monkeypatch, Noise()) == 0  # a user's code may keep state anywhere
    monkeypatch.setattr(workers, "_KNOWN_PACKAGES", workers._KNOWN_PACKAGES | {"tests"})
    assert automatic(monkeypatch, Noise()) == 3
    with path.open() as file:
        for held in (file, lambda: file, np.random.default_rng(), torch.ones(1, device="meta")):
            assert automatic(monkeypatch, Noise(held)) == 0


def test_workers_start_by_themselves_for_a_folder_of_pictures(monkeypatch, tmp_path):
    for index in range(8):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / f"{index}.png")
    assert automatic(monkeypatch, image_folder(str(tmp_path), size=8).train) == 3


@pytest.mark.parametrize(
    "environment, ranks, expected",
    [
        ({}, 1, 32),
        ({}, 4, 8),
        ({}, 64, 1),
        ({"LOCAL_WORLD_SIZE": 2}, 8, 16),
        ({"SLURM_CPUS_ON_NODE": 12, "SLURM_NNODES": 2}, 4, 6),
        ({"SLURM_CPUS_PER_TASK": 6, "SLURM_NTASKS": 4, "LOCAL_WORLD_SIZE": 4}, 4, 6),
        ({"SLURM_CPUS_PER_TASK": 24, "SLURM_NTASKS": 2, "LOCAL_WORLD_SIZE": 4}, 8, 6),
        ({"SLURM_CPUS_PER_TASK": 64}, 1, 32),
    ],
)
def test_a_rank_gets_its_share_of_the_jobs_cores(monkeypatch, environment, ranks, expected):
    monkeypatch.setattr(cores, "cpu_count", lambda: 32)
    monkeypatch.setattr(os, "environ", {name: str(x) for name, x in environment.items()})
    assert cores.cores_per_rank(ranks) == expected


def test_the_affinity_mask_limits_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert cores.cores_per_rank(1) == 1
