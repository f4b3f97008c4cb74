"""A short training through Python, without Hydra."""

from functools import partial

import pytest
import torch

for package in ("safetensors", "sklearn", "tensorboard", "tqdm"):
    pytest.importorskip(package)

from distill import losses  # noqa: E402
from distill.data import digits  # noqa: E402
from distill.models import RowRNN  # noqa: E402
from distill.train.folder import RunFolder  # noqa: E402
from distill.train.hardware import Hardware  # noqa: E402
from distill.train.job import Job, Losses, Pretraining  # noqa: E402
from distill.train.loop import Loop  # noqa: E402
from distill.train.settings import TrainerSettings  # noqa: E402

ON_CUDA = [pytest.param("cuda", x, marks=pytest.mark.gpu) for x in ("fp32", "bf16", "fp16")]


@pytest.mark.parametrize(("device", "precision"), [("cpu", "fp32"), *ON_CUDA])
def test_a_student_learns_from_the_teacher_alone(tmp_path, device, precision):
    settings = TrainerSettings(epochs=40, device=device, precision=precision, progress=False)
    adam = partial(torch.optim.AdamW, lr=0.02)
    terms = {
        "logits": {"loss": losses.KD(2.0), "teacher": "output"},
        "state": {"loss": losses.MSE(), "student": "cells.0[0]", "teacher": "cells.0[0]"},
    }
    loop = Loop(digits(), settings, Hardware.choose(settings), seed=0)
    job = Job(
        loop, RowRNN([8], [32]), RowRNN([2], [16]), Losses(terms), adam, Pretraining(40, adam)
    )
    scores = job.run(RunFolder(tmp_path, ""))
    assert scores["teacher"]["accuracy"] > 0.9 and scores["student"]["accuracy"] > 0.8


def test_auto_takes_cuda_where_there_is_one():
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert Hardware.choose(TrainerSettings()).device.type == expected
