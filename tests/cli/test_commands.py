"""Users' models and data from the shell: train, resume, evaluate and export."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("hydra")

from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distill import DistillError
from distill.models import load_weights
from tests.by_hand import close
from tests.cli.test_main import QUICK, metrics, write
from tests.models import MLP
from tests.train.test_resume import at_step

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very"]
OWN_MODELS = """
    from torch import nn

    def mlp(width):
        return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))

    def worst(output, batch):
        return output.abs().amax(1)
"""


def saved_model(folder, kind="BertForSequenceClassification"):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = getattr(transformers, kind)
    model(
        model.config_class(**sizes, intermediate_size=8, bos_token_id=2, eos_token_id=3)
    ).save_pretrained(folder)
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(
        folder
    )
    return transformers


def test_a_hugging_face_teacher_into_a_bilstm_and_out_as_onnx(distill, tmp_path, reviews, capsys):
    runtime = pytest.importorskip("onnxruntime")
    saved_model(tmp_path / "teacher")
    distill(*reviews, "student=bilstm", "student.vocabulary=9", "student.hidden=4", *QUICK)
    assert "hint_1" in (tmp_path / "run/losses.yaml").read_text()
    for kind in ("onnx", "torch"):
        distill("command=export", "resume=run", f"export.format={kind}")
    from distill.models import BiLSTM

    student, ids = BiLSTM(9, 64, 4).eval(), torch.randint(9, (3, 11))
    student.load_state_dict(load_file("run/student.safetensors"))
    mask = (torch.arange(11) < torch.tensor([[11], [2], [7]])).long()
    feed = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
    close(
        torch.tensor(runtime.InferenceSession("run/export/student.onnx").run(None, feed)[0]),
        student(ids, mask),
    )
    assert (tmp_path / "run/export/tokenizer/tokenizer.json").exists()

    capsys.readouterr()
    distill("command=evaluate", "resume=run", "checkpoint=last")
    assert f"{metrics(tmp_path / 'run')['student']['agreement']:.2%}" in capsys.readouterr().out


def test_a_smaller_language_model_on_plain_text(distill, tmp_path):
    transformers = saved_model(tmp_path / "teacher", "LlamaForCausalLM")
    write(
        tmp_path / "text.txt",
        "".join(f"{'very ' * (index % 5)}good film\n\n" for index in range(40)),
    )
    models = [
        f"{role}{key}"
        for role in ("teacher", "student")
        for key in ("=huggingface", ".name=teacher", ".head=language_model")
    ]
    more = (
        "+student.num_hidden_layers=1",
        "trainer.accumulate=2",
        "trainer.batch_size=8",
        "output_dir=run",
    )
    distill(*models, "data=text_lines", "data.train=text.txt", *more, *QUICK)
    assert all(5 < scores["perplexity"] < 12 for scores in metrics(tmp_path / "run").values())
    distill("command=export", "resume=run", "export.format=huggingface", "export.folder=out")
    again = transformers.AutoModelForCausalLM.from_pretrained("out/student")
    close(again.state_dict(), load_file("run/student.safetensors"))


def test_a_teacher_whose_head_was_never_trained_is_refused(distill, tmp_path, reviews):
    saved_model(tmp_path / "teacher", "BertModel")
    with pytest.raises(SystemExit, match="do not cover classifier.bias"):
        distill(*reviews, "student=bilstm")


def test_unlabelled_images_between_timm_and_torchvision(distill, tmp_path):
    image, _ = pytest.importorskip("PIL.Image"), pytest.importorskip("timm")
    (tmp_path / "photos").mkdir()
    for index in range(6):
        image.effect_noise((40 + index, 50), 60).save(tmp_path / f"photos/{index}.jpg")
    models = (
        "teacher=timm",
        "teacher.name=test_resnet",
        "teacher.pretrained=false",
        "student=torchvision",
        "student.name=squeezenet1_1",
    )
    arguments = (
        *models,
        "data=image_folder",
        "data.train=photos",
        "data.size=32",
        "+teacher.preprocess.size=48",
        "output_dir=run",
    )
    with pytest.raises(SystemExit, match="nothing to teach"):
        distill(*arguments)
    distill(*arguments, "+teacher.allow_untrained=true", "data.augment.mixup=0.2", *QUICK)
    assert list(metrics(tmp_path / "run")) == ["teacher", "start", "student"]
    assert "agreement" in metrics(tmp_path / "run")["student"]
    distill("command=export", "resume=run", "checkpoint=best")
    assert (
        load_file("run/export/student.safetensors").keys()
        == load_file("run/student.safetensors").keys()
    )


@pytest.fixture
def regression(tmp_path):
    write(tmp_path / "own_models.py", OWN_MODELS)
    x = np.random.randn(40, 3)
    np.save(tmp_path / "x.npy", x), np.save(tmp_path / "y.npy", x.sum(1))
    models = [
        f"{role}=custom {role}._target_=own_models.mlp +{role}.width={width}"
        for role, width in (("teacher", 16), ("student", 4))
    ]
    rest = "+teacher.pretrain.epochs=2 data=arrays data.train=[x.npy,y.npy]"
    rest += " trainer.batch_size=8 trainer.epochs=3 trainer.device=cpu"
    return " ".join([*models, rest, "trainer.progress=false"]).split()


def test_resume_needs_nothing_but_the_folder(distill, tmp_path, regression, monkeypatch):
    more = (
        "scheduler=multistep",
        "scheduler.milestones=[1]",
        "+metrics.worst={_target_:own_models.worst,_partial_:true}",
    )
    more += ("+stages={hints:{epochs:1,losses:'hint*'},rest:{}}", *regression)
    distill(*more, "output_dir=whole")
    with (
        at_step(19, lambda: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(SystemExit) as stopped,
    ):
        distill(*more, "output_dir=broken")
    assert stopped.value.code == 143
    monkeypatch.chdir(tmp_path / "whole")
    with pytest.raises(SystemExit, match="optimizer.lr cannot change"):
        distill("resume=../broken", "optimizer.lr=1")
    distill("resume=../broken")
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "whole")
    distill(*more, "output_dir=broken", "resume=broken", "trainer.epochs=4")
    events = EventAccumulator("broken").Reload()
    assert events.Scalars("student/loss")[-1].step == 25
    distill("command=evaluate", "resume=broken", "data=arrays", "data.train=x.npy")
    assert {"mse", "worst", "teacher_mse"} <= metrics(tmp_path / "whole")["student"].keys()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], ["trainer.devices=2", "trainer.strategy=fsdp"]),
        (["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"], []),
    ],
)
def test_several_ranks_write_one_folder(distill, tmp_path, regression, before, after):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = [f"--master-port={free.getsockname()[1]}"] * bool(before)
    command = [sys.executable, *before, *port, "-m", "distill", *regression, "losses=auto", *after]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("Saved in") == 1, done.stderr
    assert "leaked" not in done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    distill(*regression, "output_dir=one")
    for model in ("teacher", "baseline"):
        assert metrics(folder)[model]["mse"] == pytest.approx(
            metrics(tmp_path / "one")[model]["mse"], rel=1e-4
        )


def test_the_slurm_config_composes_and_a_launcher_gets_the_score(
    distill, tmp_path, regression, capsys
):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    distill("hydra/launcher=slurm", "--cfg", "hydra")
    assert "SlurmLauncher" in capsys.readouterr().out
    keep = "+hydra.callbacks.keep._target_=hydra.experimental.callbacks.LogJobReturnCallback"
    command = [
        sys.executable,
        "-m",
        "distill",
        "--multirun",
        "hydra/launcher=submitit_local",
        "hydra.launcher.tasks_per_node=${trainer.devices}",
        "output_dir=sweep",
    ]
    subprocess.run(
        [*command, keep, "hydra/job_logging=default", *regression],
        check=True,
        capture_output=True,
        timeout=300,
    )
    score = json.loads((tmp_path / "sweep/0/metrics.json").read_text())["student"]["validation_mse"]
    assert f"return value: {score}" in (tmp_path / "sweep/0/distill.log").read_text()


def test_state_dicts_load_strictly_and_without_code(tmp_path):
    source, model = MLP(), MLP()
    wrapped = {f"module.{key}": x for key, x in source.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / "a.pth")
    with pytest.raises(DistillError, match="the model lacks module.first.weight"):
        load_weights(model, tmp_path / "a.pth")
    load_weights(model, tmp_path / "a.pth", prefix="module.")
    close(model.state_dict(), source.state_dict())
    torch.save(source, tmp_path / "whole.pt")
    with pytest.raises(DistillError, match="could run code"):
        load_weights(model, tmp_path / "whole.pt")


def test_inspect_shows_the_run_and_trains_nothing(distill, tmp_path, capsys):
    dropped = "losses.labels=null", "losses.logits=null"
    distill("command=inspect", *dropped, "output_dir=look")
    text = capsys.readouterr().out
    assert "parameters that no loss reaches: head.weight, head.bias\n" in text
    for part in ("teacher_cells.1[0] [64, 8, 96]", "adapter linear 16 -> 96", "weight_gradient"):
        assert part in text
    files = {path.stem for path in (tmp_path / "look").iterdir()}
    assert files == {"diagram", "feature_maps", "similarity", "training_graph", "variables"}
    distill("command=inspect", "losses=auto", "optimizer._target_=torch.optim.Adagrad")
    text = capsys.readouterr().out
    assert "hint_1:" in text and "reaches: none" in text and "without Adagrad" in text
    with pytest.raises(SystemExit, match="command=inspect"):
        distill("losses.state.student=cell.9")


PREEMPTED = """
import os, signal
from distill.callbacks import Callback

class Preempt(Callback):
    def on_step_end(self, state):
        with open("steps.txt", "a") as file:
            print(state.name, state.step, os.getpid(), file=file)
        if (state.name, state.step) == ("student", 7):
            os.kill(os.getpid(), signal.SIGUSR2)
"""


def test_a_preempted_job_saves_is_requeued_and_goes_on(distill, tmp_path, regression):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    write(tmp_path / "preempted.py", PREEMPTED)
    launcher = ["-m", "hydra/launcher=submitit_local", "output_dir=sweep"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "distill",
            *launcher,
            *regression,
            "callbacks.x._target_=preempted.Preempt",
        ],
        env=os.environ | {"SLURM_RESTART_COUNT": "1"},  # as SLURM sets it for the second try
        check=True,
        capture_output=True,
        timeout=300,
    )
    lines = map(str.split, (tmp_path / "steps.txt").read_text().splitlines())
    steps = [(int(step), process) for name, step, process in lines if name == "student"]
    assert [step for step, _ in steps] == list(range(1, 16)) and steps[6][1] != steps[7][1]
    distill(*regression, "output_dir=unbroken")
    close(*(load_file(tmp_path / x / "student.safetensors") for x in ("sweep/0", "unbroken")))
