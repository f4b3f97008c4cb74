"""The `distill` command, run in this process where that is enough."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch

pytest.importorskip("hydra")

from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distill.data import digits
from distill.models import RowRNN

QUICK = ("trainer.max_steps=3", "trainer.device=cpu")


def metrics(folder):
    by_model = json.loads((folder / "metrics.json").read_text())
    return {name: scores | {"latency_ms": None} for name, scores in by_model.items()}


def student():
    config = OmegaConf.load("run/config.yaml").student
    return RowRNN(list(config.channels), list(config.hidden))


def test_a_run_writes_its_folder(distill, tmp_path, capsys):
    distill("trainer.epochs=2", "trainer.device=cpu", "output_dir=run", "seed=3")
    folder, printed = tmp_path / "run", capsys.readouterr()
    scores = metrics(folder)
    assert list(scores) == ["teacher", "start", "student", "baseline"]
    assert scores["teacher"]["parameters"] >= 10 * scores["student"]["parameters"]
    for name, score in scores.items():
        assert f"{score['accuracy']:.2%}" in printed.out
        assert name == "start" or f"{name:<8}: 100%" in printed.err

    model = student().eval()
    model.load_state_dict(load_file(folder / "student.safetensors"))
    images, labels = digits().test.tensors
    assert scores["student"]["accuracy"] == pytest.approx(
        (model(images).argmax(1) == labels).double().mean()
    )

    text = (folder / "config.yaml").read_text()
    assert "${" not in text and OmegaConf.create(text).seed == 3
    with safe_open(folder / "checkpoints" / "last.safetensors", "pt") as checkpoint:
        assert checkpoint.metadata()["distill_checkpoint"] == "4"
        assert "terms.term_state.links.0.pairings.0.adapter.projection.weight" in set(
            checkpoint.keys()
        )
    tags = set(EventAccumulator(str(folder)).Reload().Tags()["scalars"])
    assert {f"student/terms/{name}" for name in OmegaConf.create(text).losses} <= tags
    assert {"teacher/loss", "baseline/loss", "student/accuracy"} <= tags


def test_the_baseline_is_the_student_without_its_teacher(distill, tmp_path):
    """Same weights, batches and steps: with only the labels' loss, the two are one."""
    weights = [f"losses.{name}.weight=0" for name in ("logits", "first_state", "state")]
    distill("trainer.epochs=2", "trainer.device=cpu", "output_dir=run", *weights)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    ours, alone = ([x.value for x in events.Scalars(f"{n}/loss")] for n in ("student", "baseline"))
    assert ours == pytest.approx(alone, rel=1e-3) and len(ours) > 1


def test_multirun_and_seeds(distill, tmp_path):
    distill("--multirun", "seed=1,2,1", "output_dir=sweep", "baseline=false", *QUICK)
    heads = [load_file(tmp_path / f"sweep/{n}/student.safetensors")["head.bias"] for n in range(3)]
    assert torch.equal(heads[0], heads[2]) and not torch.equal(heads[0], heads[1])
    assert "baseline" not in metrics(tmp_path / "sweep/0")


def test_a_trained_teacher_is_reused(distill, tmp_path):
    distill("output_dir=first", *QUICK)
    distill("output_dir=second", "teacher.weights=first/teacher.safetensors", "losses=kd", *QUICK)
    assert metrics(tmp_path / "first")["teacher"] == metrics(tmp_path / "second")["teacher"]
    assert not (tmp_path / "second/teacher.safetensors").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.precision=bf16", "scheduler=null"],
        ["trainer.precision=fp16", "optimizer=sgd"],
        ["~losses.labels", "student.hidden=[8,8]"],
        ["trainer=quick", "losses.state=null"],
    ],
)
def test_overrides(distill, tmp_path, overrides):
    distill(*overrides, *QUICK)
    (folder,) = (tmp_path / "runs").iterdir()
    assert OmegaConf.load(folder / "config.yaml").output_dir == str(folder)
    assert 0 <= metrics(folder)["student"]["accuracy"] <= 1


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


