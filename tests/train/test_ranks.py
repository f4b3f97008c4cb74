"""Two real processes under DDP and FSDP2 against one."""

import shutil
import signal
import statistics
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from distill import Stage, Trainer
from distill.cli.launch import launch
from distill.errors import InputError, Interrupted
from tests.by_hand import close
from tests.merged.test_dropped_layers import Stack
from tests.train import problems
from tests.train.test_resume import at_step

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")


class Median:
    """A metric that knows nothing of ranks."""

    def reset(self):
        self.values = []

    def update(self, probabilities, labels):
        self.values += probabilities[range(len(labels)), labels].tolist()

    def compute(self):
        return statistics.median(self.values)


# In the first stage, no loss reaches the head, nor the output of the block that it reads from.
STAGES = {"hints": Stage(1, losses=["state", "inner"]), "rest": Stage(2, freeze="cell")}
BALANCED = partial(problems.attach, balance=True)
METRICS = {"median": Median()}
with suppress(ImportError):
    from torchmetrics import AUROC

    METRICS["auc"] = AUROC("multiclass", num_classes=3)
RUNS = {
    "plain": {"baseline": True, "losses": BALANCED, "metrics": METRICS},
    "everything": {
        "accumulate": 3,
        "losses": BALANCED,
        "stages": STAGES,
        "pretrain": Stage(1),
        "ema": 0.5,
        "patience": 5,
    },
}


def check_dropped_layers(folder, device):
    """Each rank drops other layers, and all must still balance alike."""
    data = list(zip(torch.ones(8, 4), torch.arange(8) % 3, strict=True))
    settings = {"batch_size": 4, "max_steps": 14, "progress": False, "device": device}
    trainer = Trainer(Stack(8), Stack(6, "python"), data, output_dir=folder / "drops", **settings)
    trainer.fit()
    balances = [term.balance for term in trainer.merged.terms.all() if term.balance]
    every = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(every, [(x.calls, float(x.influence)) for x in balances])
    assert every[0] == every[-1] and min(every[0])[0] < 14


def on_each_rank(folder, device, strategy):
    build, scores = partial(problems.trainer, device=device, strategy=strategy), {}
    for name, settings in RUNS.items():
        trainer = build(folder / name, **settings)
        scores[name] = trainer.fit()
    if strategy == "ddp":
        check_dropped_layers(folder, device)
    sharded = [
        hasattr(model.head.weight, "full_tensor") for model in (trainer.teacher, trainer.student)
    ]
    assert sharded == [strategy == "fsdp"] * 2

    build = partial(build, rough=True, log_every=1)
    build(folder / "whole").fit()
    # One rank alone gets the signal, and has another idea of the folder.
    last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    time.sleep(last)
    with (
        at_step(4, partial(signal.raise_signal, signal.SIGTERM) if last else int),
        pytest.raises(Interrupted),
    ):
        build(folder / ("broken" if trainer.leads else "elsewhere")).fit()
    if trainer.leads:
        shutil.copytree(folder / "broken", folder / "moved")
    torch.distributed.barrier()
    build(folder / "broken").fit(resume=True)
    return scores


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_equal_one_process(tmp_path, device, strategy):
    count = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    scores = launch(partial(on_each_rank, tmp_path, device, strategy), count)
    for name, settings in RUNS.items():
        whole = settings | {"accumulate": 1}
        expected = problems.trainer(tmp_path / f"one-{name}", device=device, **whole).fit()
        close(*(load_file(tmp_path / x / "student.safetensors") for x in (name, f"one-{name}")))
        for model, own in expected.items():
            assert scores[name][model] == pytest.approx(
                own | {"latency_ms": scores[name][model]["latency_ms"]}, rel=1e-4
            )
        assert len(list((tmp_path / name).glob("events*"))) == 1
    close(
        *(load_file(tmp_path / x / "student.safetensors") for x in ("broken", "whole")),
        rtol=0,
        atol=0,
    )
    assert not (tmp_path / "elsewhere").exists()

    # One process opens what the ranks wrote, and goes on from it.
    alone = problems.trainer(tmp_path / "whole", device=device, rough=True)
    alone.load("last")
    close(alone.student.cpu().state_dict(), load_file(tmp_path / "whole/student.safetensors"))
    assert problems.trainer(tmp_path / "moved", device=device, rough=True).fit(resume=True)
    assert not list(tmp_path.glob("moved/checkpoints/last.*.shards"))
    parts = sorted(tmp_path.glob("whole/checkpoints/last.*.shards/*"))
    assert [x.suffix for x in parts] == [".safetensors"] * count * (strategy == "fsdp")
    if parts:
        parts[-1].unlink()
        with pytest.raises(InputError, match="lacks a part of"):
            alone.load("last")
