"""FSDP on what GPUs bring out: tied weights, cuDNN's RNNs, bf16, and a large teacher."""

from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed, nn

from distill import Trainer
from distill.cli.launch import launch
from distill.data import Splits
from distill.models import BiLSTM
from distill.train.devices import placement
from distill.train.settings import TrainerSettings
from tests.by_hand import close
from tests.train import problems
from tests.train.test_language_models import build, llama

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
sgd = partial(torch.optim.SGD, lr=0.1)


def flatten_as_cudnn_does(self):
    weights = self._flat_weights
    if len(weights) == len(self._flat_weights_names) and all(
        type(x) is nn.Parameter for x in weights
    ):
        buffer = torch.cat([weight.detach().flatten() for weight in weights])
        with torch.no_grad():
            for weight, part in zip(
                weights, buffer.split([x.numel() for x in weights]), strict=True
            ):
                weight.set_(part.view_as(weight))


def train_both(folder, device, **settings):
    """A decoder with tied weights, and an LSTM."""
    settings |= {"optimizer": sgd, "device": device}
    build(folder / "tied", llama(1, tie_word_embeddings=True), **settings).fit()
    torch.manual_seed(0)
    samples = [
        {"input_ids": row, "attention_mask": row >= 0, "labels": row[0] % 2}
        for row in torch.randint(20, (16, 5))
    ]
    models = BiLSTM(20, 8, 8), BiLSTM(20, 4, 4, dropout=0)
    settings |= {"batch_size": 8, "epochs": 3, "progress": False, "output_dir": folder / "lstm"}
    Trainer(*models, Splits(samples), **settings).fit()


def on_each_rank(folder, device):
    if device == "cpu":
        nn.RNNBase.flatten_parameters = flatten_as_cudnn_does
    train_both(folder, device, strategy="fsdp")
    trainer = problems.trainer(folder / "bf16", device=device, strategy="fsdp", precision="bf16")
    gathered = set()
    for model in (trainer.teacher, trainer.student):
        model.blocks[0].mix.register_forward_pre_hook(
            lambda layer, _, model=model: (
                gathered.add(layer.weight.dtype)
                if hasattr(model, "reshard") or hasattr(model.blocks[0], "reshard")
                else None
            )
        )
    trainer.fit()
    distributed.barrier()
    return gathered


def test_fsdp_equals_one_process_with_tied_weights_and_an_lstm_and_gathers_in_bf16(
    tmp_path, device
):
    count = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    assert launch(partial(on_each_rank, tmp_path / "ranks", device), count) == {torch.bfloat16}
    train_both(tmp_path / "one", device)
    for name in ("tied", "lstm"):
        close(*(load_file(tmp_path / x / name / "student.safetensors") for x in ("ranks", "one")))
    problems.trainer(tmp_path / "fp32", device=device).fit()
    ends = (load_file(tmp_path / x / "student.safetensors") for x in ("ranks/bf16", "fp32"))
    close(*ends, rtol=0, atol=0.02)
    assert {x.stat().st_mode for x in tmp_path.glob("ranks/tied/**/*.safetensors")} == {
        (tmp_path / "ranks/tied/metrics.json").stat().st_mode
    }


def test_a_teacher_is_cast_before_the_run_uses_it(tmp_path):
    trainer = problems.trainer(tmp_path, teacher_precision="bf16")
    assert {weight.dtype for weight in trainer.teacher.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("precision", "shards", "expected"),
    [("fp32", True, "cpu"), ("bf16", True, "meta"), ("fp32", False, "meta")],
)
def test_a_teacher_that_would_fill_the_device_waits_on_the_host_for_its_shards(
    precision, shards, expected
):
    teacher, settings = nn.Linear(10, 10, bias=False), TrainerSettings(teacher_precision=precision)
    with mock.patch.object(placement, "_free_bytes", return_value=600):
        device, _ = placement.first_placement([teacher], settings, torch.device("meta"), shards)
    assert device.type == expected
