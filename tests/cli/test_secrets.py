"""Tokens stay out of a run's files, and the run still resumes as the same run."""

import os
import subprocess
import sys
from unittest import mock

import pytest

pytest.importorskip("hydra")

from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from distill.cli import overrides, secrets
from tests.cli.test_main import write
from tests.cli.test_overrides import experiment

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
SECRET = "dummy-4f9a1c"
MODELS = """
    from torch import nn

    def model(fail=False, **options):
        if fail:
            raise OSError(f"{options} was refused")
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    def prepare(images, token):
        return images

    def loss(student, teacher, token):
        return (student - teacher).square().mean()
"""


@pytest.fixture
def custom(tmp_path):
    write(tmp_path / "private_models.py", MODELS)
    models = [
        f"{role}{key}"
        for role in ("teacher", "student")
        for key in ("=custom", "._target_=private_models.model")
    ]
    rest = "teacher.allow_untrained=true losses=kd baseline=false trainer.epochs=1"
    return [*models, *rest.split(), "trainer.max_steps=2", "trainer.device=cpu", "output_dir=run"]


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


def saved(folder="run"):
    return OmegaConf.to_container(OmegaConf.load(f"{folder}/config.yaml"))


TYPED = [
    f"teacher.token={SECRET}",
    f"+teacher.apiKey='{SECRET}, quoted'",
    f"teacher.storage_options={{key:{SECRET},anon:false}}",
    f"student={{password:{SECRET},pin:3}}",
    f"teacher.urls=['https://me:{SECRET}@example.invalid/a','s3://b/c?v=1&sig={SECRET}']",
]


def test_typed_secrets_reach_the_model_and_no_file(distill, configs, custom, tmp_path):
    (first,) = configs(*custom, *TYPED)
    assert first.teacher["token"] == first.student["password"] == SECRET
    assert first.teacher["apiKey"] == f"{SECRET}, quoted"
    assert first.teacher["storage_options"] == {"key": SECRET, "anon": False}
    assert first.teacher["urls"][0] == f"https://me:{SECRET}@example.invalid/a"
    distill(*custom, *TYPED)
    assert not leaks(tmp_path / "run") and "@example.invalid/a" in saved()["teacher"]["urls"][0]

    with pytest.raises(SystemExit, match=r"give teacher.token=.*teacher.urls=.*student.password="):
        distill("resume=run")
    renewed = [text.replace(SECRET, SECRET + "2") for text in TYPED]
    for typed in (renewed, [*custom, *renewed]):
        assert configs("resume=run", *typed)[0].teacher["urls"][1].endswith(SECRET + "2")
    distill("resume=run", *TYPED, "trainer.max_steps=3")
    distill("resume=run", *TYPED, "command=export")
    assert not leaks(tmp_path / "run")
    for changed in (("example.invalid", "other.invalid"), ("pin:3", "pin:4")):
        with pytest.raises(SystemExit, match="cannot change"):
            configs("resume=run", *(text.replace(*changed) for text in TYPED))


def test_values_from_the_environment_stay_interpolations(
    distill, configs, custom, tmp_path, monkeypatch
):
    monkeypatch.setenv("MINE", SECRET)
    monkeypatch.setenv("RATE", "0.25")
    typed = [
        "teacher.login={name:${oc.env:MINE}}",
        "student.through=${teacher.login.name}",
        "student.whole=${teacher.login}",
        "student.mixed=${oc.env:MINE}/${trainer.epochs}/${now:%f}",
        "student.epochs=${trainer.epochs}",
        "student.moment=${now:%f}",
        "optimizer.lr='${oc.decode:${oc.env:RATE}}'",
    ]
    distill(*custom, *typed)
    assert not leaks(tmp_path / "run")
    moment = saved()["student"]["moment"]
    assert saved()["student"]["mixed"] == "${oc.env:MINE}/1/" + moment
    distill("resume=run", "trainer.epochs=2")
    assert not leaks(tmp_path / "run")
    (config,) = configs(*custom, *typed, "resume=run", "trainer.epochs=3")
    assert config.student["through"] == config.student["whole"]["name"] == SECRET
    assert (config.student["epochs"], config.student["moment"]) == (1, moment)
    assert (config.optimizer["lr"], config.trainer.epochs) == (0.25, 3)

    monkeypatch.setenv("RATE", "0.5")
    with pytest.raises(SystemExit, match=r"optimizer.lr cannot change.*RATE"):
        configs("resume=run")
    monkeypatch.delenv("MINE")
    with pytest.raises(SystemExit, match="set the environment variable MINE"):
        configs("resume=run")


