"""A user's callbacks, loggers, metrics, task and collate function, from the shell."""

import json
import sys

import pytest
import torch

pytest.importorskip("hydra")

from safetensors.torch import load_file

from distill.data import digits
from tests.cli.test_main import QUICK, metrics, student, write

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
CODE = """
    import torch
    from distill.callbacks import Callback
    from distill.data import Splits
    from distill.tasks import BaseTask, Regression

    SEEN = []

    class Steps(Callback):
        def __init__(self, every=1):
            self.every = every

        def on_step_end(self, state):
            if state.name == "student" and state.step % self.every == 0:
                SEEN.append(("step", state.step))

    class Log:
        def __init__(self, api_key=None):
            SEEN.append(("key", api_key))

        def log_metrics(self, metrics, step):
            SEEN.extend(("logged", name) for name in metrics)

    def largest(output, batch, scale=1):
        return scale * output.amax(1)

    def pairs():
        x = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
        samples = [(row, row.sum()[None]) for row in x]
        return Splits(samples[:16], samples[16:])

    def collate(samples, scale=1):
        SEEN.append(("scale", scale))
        inputs, labels = zip(*samples)
        return scale * torch.stack(inputs), torch.stack(labels)

    class Collate:
        def __call__(self, samples):
            return collate(samples, 3)

    def make_collate(scale):
        return lambda samples: collate(samples, scale)

    class Named(Regression):
        name = "named"

    class Unscored(BaseTask):
        pass

    def line():
        return torch.nn.Linear(3, 1)
"""
LINES = """teacher=custom teacher._target_=own_code.line teacher.allow_untrained=true student=custom
    student._target_=own_code.line data=custom data._target_=own_code.pairs output_dir=run
    trainer.batch_size=8""".split()


@pytest.fixture
def seen(tmp_path, monkeypatch):
    write(tmp_path / "own_code.py", CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("own_code").SEEN
    del sys.modules["own_code"]


def test_callbacks_and_loggers_run_and_may_change_on_resume(distill, seen, capsys):
    typed = (
        "callbacks.a._target_=own_code.Steps loggers.a._target_=own_code.Log loggers.a.api_key=k"
    )
    distill(*typed.split(), "output_dir=run", "baseline=false", *QUICK)
    assert [step for kind, step in seen if kind == "step"] == [1, 2, 3]
    assert {("key", "k"), ("logged", "student/loss"), ("logged", "student/accuracy")} <= set(seen)
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "%  " in line]
    assert rows == ["teacher", "start", "student"]

    seen.clear()
    distill("resume=run", "command=evaluate")  # it needs neither the logger nor its key
    distill("resume=run", "trainer.max_steps=7", "loggers.a=null", "callbacks.a.every=2")
    assert seen == [("step", 4), ("step", 6)]


def test_metrics_as_objects_and_as_functions(distill, seen, tmp_path):
    pytest.importorskip("torchmetrics")
    typed = """metrics.top._target_=torchmetrics.classification.MulticlassAccuracy
        metrics.top.num_classes=10 metrics.top.top_k=3 metrics.top.average=micro
        metrics.largest._target_=own_code.largest metrics.largest.scale=2"""
    distill(*typed.split(), "output_dir=run", "baseline=false", *QUICK)
    model, (images, labels) = student().eval(), digits().test.tensors
    model.load_state_dict(load_file("run/student.safetensors"))
    with torch.no_grad():
        logits, scores = model(images), metrics(tmp_path / "run")["student"]
    in_top = (logits.topk(3).indices == labels[:, None]).any(1)
    assert scores["top"] == pytest.approx(in_top.float().mean().item())
    assert scores["largest"] == pytest.approx(2 * logits.amax(1).mean().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("typed", "scale"),
    [
        ("collate", 1),
        ("collate collate_fn.scale=2", 2),
        ("Collate", 3),
        ("make_collate collate_fn.scale=4", 4),
    ],
)
def test_a_collate_function(distill, seen, typed, scale):
    distill(*LINES, *f"collate_fn._target_=own_code.{typed}".split(), *QUICK)
    assert set(seen) == {("scale", scale)}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("data.task=regression", "regression"),
        ("data.task._target_=own_code.Named", "named"),
        ("data=table data.train=a.csv data.task._target_=own_code.Named", "named"),
    ],
)
def test_a_task_for_any_reader(distill, seen, tmp_path, typed, name):
    write(tmp_path / "a.csv", "a,b,c,label\n" + "1,2,3,4\n2,1,0,7\n" * 10)
    is_table = typed.startswith("data=table")
    lines = [text for text in LINES if not (is_table and text.startswith("data"))]
    distill(*lines, *typed.split(), *QUICK)
    assert json.loads((tmp_path / "run/run.json").read_text())["task"] == name
    distill("resume=run", "trainer.max_steps=4")
    assert "mse" in metrics(tmp_path / "run")["student"]


def test_a_task_without_scores(distill, seen, tmp_path, capsys):
    typed = "data.task._target_=own_code.Unscored losses.auto.target=null baseline=false"
    distill(*LINES, *typed.split(), *QUICK)
    distill("resume=run", "command=evaluate")
    assert capsys.readouterr().out.count("parameters") >= 2
    assert metrics(tmp_path / "run")["student"]["parameters"] == 4


MISTAKES = {
    "callbacks.a._target_=own_code.Log": "callbacks.a must build a Callback",
    "callbacks.a._target_=own_code.Steps callbacks.a.evry=2": "Nearest: every",
    "loggers.a._target_=own_code.Steps": "log_metrics",
    "loggers.a=null": "no setting 'loggers.a'",
    "collate_fn.scale=2": "collate_fn._target_=",
    "collate_fn._target_=own_code.collate collate_fn.scal=2": "Nearest: scale",
    "data.task=regresion": "regression",
    "data.task._target_=own_code.Steps": "data.task must build a BaseTask",
}


@pytest.mark.parametrize("typed", MISTAKES)
def test_a_mistake_in_them_is_named(distill, seen, tmp_path, typed):
    with pytest.raises(SystemExit) as stopped:
        distill(*LINES, *typed.split())
    assert MISTAKES[typed] in stopped.value.code and not (tmp_path / "run").exists()
