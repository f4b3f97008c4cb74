"""What may be typed beside `resume=`, and what `command=export` must not replace."""

import shutil
from pathlib import Path

import pytest

pytest.importorskip("hydra")

from tests.cli.test_commands import saved_model
from tests.cli.test_main import QUICK

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
FIRST = ("output_dir=run", "baseline=false", "trainer.log_every=5", *QUICK)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_overrides_do_not_rewrite_what_identifies_a_run(distill, configs):
    distill(*FIRST)
    before = contents("run")
    refused = """seed=1 data.warp=0.1 data.void=3 ~losses.state losses.state=null stages.more={}
        student={hidden:[4,4]} data=table experiment=fashion_vit optimizer.lr=${seed} overrides=[]
        trainer={epochs:3,batch_size:8} command=prune teacher.weights=run/teacher.safetensors"""
    for typed in refused.split():
        with pytest.raises(SystemExit, match="cannot change in a resumed run"):
            distill("resume=run", typed)
    with pytest.raises(SystemExit, match="export.folder=FOLDER"):
        distill("resume=run", "command=export", "output_dir=other")
    with pytest.raises(SystemExit, match="checkpoint=FILE"):
        distill("resume=run", "command=export", "student.weights=other")
    assert contents("run") == before

    (config,) = configs("resume=run", "seed=0", "trainer={epochs:3,batch_size:64}")
    assert (config.trainer.epochs, config.teacher["pretrain"]["epochs"]) == (3, 100)
    distill("resume=run", "trainer.log_every=7")
    assert configs("resume=run")[0].trainer.log_every == 7
    assert configs("resume=run", *FIRST)[0].trainer.log_every == 5


def test_a_typed_path_leads_from_where_it_was_typed(distill, configs, tmp_path, monkeypatch):
    distill(*FIRST)
    for name in ("a.csv", "text"):
        (tmp_path / "run" / name).touch()
    monkeypatch.chdir("run")
    typed = "data=table", "data.train=[a.csv]", "data.text=text"
    (config,) = configs("resume=.", "command=evaluate", *typed)
    assert (config.data["train"], config.data["text"]) == ([str(tmp_path / "run/a.csv")], "text")


def test_an_export_replaces_no_trained_student(distill, tmp_path):
    distill(*FIRST)
    shutil.copytree("run", "other")
    (tmp_path / "link").symlink_to("kept")
    distill("command=export", "resume=run", "export.folder=kept")  # only the config protects it
    before = contents(tmp_path)
    for typed in (
        "resume=run export.folder=run checkpoint=best",
        "resume=run export.folder=other",
        "student.weights=kept/student.safetensors export.folder=kept",
        "student.weights=kept/student.safetensors export.folder=run/../link",
        "student.weights=run/student.safetensors teacher.weights=link/student.safetensors "
        "export.folder=kept",
    ):
        with pytest.raises(SystemExit, match=r"would (replace|be overwritten).*export.folder"):
            distill("command=export", *typed.split())
    assert contents(tmp_path) == before
    for _ in range(2):  # an earlier export may be replaced
        distill("command=export", "student.weights=kept/student.safetensors", "export.folder=out")
    assert (tmp_path / "out/student.safetensors").exists()


def test_an_export_replaces_no_hugging_face_folder_that_it_reads(distill, tmp_path, reviews):
    for folder in ("teacher", "models/student"):
        saved_model(tmp_path / folder)
    distill(*reviews, "student=huggingface", "student.name=models/student", "losses=kd", *QUICK)
    before = contents("models")
    with pytest.raises(SystemExit, match="which student.name reads"):
        distill("command=export", "resume=run", "export.format=huggingface", "export.folder=models")
    assert contents("models") == before


def test_evaluation_takes_the_runs_task_and_refuses_another_teacher(distill):
    distill(*FIRST, "losses=auto", "losses.auto.task=classes")
    distill("resume=run", "command=evaluate")
    distill(*FIRST[1:], "output_dir=other", "seed=1")
    with pytest.raises(SystemExit, match="teacher"):
        distill("resume=run", "command=evaluate", "teacher.weights=other/teacher.safetensors")


def test_a_damaged_config_or_a_lost_record_is_refused_in_one_line(distill, capsys):
    distill(*FIRST)
    whole = Path("run/config.yaml").read_bytes()
    capsys.readouterr()
    for damaged in (b"", b"- a", b"\xff\xfe", b"a: [", whole[: whole.index(b"\nlosses:")]):
        Path("run/config.yaml").write_bytes(damaged)
        with pytest.raises(SystemExit, match="config.yaml is damaged"):
            distill("resume=run")
    Path("run/config.yaml").write_bytes(whole)
    Path("run/run.json").unlink()
    with pytest.raises(SystemExit, match="has lost the run.json"):
        distill("resume=run", "command=export")
    assert capsys.readouterr().err == ""