def test_an_experiment_that_only_changes_settings(distill, tmp_path):
    text = """\
        # @package _global_
        trainer: {max_steps: 2}
        student: {hidden: [7, 7]}
        losses: {state: {weight: 0.5}}
    """
    write(tmp_path / "mine/experiment/short.yaml", text)
    distill("--config-dir", "mine", "experiment=short", "output_dir=run")
    config = OmegaConf.load("run/config.yaml")
    assert student().head.in_features == 7
    assert config.losses.state.weight == 0.5 and "logits" in config.losses


def test_an_experiment_with_its_own_models_and_losses(distill, tmp_path):
    code = """\
        from torch import nn

        def mlp(width):
            layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)
            return nn.Sequential(nn.Flatten(), *layers)
    """
    text = """\
        # @package _global_
        teacher: {_target_: my_models.mlp, width: 32, pretrain: {epochs: 1}}
        student: {_target_: my_models.mlp, width: 4}
        losses:
          hint: {loss: {_target_: distill.losses.MSE}, student: "2", teacher: "2"}
    """
    write(tmp_path / "my_models.py", code)
    write(tmp_path / "mine/experiment/mlp.yaml", text)
    distill("--config-dir", "mine", "experiment=mlp", "output_dir=run", *QUICK)
    assert list(OmegaConf.load("run/config.yaml").losses) == ["hint"]
    assert load_file("run/student.safetensors")["1.weight"].shape == (4, 64)


def test_a_runs_config_repeats_it(distill, tmp_path):
    distill("output_dir=run", "seed=5", *QUICK)
    distill("--config-path", str(tmp_path / "run"), "--config-name", "config", "output_dir=again")
    assert metrics(tmp_path / "again") == metrics(tmp_path / "run")


@pytest.mark.parametrize("overrides", [(), ("losses.auto.target=null", "losses.auto.batches=2")])
def test_the_automatic_recipe_is_saved_as_a_config_that_repeats_it(distill, tmp_path, overrides):
    distill("losses=auto", "output_dir=run", *overrides, *QUICK)
    recipe = (tmp_path / "run/losses.yaml").read_text()
    assert ("target: labels" in recipe) != bool(overrides) and ("CKA" in recipe) == bool(overrides)
    write(tmp_path / "mine/experiment/pasted.yaml", "# @package _global_\n" + recipe)
    distill("--config-dir", "mine", "experiment=pasted", "output_dir=again", *QUICK)
    keys = [load_file(f"{run}/checkpoints/last.safetensors").keys() for run in ("run", "again")]
    assert keys[0] == keys[1] and "terms.step" in keys[0]
    if not overrides:
        assert metrics(tmp_path / "again") == metrics(tmp_path / "run")


def test_patterns_schedules_and_lists_beside_the_automatic_recipe(distill, tmp_path):
    text = """\
        # @package _global_
        losses:
          auto: {}
          cells:
            loss:
              _target_: distill.losses.CWD
              temperature: {_target_: distill.schedules.Linear, start: 4, end: 1}
            student: cells.*
            teacher: cells.*
            weight: {_target_: distill.schedules.Warmup, steps: 4, value: 8}
          flow:
            loss: {_target_: distill.losses.FSP}
            student: [features.2, features.5]
            teacher: [features.2, features.5]
            balance: true
    """
    write(tmp_path / "mine/experiment/more.yaml", text)
    distill("--config-dir", "mine", "experiment=more", "output_dir=run", *QUICK)
    events = EventAccumulator("run").Reload()
    assert events.Scalars("student/weights/cells/cells.1[0]")[0].value == 4
    assert {"student/terms/flow", "student/terms/hint_1"} <= set(events.Tags()["scalars"])