def test_the_record_and_the_report_hold_no_secret_of_a_function(distill, custom, tmp_path):
    typed = ["losses.mine.teacher=output"]
    for key, function in (("teacher.preprocess", "prepare"), ("losses.mine.loss", "loss")):
        typed += [f"{key}={{_target_:private_models.{function},_partial_:true,token:{SECRET}}}"]
    distill(*custom, *typed)
    distill("resume=run", "command=export", *(text.replace(SECRET, SECRET + "2") for text in typed))
    assert not leaks(tmp_path / "run")


def test_a_secret_in_a_saved_config_is_gone_after_a_resume(distill, custom, tmp_path):
    distill(*custom)
    config = OmegaConf.load("run/config.yaml")
    config.teacher.token = SECRET
    config.overrides.append(f"+teacher.token={SECRET}")
    OmegaConf.save(config, "run/config.yaml")
    distill("resume=run")
    assert not leaks(tmp_path / "run")


def test_a_secret_in_a_file_and_a_swept_one(distill, custom, tmp_path):
    chosen = experiment(tmp_path, f"teacher: {{hf_token: {SECRET}}}")
    distill("-m", *chosen, *custom, f"student.token={SECRET}a,{SECRET}b")
    assert (tmp_path / "run/multirun.yaml").exists() and not leaks(tmp_path / "run")
    distill(*chosen, "resume=run/1", f"student.token={SECRET}b")


def test_a_launchers_files_hold_no_secret_even_after_an_error(custom, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    command = [sys.executable, "-m", "distill", "-m", "hydra/launcher=submitit_local", *custom]
    typed = [f"teacher.token={SECRET}", "teacher.secret=${oc.env:MINE}", "teacher.fail=true"]
    done = subprocess.run(
        [*command, *typed],
        cwd=tmp_path,
        env=os.environ | {"MINE": SECRET + "2"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "{'token': '***', 'secret': '***'} was refused" in done.stderr
    assert list((tmp_path / "run/.submitit").rglob("*.pkl")) and not leaks(tmp_path / "run")


@pytest.mark.parametrize(
    "argument",
    [
        "data.tokenizer=gpt2",
        "student.pad_token=PAD",
        "student.boi_token='<img>'",
        "student.max_tokens=5",
        "student.class_token=true",
        "teacher.token=true",
        "data.label_key=y",
        "losses.token.student=output",
        "metrics.auth._target_=a.b",
        "data.train=https://example.invalid/a@b",
        "data.train='photos/monkey=1'",
        "teacher.name=hf_hub:timm/resnet18",
        "data.train=sk-learn-digits-of-2024/task-0123456789abcdef0123456789",
        "--config-dir",
    ],
)
def test_what_is_no_secret_is_left_as_typed(argument):
    assert secrets.hidden_in_argument(argument) == argument


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.text(st.characters(codec="ascii", min_codepoint=32, exclude_characters="$<[?"))
    | st.integers()
)
def test_a_hidden_password_resolves_to_what_was_typed(password):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(os, "environ", {})
        typed = overrides.as_typed({"password": password, "other": [1.5, None, True, "a'\\"]})
        (override,) = overrides.parse([secrets.hidden_in_argument(f"data={typed}")])
        assert not password or override.value()["password"] != password
        resolved = OmegaConf.to_object(OmegaConf.create(override.value()))
    assert resolved == {"password": password, "other": [1.5, None, True, "a'\\"]}


@pytest.mark.parametrize(
    "prefix", ["hf_", "sk-", "sk-proj-a_b-", "ghp_", "github_pat_11A_", "glpat-", "xoxb-12-"]
)
def test_a_token_that_shows_its_issuer_is_hidden_under_any_key(configs, custom, prefix):
    token = prefix + "Dummy0" * 7
    with mock.patch.dict(os.environ):
        assert "Dummy0" not in secrets.hidden_in_argument(f"teacher.login='Bearer {token}'")
    assert configs(*custom, f"teacher.login={token}")[0].teacher["login"] == token
