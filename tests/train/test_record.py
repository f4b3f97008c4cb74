"""A run knows what it learned on, says so, and loses nothing."""

import json
import os
import shutil
import signal
from functools import partial

import pytest
import torch
from torch import nn

from distill import DistillError, Pruning, Stage, Trainer, losses
from distill.data import Images, Splits, table
from distill.errors import ConfigError, ExportError, Interrupted
from tests.train.test_resume import at_step

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")


def network(width, classes=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, classes))


def write(path, names=("ant", "bee", "cat"), rows=60, first=0):
    """Row `i` is of class `i % 3`, and its features point at that class."""
    lines = [
        f"{','.join(str(int(k == i % 3) + i / 1000) for k in range(3))},{names[i % 3]}"
        for i in range(rows)
        if i % 3 >= first
    ]
    path.write_text("\n".join(["a,b,c,label", *lines]))
    return str(path)


def build(folder, data=None, teacher=None, student=None, **settings):
    data = data or table(str(folder / "train.csv"), validation=0.2)
    teacher, student = teacher or network(16), student or network(8)
    settings = {"epochs": 2, "progress": False, "device": "cpu"} | settings
    return Trainer(teacher, student, data, output_dir=folder / "run", **settings)


@pytest.fixture
def run(tmp_path):
    write(tmp_path / "train.csv")
    build(tmp_path).fit()
    return tmp_path


def contents(folder):
    files = (x for x in (folder / "run").rglob("*") if x.is_file() and "events" not in x.name)
    return {file: file.read_bytes() for file in files}


def test_the_record_and_the_export_name_the_task_and_the_classes(run):
    record = json.loads((run / "run/run.json").read_text())
    assert (record["version"], record["task"]) == (1, "classes")
    assert record["classes"] == ["ant", "bee", "cat"]
    assert {name: x["samples"] for name, x in record["data"].items()} == {
        "train": 48,
        "validation": 12,
    }
    about = json.loads((build(run).export().parent / "student.json").read_text())
    assert (about["task"], about["classes"], about["preprocess"]) == (
        "classes",
        record["classes"],
        None,
    )


