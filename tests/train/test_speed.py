"""The trainer's store and its tuned defaults. Pitfall 21."""

import copy
import signal
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from distill import Trainer
from distill.data import Augment, Splits
from distill.errors import ConfigError, Interrupted
from distill.models import ResNet
from distill.train.devices import int8, tuning
from tests.by_hand import close
from tests.pruning.by_hand import Wired
from tests.train.problems import Tagger
from tests.train.test_resume import at_step

pytestmark = pytest.mark.usefixtures("speedups")


def trainer(folder, augment=None, **settings):
    torch.manual_seed(0)
    data = Splits(TensorDataset(torch.rand(24, 3, 8, 8), torch.randint(10, (24,))), augment=augment)
    settings = {"epochs": 4, "batch_size": 8, "progress": False, "device": "cpu"} | settings
    models = ResNet(8, [8, 8, 8]), ResNet(8, [4, 4, 4])
    return Trainer(
        *models, data, output_dir=folder, optimizer=partial(torch.optim.SGD, lr=0.01), **settings
    )


def counts(run):
    return [(store.hits, store.misses) for store in run.merged.stores.values()]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [(72, 24)]),
        ({"augment": Augment(crop=0.5, flip=True)}, []),
        ({"augment": Augment(crop=0.5, flip=True), "views": 2}, [(48, 48)]),
        ({"epochs": 1}, []),
    ],
)
def test_the_store_is_on_just_where_views_repeat_and_changes_nothing(
    tmp_path, settings, expected, device
):
    runs = [trainer(tmp_path / x, store=x, device=device, **settings) for x in ("auto", "none")]
    for run in runs:
        run.fit()
    assert list(map(counts, runs)) == [expected, []]
    close(*(run.student.state_dict() for run in runs))
    assert not list(tmp_path.glob("*/*.sqlite*"))


def test_a_resumed_run_finds_its_store_and_ends_with_the_same_bits(tmp_path):
    whole = trainer(tmp_path / "whole")
    whole.fit()
    with at_step(5, partial(signal.raise_signal, signal.SIGTERM)), pytest.raises(Interrupted):
        trainer(tmp_path / "broken").fit()
    resumed = trainer(tmp_path / "broken")
    resumed.fit(resume=True)
    assert counts(resumed)[0][1] == 0
    close(resumed.student.state_dict(), whole.student.state_dict(), rtol=0, atol=0)


def test_a_named_store_serves_a_sweep_but_not_a_changed_teacher(tmp_path):
    path = str(tmp_path / "store")
    runs = [trainer(tmp_path / str(seed), store=path, seed=seed, epochs=1) for seed in range(3)]
    runs[2].teacher.head.bias.data[0] += 1
    for run in runs:
        run.fit()
    assert list(map(counts, runs)) == [[(0, 24)], [(24, 0)], [(0, 24)]]
    for store in ("false", str(tmp_path / "no/such")):
        with pytest.raises(ConfigError, match="trainer.store"):
            trainer(tmp_path / "run", store=store)


@pytest.mark.parametrize(
    ("takes_a_view", "settings", "said"),
    [
        (False, {}, "cpu in bf16, channels last."),
        (True, {}, "cpu in bf16."),
        (False, {"precision": "fp32", "memory_format": "contiguous"}, "cpu in fp32."),
    ],
)
def test_it_picks_what_the_models_can_take_and_says_so(
    tmp_path, monkeypatch, capsys, takes_a_view, settings, said
):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(tuning, "_LARGE", 1000)

    def make():
        flat = (lambda x: x.view(len(x), -1)) if takes_a_view else nn.Flatten()
        return Wired(
            lambda m, x: m.head(flat(m.layer(x))),
            layer=nn.Conv2d(200, 64, 3),
            head=nn.Linear(256, 2),
        )

    data = torch.rand(8, 200, 4, 4)
    Trainer(make(), make(), data, output_dir=tmp_path, max_steps=1, device="cpu", **settings).fit()
    assert f"Running on {said}" in capsys.readouterr().err


def test_small_models_stay_in_fp32(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda device: True)
    trainer(tmp_path, epochs=1, progress=True).fit()
    assert "Running on cpu in fp32." in capsys.readouterr().err


