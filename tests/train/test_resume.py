"""Nothing is lost: signals, kills, a full disk, and checkpoints of earlier formats."""

import multiprocessing
import os
import random
import resource
import signal
import time
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from distill import DistillError, Stage
from distill.errors import Interrupted, WriteError
from distill.train.devices.ranks import Ranks
from distill.train.files.checkpoints import Checkpoint, Progress
from tests.by_hand import close
from tests.train import problems

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
bit_equal = partial(close, rtol=0, atol=0)


def outcome(folder):
    files = [
        "student.safetensors",
        "checkpoints/last.safetensors",
        "checkpoints/baseline_last.safetensors",
    ]
    return [load_file(folder / name) for name in files if (folder / name).exists()]


def at_step(number, action):
    """Counts the steps of every optimiser."""
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == number:
            action()

    return register_optimizer_step_post_hook(count)


KINDS = {
    "workers": {"workers": 1},
    "every phase": {
        "baseline": True,
        "pretrain": Stage(1),
        "stages": {"a": Stage(1, losses="state"), "b": Stage(2)},
    },
    "one cycle": {"scheduler": lambda x, steps: lr_scheduler.OneCycleLR(x, 0.1, total_steps=steps)},
    "plateau": {
        "scheduler": lambda x, _: lr_scheduler.ReduceLROnPlateau(x, patience=0),
        "patience": 2,
    },
    "fp16": {"precision": "fp16"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_stopped_again_and_again_equals_an_unbroken_one(tmp_path, device, kind):
    build = partial(problems.trainer, rough=True, device=device, **KINDS[kind])
    handler = signal.getsignal(signal.SIGINT)
    build(tmp_path / "whole").fit()
    for stops, number in enumerate([signal.SIGINT, signal.SIGTERM] * 9):
        with at_step(2, partial(signal.raise_signal, number)):
            try:
                build(tmp_path / "broken").fit(resume=bool(stops))
                break
            except Interrupted as error:
                assert error.signal == number and "resume=" in str(error)
    assert stops >= 3 and signal.getsignal(signal.SIGINT) is handler
    bit_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))


class WarmingUp(problems.Tagger):
    """It scales its input by the number of steps that it has trained for."""

    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x * min(self.steps / 9, 1))


def test_a_counter_in_the_student_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(problems, "Tagger", WarmingUp)
    problems.trainer(tmp_path / "whole").fit()
    with at_step(4, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(Interrupted):
        problems.trainer(tmp_path / "broken").fit()
    problems.trainer(tmp_path / "broken").fit(resume=True)
    bit_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))


def test_a_resumed_run_keeps_its_recipe_when_the_default_has_changed(tmp_path, monkeypatch):
    build = partial(problems.trainer, losses="auto")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("distill.matching.pairs.hints", lambda *_: ())
        build(tmp_path / "whole").fit()
        with at_step(4, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(Interrupted):
            build(tmp_path / "broken").fit()
    resumed = build(tmp_path / "broken")
    assert "hint_1" in str(resumed.merged)
    resumed.fit(resume=True)
    bit_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))


def run_on(folder, started):
    trainer = problems.trainer(folder, rough=True, epochs=60, checkpoint_every=1, validate_every=5)
    at_step(1, lambda: started.send(True))
    trainer.fit(resume=True)