CHANGES = {
    "a class renamed": (lambda x: write(x / "train.csv", ("zebra", "bee", "cat")) and {}, "zebra"),
    "labels swapped": (
        lambda x: write(x / "train.csv", ("bee", "ant", "cat")) and {},
        "data has changed",
    ),
    "more rows": (lambda x: write(x / "train.csv", rows=90) and {}, "had 48 samples, and has 72"),
    "another teacher": (lambda _: {"teacher": network(16, seed=1)}, "teacher's weights are not"),
    "preprocessing": (lambda _: {"student_preprocess": torch.tanh}, "preprocessed the student's"),
    "the teacher's preprocessing": (
        lambda _: {"student_preprocess": None, "teacher_preprocess": torch.tanh},
        "preprocessed",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_stops_at_any_change_and_touches_nothing(run, change):
    make, message = CHANGES[change]
    before, options = contents(run), make(run)
    with pytest.raises(DistillError, match=message):
        build(run, epochs=3, **options).fit(resume=True, config="changed")
    assert contents(run) == before


def test_a_resume_takes_the_same_data_from_another_place_and_other_test_data(run):
    moved = shutil.move(run / "train.csv", run / "moved.csv")
    data = table(str(moved), validation=0.2, test=write(run / "test.csv", rows=9))
    assert "accuracy" in build(run, data, epochs=3).fit(resume=True)["student"]


def test_scoring_on_data_that_lacks_a_class_keeps_the_runs_numbers(tmp_path):
    write(tmp_path / "train.csv")
    adam = partial(torch.optim.Adam, lr=0.05)
    build(tmp_path, epochs=40, pretrain=Stage(), optimizer=adam).fit()
    other = write(tmp_path / "other.csv", first=1)
    trainer = build(tmp_path, table(other, None, other), pretrain=Stage())
    trainer.load()
    assert trainer.evaluate()["student"]["accuracy"] == 1


def test_evaluate_and_export_stop_at_what_they_depend_on(run):
    with pytest.raises(ConfigError, match="preprocessed the student's"):
        build(run, student_preprocess=torch.tanh).export()
    trainer = build(run, teacher=network(16, seed=1))
    trainer.load()
    assert trainer.export().exists()
    with pytest.raises(ConfigError, match="teacher's weights are not"):
        trainer.evaluate()
    numbers = Splits([(torch.randn(3), torch.randn(3))] * 4)
    with pytest.raises(ConfigError, match="task 'classes', but this data's is 'regression'"):
        build(run, numbers).load()


def test_a_damaged_record_is_refused(run):
    (run / "run/run.json").write_text((run / "run/run.json").read_text()[:-30])
    with pytest.raises(DistillError, match="as a run's record"):
        build(run)


def test_a_run_says_what_it_read_and_scores_the_start(tmp_path, capsys):
    images = [(torch.randint(255, (1, 6, 6), dtype=torch.uint8), i % 2) for i in range(10)]
    data = Splits(images, images[:4], classes=["no", "yes"], notes=("Skipped a file.",))
    teacher, student = (nn.Sequential(nn.Flatten(), nn.Linear(n * n, 2)) for n in (6, 3))
    with torch.no_grad():
        logits = student(Images(3)(torch.stack([x for x, _ in images[:4]]) / 255))
    expected = float(nn.functional.cross_entropy(logits, torch.tensor([0, 1, 0, 1])))
    options = {"student_preprocess": Images(3), "progress": True}
    metrics = build(tmp_path, data, teacher, student, **options).fit()
    assert metrics["start"]["loss"] == pytest.approx(expected) != metrics["student"]["loss"]
    said = capsys.readouterr().err.partition("student :")[0]
    for part in (
        "10 train, 4 test samples",
        "Task: classes",
        "Classes (2): no, yes",
        "Skipped a file.",
        "teacher gets [10, 1, 6, 6], the student gets [10, 1, 3, 3]",
        "Before training, the student's accuracy is",
    ):
        assert part in said


def test_the_start_survives_a_resume(tmp_path):
    write(tmp_path / "train.csv")
    with at_step(1, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(Interrupted):
        build(tmp_path).fit()
    start = json.loads((tmp_path / "run/metrics.json").read_text())["start"]
    assert build(tmp_path, student=network(8, seed=5)).fit(resume=True)["start"] == start


def test_named_classes_follow_the_teachers_own_order(tmp_path):
    teacher = nn.Linear(3, 3, bias=False)
    teacher.weight.data = torch.eye(3)[[2, 0, 1]]
    teacher.config = type("Config", (), {"id2label": {0: "CAT", 1: "ANT", 2: "BEE"}})
    write(tmp_path / "train.csv")
    assert build(tmp_path, teacher=teacher).fit()["teacher"]["accuracy"] == 1
    classes = json.loads((tmp_path / "run/run.json").read_text())["classes"]
    assert [name.lower() for name in classes] == ["cat", "ant", "bee"]


def test_a_head_that_does_not_fit_the_classes(tmp_path, capsys):
    write(tmp_path / "train.csv")
    with pytest.raises(ConfigError, match="student has 10 outputs, but the data has 3 classes"):
        build(tmp_path, teacher=network(16, 10), student=network(8, 10))
    with pytest.raises(ConfigError, match="teacher has 10 outputs"):
        build(tmp_path, teacher=network(16, 10), pretrain=Stage())
    metrics = build(tmp_path, teacher=network(16, 10)).fit()
    assert "accuracy" not in metrics["teacher"] and "is not scored" in capsys.readouterr().err


def test_a_trained_student_outlives_a_resume_without_checkpoints(run):
    shutil.rmtree(run / "run/checkpoints")
    student = (run / "run/student.safetensors").read_bytes()
    loaded = build(run)
    loaded.load()
    for trainer in (build(run), loaded):
        with pytest.raises(ConfigError, match="would overwrite the trained student"):
            trainer.fit(resume=True)
    assert (run / "run/student.safetensors").read_bytes() == student


def test_a_pruned_student_may_be_trained_and_is_then_not_pruned_anew(tmp_path):
    write(tmp_path / "train.csv")
    make = partial(build, tmp_path, student=Pruning(0.5))
    make().prune()
    make().fit(resume=True)
    with pytest.raises(ConfigError, match="would overwrite the trained student"):
        make().prune(resume=True)


def test_an_export_replaces_only_an_earlier_export(run):
    trainer, before = build(run), contents(run)
    with pytest.raises(ExportError, match="would be overwritten"):
        trainer.export("safetensors", run / "run")
    assert contents(run) == before
    assert trainer.export("safetensors", run / "out") == trainer.export("safetensors", run / "out")


def test_a_store_that_the_user_named_stays_and_all_files_follow_the_umask(tmp_path):
    write(tmp_path / "train.csv")
    (tmp_path / "run").mkdir()
    before = os.umask(0o027)
    try:
        trainer = build(tmp_path, store=str(tmp_path / "run/teacher_store.sqlite"), baseline=True)
        trainer.fit(), trainer.export(), trainer.export("torch")
    finally:
        os.umask(before)
    modes = {file.name: file.stat().st_mode & 0o777 for file in contents(tmp_path)}
    assert "teacher_store.sqlite" in modes and set(modes.values()) == {0o640}, modes


@pytest.mark.parametrize("student", [network(8), Pruning(0.5)], ids=["module", "pruned"])
def test_merged_is_the_trained_program_after_pretraining_and_pruning(tmp_path, student):
    write(tmp_path / "train.csv")
    trainer = build(tmp_path, student=student, pretrain=Stage(1))
    merged = trainer.merged
    if isinstance(student, nn.Module):
        merged.add_loss(losses.L1(), "output", "output", name="mine")
    trainer.fit()
    x, labels = torch.randn(2, 3), torch.tensor([0, 1])
    assert merged is trainer.merged and merged.student is trainer.student and merged.step > 0
    result = merged(x, labels=labels, teacher_input=x)
    assert torch.equal(result.output, trainer.student(x))
    assert ("mine" in result.terms) == isinstance(student, nn.Module)


def test_an_untrained_student_does_not_replace_the_runs_export(run):
    trainer = build(run)
    trainer.load()
    trainer.export()
    with pytest.raises(ExportError, match="Call load"):
        build(run).export()


def test_labels_that_only_a_collate_fn_finds_are_renumbered_too(tmp_path):
    def collate(samples):
        return torch.stack([x["x"] for x in samples]), torch.tensor([x["y"] for x in samples])

    def data(names):
        order = ["ant", "bee", "cat"]
        samples = [{"x": torch.eye(3)[order.index(name)], "y": i} for i, name in enumerate(names)]
        return Splits(samples, samples, classes=names, collate_fn=collate)

    options = {"epochs": 40, "pretrain": Stage(), "optimizer": partial(torch.optim.Adam, lr=0.05)}
    build(tmp_path, data(["ant", "bee", "cat"]), **options).fit()
    trainer = build(tmp_path, data(["cat", "ant", "bee"]), **options)
    trainer.load()
    assert trainer.evaluate()["student"]["accuracy"] == 1


def test_a_teacher_that_will_be_trained_is_checked_and_stays_in_fp32_until_then(tmp_path):
    write(tmp_path / "train.csv")
    with pytest.raises(ConfigError, match="teacher cannot be trained first: it is frozen"):
        build(tmp_path, teacher=network(16).requires_grad_(False), pretrain=Stage())
    trainer = build(tmp_path, pretrain=Stage(), teacher_precision="bf16")
    trainer.evaluate()
    assert trainer.teacher[0].weight.dtype is torch.float32
    trainer.fit()
    assert trainer.teacher[0].weight.dtype is torch.bfloat16


def test_a_damaged_student_is_not_loaded(run):
    path = run / "run/student.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-3] + bytes([content[-3] ^ 1]) + content[-2:])
    with pytest.raises(DistillError, match="it is damaged"):
        build(run).load()