def test_the_teacher_answers_held_out_data_once_and_agreement_is_its_own(tmp_path):
    teacher, student, sizes = nn.Linear(4, 3), nn.Linear(4, 3), []
    held = torch.randn(13, 4)
    data = Splits(TensorDataset(torch.randn(16, 4)), validation=TensorDataset(held))
    settings = {"epochs": 3, "batch_size": 8, "progress": False, "device": "cpu"}
    run = Trainer(teacher, student, data, output_dir=tmp_path, **settings)
    teacher.register_forward_hook(lambda _, __, output: sizes.append(len(output)))

    def agreement():
        return pytest.approx(int((teacher(held).argmax(1) == student(held).argmax(1)).sum()) / 13)

    found = run.fit()["student"]["agreement"]
    assert sizes.count(5) == 1 and found == agreement()
    teacher.weight.data.neg_()
    assert run.evaluate()["student"]["agreement"] == agreement()


def test_a_run_that_waits_for_its_batches_says_so_once(tmp_path, monkeypatch, capsys):
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.02)
            return super().__getitem__(index)

    monkeypatch.setattr("distill.train.loop._STARVED_SECONDS", 0.0)
    data, settings = Slow(torch.randn(4, 4)), {"epochs": 6, "log_every": 1, "progress": False}
    Trainer(nn.Linear(4, 3), nn.Linear(4, 3), data, output_dir=tmp_path, **settings).fit()
    assert capsys.readouterr().err.count("trainer.workers=4") == 1


def wide(width):
    layers = [nn.Linear(128, width), nn.GELU(), nn.Linear(width, 128), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(128, 3))


def test_an_int8_teacher_is_close_says_how_close_and_is_left_as_it_was(tmp_path, device, capsys):
    teacher, x = wide(256).to(device), torch.randn(32, 128)
    before, students = copy.deepcopy(teacher), [wide(16)]
    students.append(copy.deepcopy(students[0]))
    settings = {"epochs": 3, "progress": False, "device": device, "store": "none"}
    settings["optimizer"] = partial(torch.optim.SGD, lr=0.05)
    for precision, student in zip(("fp32", "int8"), students, strict=True):
        folder = tmp_path / precision
        trainer = Trainer(
            teacher, student, x, output_dir=folder, teacher_precision=precision, **settings
        )
        metrics = trainer.fit()
    assert 0 < metrics["teacher"]["int8_error"] < 0.03 and "off by" in capsys.readouterr().err
    exact, rounded = (student[0].weight for student in students)
    assert not torch.equal(exact, rounded) and torch.allclose(exact, rounded, atol=2e-3)
    assert torch.equal(teacher(x.to(device)), before(x.to(device))) and not list(teacher.buffers())


def test_int8_rounds_each_row_and_feature_on_a_scale_of_its_own():
    layer, x = nn.Linear(128, 136), torch.randn(2, 5, 128) * torch.logspace(-3, 3, 5)[:, None]

    def rounded(rows):
        scales = rows.abs().amax(-1, keepdim=True) / 127
        return (rows / scales).round().double() * scales

    with torch.no_grad(), int8.quantised([layer]):
        expected = rounded(x) @ rounded(layer.weight).T + layer.bias
        torch.testing.assert_close(layer(x), expected.float(), rtol=1e-4, atol=1e-4)


def test_a_recurrent_student_stays_in_fp32_beside_a_teacher_in_bf16(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(tuning, "_LARGE", 10)
    teacher = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 3))
    student, x = Tagger(5), torch.randn(8, 6, 4)
    trainer = Trainer(teacher, student, x, output_dir=tmp_path, epochs=4, device="cpu")
    trainer.fit()
    assert "in fp32, the teacher in bf16" in capsys.readouterr().err
    values = trainer.merged.fetch(["output", "teacher_output"], x, teacher_input=x)
    with torch.autocast("cpu", torch.bfloat16):
        expected = teacher(x)
    assert torch.equal(values["teacher_output"], expected) and expected.dtype is torch.bfloat16
    torch.testing.assert_close(values["output"], student(x))
    assert teacher[0].weight.dtype is torch.float32