def test_twenty_kills_at_random_moments(tmp_path):
    """A checkpoint is written at every step, so many of the kills fall within a write."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])

    def start(name):
        ours, theirs = context.Pipe()
        process = context.Process(target=run_on, args=(tmp_path / name, theirs))
        process.start()
        theirs.close()
        ours.recv()
        return process

    for _ in range(20):
        process = start("broken")
        time.sleep(random.uniform(0, 0.05))
        process.kill()
        process.join()
    assert not (tmp_path / "broken/student.safetensors").exists()
    for process in [start("broken"), start("whole")]:
        process.join()
    assert len(outcome(tmp_path / "whole")) == 2
    bit_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))


@pytest.mark.filterwarnings("ignore")  # TensorBoard's own thread meets the limit too
def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    build, limits = (
        partial(problems.trainer, rough=True, checkpoint_every=2),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    build(tmp_path / "whole").fit()
    size = (tmp_path / "whole/checkpoints/last.safetensors").stat().st_size
    fill = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size // 2, limits[1]))
    try:
        with at_step(5, fill), pytest.raises(WriteError, match="still whole"):
            build(tmp_path / "broken").fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(x.name for x in (tmp_path / "broken/checkpoints").glob("[!.]*")) == [
        "best.safetensors",
        "last.safetensors",
    ]
    build(tmp_path / "broken").fit(resume=True)
    bit_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))


def test_a_live_run_cannot_be_resumed_beside_itself(tmp_path):
    def intrude():
        with pytest.raises(DistillError, match="still running"):
            problems.trainer(tmp_path).fit(resume=True)
        os.mkdir(tmp_path / "tried")

    with at_step(1, intrude):
        problems.trainer(tmp_path).fit()
    assert (tmp_path / "tried").exists()


def test_a_checkpoint_holds_no_teacher(tmp_path):
    trainer = problems.trainer(tmp_path)
    trainer.fit()
    keys = load_file(tmp_path / "checkpoints/last.safetensors").keys()
    weights = {key for key in keys if not key.startswith("optimizer/")}
    assert weights == set(trainer.merged.state_dict())


def as_first_released(folder):
    """Rewrite a run as release 0.1.0 wrote it: checkpoints of format 3, and no record."""
    (folder / "run.json").unlink()
    for path in folder.glob("checkpoints/*.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = {key: file.metadata()[key] for key in ("format", "step", "progress")}
        tensors = {
            key.replace("callbacks/EMA/", "average/"): x for key, x in load_file(path).items()
        }
        save_file(tensors, path, metadata | {"distill_checkpoint": "3"})


def test_a_run_of_the_first_release_goes_on_as_it_would_have(tmp_path):
    build = partial(problems.trainer, rough=True, baseline=True)
    build(tmp_path / "whole").fit()
    with at_step(4, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(Interrupted):
        build(tmp_path / "old").fit()
    as_first_released(tmp_path / "old")
    build(tmp_path / "old").fit(resume=True)
    bit_equal(outcome(tmp_path / "old"), outcome(tmp_path / "whole"))
    assert not (tmp_path / "old/run.json").exists()


@pytest.mark.parametrize(
    ("version", "message"),
    [("2", "no release wrote"), ("5", "newer distill"), ("3", "it lacks student.cell")],
)
def test_a_checkpoint_of_another_format_or_model_is_refused(tmp_path, version, message):
    (tmp_path / "checkpoints").mkdir()
    metadata = {"distill_checkpoint": version, "step": "2", "progress": '{"step": 2}'}
    tensors = {"module.head.bias": torch.zeros(3)}
    save_file(tensors, tmp_path / "checkpoints/last.safetensors", metadata)
    with pytest.raises(DistillError, match=message):
        problems.trainer(tmp_path).fit(resume=True)


def test_no_damage_to_a_checkpoint_passes(tmp_path):
    problems.trainer(tmp_path, rough=True).fit()
    path, draws = tmp_path / "checkpoints/last.safetensors", random.Random(0)
    whole, original = path.read_bytes(), Checkpoint.load(path)
    damaged = [whole[:-1], whole[:-200] + bytes(200), whole[: len(whole) // 2], b""]
    for place in draws.sample(range(len(whole)), 300):
        flipped = whole[place] ^ 1 << draws.randrange(8)
        damaged.append(whole[:place] + bytes([flipped]) + whole[place + 1 :])
    refused = 0
    for content in damaged:
        (tmp_path / "damaged").write_bytes(content)
        try:
            loaded = Checkpoint.load(tmp_path / "damaged")
        except DistillError:
            refused += 1
        else:  # the flip was in padding, or in the name of the framework
            assert loaded.progress == original.progress
            bit_equal(loaded.weights | loaded.optimizer, original.weights | original.optimizer)
    assert refused >= 300


def test_the_checksum_of_format_4_stays_what_it_was(tmp_path):
    weights = {"student.weight": torch.arange(6.0).view(2, 3), "student.count": torch.tensor(3)}
    Checkpoint(weights, Progress()).save(tmp_path / "last.safetensors", Ranks())
    with safe_open(tmp_path / "last.safetensors", "pt") as file:
        assert file.metadata()["checksum"] == "2dc76b85aca4fd0e2b6572667d0a824c"