MISTAKES = {
    "experiment=fashion_vit data.folder=nowhere": "Cannot read nowhere/train-images",
    "losses=auto losses.auto.task=ranking": "In losses.auto: task is one of auto",
    "losses=auto losses.auto.batches=-1": "batches is 0 or more",
    "losses=auto losses.auto.mask=padding": "needs 'padding'",
    "+losses.state.axes=bxc": "In losses.state: The axes",
    "trainer.epoch=3": "trainer.epoch",
    "trainer.epochs=many": "could not be converted to Integer",
    "trainer.epochs=0": "trainer.epochs must be positive",
    "trainer.precision=fp8": "fp32, bf16, fp16",
    "trainer.device=gpu": "trainer.device=gpu",
    "trainer.device=cuda:99": "trainer.device=cuda:99",
    "trainer.epochs=[": "trainer.epochs=[",
    "+trainer.epoch=3": "no setting 'trainer.epoch'. Nearest: epochs",
    "+sead=3": "no setting 'sead'. Nearest: seed",
    "seed=-1": "seed is from 0",
    "seed=1,2": "--multirun",
    "losses=null": "losses= takes a name",
    "data=table": "Give data.train=",
    "data.augment=true": "data.augment is null, or has keys",
    "command=fly": "command is one of",
    "experiment=nothing": "digits",
    "losses.state.student=cell": "In losses.state: the student has no variable 'cell'.\nNearest",
    "losses.state.teacher=features": "'teacher_features' is",
    "losses.state.weight=heavy": "losses.state",
    "+losses.state.wieght=1": "wieght",
    "losses.logits.loss.temperature=0": "temperature must be a positive",
    "losses.logits.loss._target_=distill.losses.KDD": "KDD",
    "losses.labels.target=label": "needs 'label'",
    "losses.labels=3": "must be a mapping",
    "student.hidden=8": "list of positive widths",
    "+student.depth=2": "no setting 'student.depth'",
    "+student.columns=7": "the student fails on the example",
    "+student.classes=4": "same positions and classes",
    "teacher.pretrain=null": "teacher.weights=",
    "teacher.pretrain.lr=-1": "must be positive",
    "teacher.weights=nowhere": "Cannot read 'nowhere'",
    "optimizer.lr=-1": "Invalid learning rate",
    "optimizer.lr=${nothing}": "nothing",
    "data.warp=2": "warp is a number",
    "output_dir=/dev/null/run": "/dev/null/run",
}


def refusal(distill, folder, *arguments):
    """The message of a command that must stop, and leave `folder` empty."""
    with pytest.raises(SystemExit) as stopped:
        distill("output_dir=run", *arguments)
    assert not list(folder.iterdir())
    return stopped.value.code


@pytest.mark.parametrize("override", MISTAKES)
def test_a_mistake_gives_a_short_message_before_any_work(distill, tmp_path, override):
    message = refusal(distill, tmp_path, *override.split())
    assert MISTAKES[override] in message and len(message.splitlines()) <= 7, message


def test_broken_yaml_and_wrong_weights(distill, tmp_path):
    write(tmp_path / "mine/experiment/broken.yaml", "trainer: {epochs: 1\nseed: 2\n")
    with pytest.raises(SystemExit, match=r"broken.yaml"):
        distill("--config-dir", "mine", "experiment=broken")
    write(tmp_path / "mine/experiment/bare.yaml", "seed: 2\n")
    with pytest.raises(SystemExit, match="@package _global_"):
        distill("--config-dir", "mine", "experiment=bare")
    save_file({"module.head.bias": torch.zeros(10)}, "other.safetensors")
    with pytest.raises(
        SystemExit, match=r"it lacks features.0.weight.*the model lacks module.head.bias"
    ):
        distill("teacher.weights=other.safetensors")


def test_a_run_never_replaces_another(distill, tmp_path):
    distill("output_dir=run", *QUICK)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(SystemExit, match="already holds"):
        distill("output_dir=run", "seed=1", *QUICK)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_a_loss_that_diverges_is_named(distill):
    with pytest.raises(SystemExit, match=r"The student's loss '\w+' is (nan|inf) at step"):
        distill("optimizer=sgd", "optimizer.lr=1e38", "trainer.clip=null", *QUICK)


def test_as_a_process(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "distill", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    shown = run("--cfg", "job", "trainer.epochs=7")
    assert OmegaConf.create(shown.stdout).trainer.epochs == 7
    failed = run("trainer.epochs=x")
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert not list(tmp_path.iterdir())
