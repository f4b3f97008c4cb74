"""The advice in a message works when it is pasted into a shell."""

import re
import subprocess

import pytest

pytest.importorskip("hydra")

from distill.cli import advice, overrides
from distill.cli.schema import PRUNED, Config
from tests.cli.test_main import QUICK, write

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
MODELS = """
    from torch import nn

    def mlp(outputs=2):
        return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, outputs))
"""
CUSTOM = (
    "teacher=custom teacher._target_=advised.mlp student=custom student._target_=advised.mlp "
    "baseline=false data=table"
)
READY = f"{CUSTOM} teacher.allow_untrained=true"
ONE_OUTPUT = "teacher.outputs=1 student.outputs=1"
FILES = {
    "plain.csv": "a,b,label\n" + "1,2,0\n3,4,1\n" * 10,
    "commas.csv": "a;b;label\n" + "1,5;2;0\n3,5;4;1\n" * 10,
    "marked.csv": "a,b,label\n" + "1,2,0\n3,4,1\n" * 10 + "1,1,-1\n",
    "legacy.csv": "\xe9,b,label\n" + "1,2,0\n3,4,1\n" * 10,
    "numbers.csv": "a,b,label\n" + "1,2,0.5\n3,4,1.25\n" * 10,
}
# A command that fails, and the start of the advice to take from its message.
CASES = [
    (f"{CUSTOM} data.train=plain.csv", "teacher.pretrain"),
    (f"{CUSTOM} data.train=plain.csv", "teacher.allow_untrained="),
    (f"{READY} data.train=commas.csv", "data.decimal="),
    (f"{READY} data.train=legacy.csv", "data.encoding="),
    (f"{READY} teacher.outputs=3 student.outputs=3 data.train=marked.csv", "data.classes="),
    (f"{READY} {ONE_OUTPUT} data.train=numbers.csv", "data.task="),
    (
        f"{READY} {ONE_OUTPUT} data.train=plain.csv losses=kd losses.labels=null",
        "losses.logits.loss.sigmoid=",
    ),
    (f"{READY} data.train=plain.csv teacher.outputs=3 losses=kd", "losses.logits.vocabulary="),
]


def words_in_a_shell(text):
    printed = subprocess.run(
        ["bash", "-c", f"printf '%s\\n' {text}"], capture_output=True, text=True
    )
    return printed.stdout.splitlines()


@pytest.mark.parametrize(("command", "start"), CASES, ids=[start for _, start in CASES])
def test_a_failed_command_runs_with_the_advice_added(distill, tmp_path, command, start):
    write(tmp_path / "advised.py", MODELS)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, "cp1252")
    with pytest.raises(SystemExit) as stopped:
        distill(*command.split(), *QUICK)
    advised = re.search(rf"\S*{re.escape(start)}\S*", stopped.value.code)
    assert advised, stopped.value.code
    distill(*command.split(), *QUICK, *words_in_a_shell(advised[0].rstrip(".,")), "output_dir=run")
    assert (tmp_path / "run/student.safetensors").exists()


@pytest.mark.parametrize(
    ("python", "key", "value"),
    [
        ("optimize=False", "trainer.optimize", False),
        ("accumulate=1", "trainer.accumulate", 1),
        ("label=None", "data.label", None),
        ("decimal=','", "data.decimal", ","),
        ('classes=["a b","1","NaN","it\'s","c"]', "data.classes", ["a b", "1", "NaN", "it's", "c"]),
        ("multiple=1", "student.multiple", 1),
        ("ratio={'*': 0.35, 'layer.0': 0}", "student.ratio", {"*": 0.35, "layer.0": 0}),
        ("axes=('btc', 'bct')", "losses.x.axes", ["btc", "bct"]),
        ("axes=('b?c', 'bct')", "losses.x.axes", ["b?c", "bct"]),
        (
            "axes=('btc', Layout('btc', before=1))",
            "losses.x.axes",
            ["btc", {"axes": "btc", "before": 1}],
        ),
        ("RKD(angle=0)", "losses.x.loss.angle", 0),
    ],
)
def test_a_python_argument_becomes_an_override(python, key, value):
    losses = {"x": {"loss": {"_target_": "distill.losses.RKD"}}}
    config = Config(student={"_target_": PRUNED}, losses=losses)
    message = advice.for_run(f"In losses.x: {python}", config, ["label", "decimal", "classes"])
    (word,) = words_in_a_shell(message.removeprefix("In losses.x: "))
    (override,) = overrides.parse([overrides.lenient(word)])
    assert (override.key_or_group, override.value()) == (key, value)


def test_other_text_is_left_alone():
    text = "Cannot read data/label=1/a.csv: give data.label=y, seed=1, or fit(label=True)."
    assert advice.for_run(text, Config(), ["label", "seed"]) == text
