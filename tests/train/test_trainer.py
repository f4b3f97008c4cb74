"""The trainer from Python, against a loop written by hand."""

import copy
import json
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from distill import DistillError, Stage, Trainer, losses
from distill.data import Augment, Images, Splits, digits
from distill.errors import NonFiniteLoss
from distill.models import BiLSTM, ResNet, RowRNN
from tests.by_hand import close
from tests.models import MLP
from tests.train import problems

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
QUIET = {"progress": False, "device": "cpu"}


def points(count=32):
    x = torch.randn(count, 4)
    return TensorDataset(x, x[:, :3].argmax(1))


def plain_kd(merged):
    merged.add_loss(losses.KD(), "output", "output")


def network(width):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def test_equal_to_a_loop_by_hand_with_groups_a_schedule_clipping_and_an_average(tmp_path, device):
    teacher, student, data = network(8), network(5), points()
    by_hand = copy.deepcopy(student)
    sgd = partial(torch.optim.SGD, lr=0.5, momentum=0.9, weight_decay=0.1)
    steps = lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)  # noqa: E731
    groups = [{"match": "*.bias", "weight_decay": 0.0}]
    settings = {"epochs": 5, "batch_size": 32, "clip": 0.05, "ema": 0.2, "groups": groups}
    Trainer(
        teacher,
        student,
        data,
        plain_kd,
        output_dir=tmp_path,
        optimizer=sgd,
        scheduler=steps,
        **QUIET | settings | {"device": device},
    ).fit()

    weights, biases = (list(by_hand.parameters())[start::2] for start in (0, 1))
    optimizer = sgd([{"params": weights}, {"params": biases, "weight_decay": 0}])
    schedule, average, x = steps(optimizer, 5), copy.deepcopy(by_hand.state_dict()), data.tensors[0]
    for step in range(1, 6):
        optimizer.zero_grad()
        losses.KD()(by_hand(x), teacher.cpu()(x).detach()).backward()
        nn.utils.clip_grad_norm_(by_hand.parameters(), 0.05)
        optimizer.step()
        schedule.step()
        decay = min(0.2, step / (step + 9))
        average = {
            key: decay * average[key] + (1 - decay) * x for key, x in by_hand.state_dict().items()
        }
    close(load_file(tmp_path / "student.safetensors"), average)


@pytest.mark.parametrize("accumulate", [2, 3, 8])
def test_accumulating_uneven_sequences_gives_the_same_update(tmp_path, device, accumulate):
    whole, parts = (
        problems.trainer(tmp_path / str(n), accumulate=n, baseline=True, device=device)
        for n in (1, accumulate)
    )
    scores = [each.fit() for each in (whole, parts)]
    close(parts.merged.state_dict(), whole.merged.state_dict())
    assert scores[0]["baseline"]["loss"] == pytest.approx(scores[1]["baseline"]["loss"], rel=1e-4)


def sentences(count):
    rows = [torch.randint(20, (2 + index * 3 % 7,)) for index in range(count)]
    return [{"input_ids": row, "labels": row[0] % 2} for row in rows]


def test_accumulating_over_tokens_needs_no_second_run(tmp_path):
    def attach(merged):
        merged.add_loss(losses.MSE(), "ahead[0]", "ahead[0]", mask="attention_mask")
        merged.add_loss(losses.KD(), "output", "output")
        merged.add_loss(losses.CrossEntropy(), target="labels", mask="attention_mask:any")

    found = []
    for accumulate in (1, 4):
        torch.manual_seed(0)
        teacher, student, calls = BiLSTM(20, 4, 6), BiLSTM(20, 3, 2, dropout=0), []
        settings = {
            "accumulate": accumulate,
            "batch_size": 8,
            "epochs": 2,
            "optimizer": partial(torch.optim.SGD, lr=0.1),
        }
        trainer = Trainer(
            teacher,
            student,
            sentences(16),
            attach,
            output_dir=tmp_path / str(accumulate),
            **QUIET,
            **settings,
        )
        student.head.register_forward_hook(
            lambda _, given, __, calls=calls: calls.append(len(given[0]))
        )
        trainer.fit()
        found.append(student.state_dict())
        assert sum(size for size in calls if size > 1) == 32
    close(*found)


def test_with_distillation_weights_at_zero_a_run_equals_plain_training(tmp_path):
    def attach(merged):
        merged.add_loss(losses.MSE(), "cell", "cell", mask="mask", weight=0)
        merged.add_loss(losses.CrossEntropy(), target="labels")

    problems.trainer(tmp_path, rough=True, losses=attach, baseline=True).fit()
    ours, alone = (
        load_file(tmp_path / f"checkpoints/{x}last.safetensors") for x in ("", "baseline_")
    )
    close(
        *(
            {key: x for key, x in each.items() if key.startswith("student.")}
            for each in (ours, alone)
        )
    )


def test_stages_have_their_own_losses_and_frozen_parts(tmp_path):
    teacher, student, seen = MLP(8), MLP(), []

    def attach(merged):
        merged.add_loss(losses.MSE(), "norm", "norm", name="hint")
        plain_kd(merged)

    def optimizer(groups):
        seen.append(copy.deepcopy(student.state_dict()))
        return torch.optim.SGD(groups, lr=0.1)

    stages = {
        "hints": Stage(2, losses="hint"),
        "head": Stage(1, lr=0.5, losses="K*", freeze=["first", "norm"]),
    }
    trainer = Trainer(
        teacher,
        student,
        points(),
        attach,
        output_dir=tmp_path,
        optimizer=optimizer,
        stages=stages,
        **QUIET,
    )
    seen.clear()
    trainer.fit()
    changed = [
        {key.split(".")[0] for key in a if not torch.equal(a[key], b[key])}
        for a, b in (seen[:2], seen[1:3])
    ]
    assert changed == [{"first", "norm"}, {"head"}]
    assert (
        all(x.requires_grad for x in student.parameters())
        and len(trainer.merged.terms.active()) == 2
    )
    assert (
        EventAccumulator(str(tmp_path)).Reload().Scalars("student/learning_rate")[-1].value == 0.5
    )


def test_early_stopping_keeps_the_best_weights(tmp_path):
    student, weights, scores = network(5), [], iter([0, 0, 0, 3, 9, 5, 4] + [0] * 9)

    def metric(output, batch):
        weights.append(student[0].weight.detach().clone())
        return -next(scores)

    data, settings = (
        Splits(points(), validation=points(8)),
        {"patience": 2, "validate_every": 1, "monitor": "-own"},
    )
    Trainer(
        network(8),
        student,
        data,
        plain_kd,
        output_dir=tmp_path,
        metrics={"own": metric},
        **QUIET,
        **settings,
    ).fit()
    assert len(weights) == 8  # the check, the teacher, the start, four validations, and the end
    close(
        [
            student[0].weight,
            load_file(tmp_path / "checkpoints/best.safetensors")["student.0.weight"],
        ],
        [weights[4]] * 2,
    )


def test_teacher_and_student_get_their_own_form_of_one_view(tmp_path):
    teacher, student = ResNet(4, [4], classes=3), ResNet(4, [2], classes=3)
    images, seen = torch.randint(256, (8, 3, 16, 16), dtype=torch.uint8), {teacher: [], student: []}
    data = Splits(
        TensorDataset(images, torch.arange(8) % 3),
        augment=Augment(0.3, flip=True, mixup=1, cutmix=1),
        classes=3,
    )
    forms = {"teacher_preprocess": Images(None, 0.5, 0.25), "student_preprocess": Images(8)}
    trainer = Trainer(teacher, student, data, output_dir=tmp_path, epochs=2, **QUIET, **forms)
    for model, inputs in seen.items():
        model.register_forward_pre_hook(lambda _, given, inputs=inputs: inputs.append(given[0]))
    trainer.merged.keep_live()
    trainer.fit()
    for theirs, ours in zip(seen[teacher][-2:], seen[student][-2:], strict=True):
        close(functional.interpolate(theirs * 0.25 + 0.5, 8, mode="bilinear", antialias=True), ours)
        assert len(ours) == 8


@pytest.mark.parametrize(
    ("where", "precision"),
    [
        ("cpu", "fp32"),
        *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in ("fp32", "bf16", "fp16")),
    ],
)
def test_a_student_learns_from_the_teacher_alone(tmp_path, where, precision):
    pytest.importorskip("sklearn")

    def attach(merged):
        merged.add_default_losses()

    settings = {"epochs": 30, "device": where, "precision": precision, "progress": False}
    adam = partial(torch.optim.AdamW, lr=0.02, fused=True)
    models = RowRNN([8], [32]), RowRNN([2], [16])
    scores = Trainer(
        *models, digits(), attach, output_dir=tmp_path, optimizer=adam, pretrain=Stage(), **settings
    ).fit()
    assert scores["teacher"]["accuracy"] > 0.9 and scores["student"]["accuracy"] > 0.8
    assert scores == json.loads((tmp_path / "metrics.json").read_text())
    assert 0 < scores["student"]["flops"] < scores["teacher"]["flops"]
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert {"student/samples_per_second", "student/peak_megabytes"} <= set(tags["scalars"])
    assert "student/maps/hint_1" in tags["images"]
    assert b"_hparams_" in next(tmp_path.glob("events*")).read_bytes()


def test_recomputing_activations_changes_nothing(tmp_path, device):
    found = []
    for patterns in ([], ["stages.*"]):
        torch.manual_seed(0)
        teacher, student, data = ResNet(6, [4, 4]), ResNet(6, [2, 2]), torch.randn(8, 3, 8, 8)
        folder, sgd = tmp_path / str(len(patterns)), partial(torch.optim.SGD, lr=0.01)
        Trainer(
            teacher,
            student,
            data,
            output_dir=folder,
            optimizer=sgd,
            epochs=2,
            recompute=patterns,
            progress=False,
            device=device,
        ).fit()
        found.append(student.state_dict())
        assert not any("forward" in vars(module) for module in student.modules())
    close(*found)


@pytest.mark.parametrize(
    ("where", "teachers"),
    [("cpu", None), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (None, "cpu"))],
)
def test_a_teacher_in_lower_precision_or_elsewhere(tmp_path, where, teachers):
    plain = problems.trainer(tmp_path / "plain", device=where)
    placed = problems.trainer(
        tmp_path / "placed", device=where, teacher_precision="bf16", teacher_device=teachers
    )
    plain.fit(), placed.fit()
    weight = placed.teacher.head.weight
    assert weight.dtype is torch.bfloat16 and weight.device.type == (teachers or where)
    close(placed.student.state_dict(), plain.student.state_dict(), rtol=0, atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_on_cuda_never_waits_for_the_device(tmp_path, precision):
    steps = []

    def optimizer(groups):
        made = torch.optim.AdamW(groups, fused=True)

        def watch(*_):
            steps.append(1)
            torch.cuda.set_sync_debug_mode("error" if 3 < len(steps) < 15 else "default")

        made.register_step_post_hook(watch)
        return made

    data = TensorDataset(torch.randn(64, 3, 8, 8), torch.randint(10, (64,)))
    settings = {
        "epochs": 2,
        "batch_size": 8,
        "accumulate": 2,
        "log_every": 100,
        "ema": 0.9,
        "precision": precision,
        "validate_every": 2,
    }
    try:
        Trainer(
            ResNet(6, [4, 4]),
            ResNet(6, [2, 2]),
            data,
            output_dir=tmp_path,
            optimizer=optimizer,
            **settings,
        ).fit()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(steps) == 16


def test_a_frozen_lstm_still_passes_gradients_on(tmp_path, device):
    """cuDNN refuses a backward pass through an LSTM in eval mode."""
    student = BiLSTM(20, 3, 2)
    before, stages = (
        copy.deepcopy(student.state_dict()),
        {"only": Stage(1, freeze=["ahead", "back"])},
    )
    Trainer(
        BiLSTM(20, 4, 6),
        student,
        sentences(8),
        output_dir=tmp_path,
        stages=stages,
        progress=False,
        device=device,
    ).fit()
    changed = {
        key.split(".")[0]
        for key, x in student.state_dict().items()
        if not torch.equal(x.cpu(), before[key])
    }
    assert changed == {"embed", "head"}


def test_a_nan_names_its_term_and_spoils_no_checkpoint(tmp_path):
    def attach(merged):
        plain_kd(merged)
        merged.add_loss(lambda s: s.sum() * (torch.nan if merged.step == 6 else 0), name="late")

    trainer = Trainer(
        network(8), network(5), points(), attach, output_dir=tmp_path, checkpoint_every=4, **QUIET
    )
    with (
        pytest.raises(NonFiniteLoss, match="'late' is nan at step 7"),
        pytest.warns(RuntimeWarning),
    ):
        trainer.fit()
    assert all(
        x.isfinite().all() for x in load_file(tmp_path / "checkpoints/last.safetensors").values()
    )


def test_a_teacher_no_better_than_chance_is_noticed_before_the_first_step(tmp_path):
    teacher, student = network(8), network(5)
    nn.init.zeros_(teacher[2].weight)
    before, data = copy.deepcopy(student.state_dict()), Splits(points(), points())
    with (
        pytest.raises(UserWarning, match="its preprocessing"),
        warnings.catch_warnings(action="error"),
    ):
        Trainer(teacher, student, data, output_dir=tmp_path, **QUIET).fit()
    close(student.state_dict(), before)


def test_the_report_keeps_names_as_text(tmp_path):
    def attach(merged):
        merged.add_loss(losses.KD(), "output", "output", name="<script>")

    data, metrics = Splits(points(), validation=points()), {"<b>": lambda *_: 1}
    Trainer(
        network(8),
        network(5),
        data,
        attach,
        output_dir=tmp_path,
        epochs=2,
        metrics=metrics,
        **QUIET,
    ).fit()
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<polyline" in page
    assert not any(text in page for text in ("<script", "<b>", "http"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 1}, "Nearest: epochs"),
        ({"devices": 2}, "torchrun"),
        ({"accumulate": 9}, "too few"),
        ({"monitor": "bleu"}, "one of accuracy"),
        ({"groups": [{"match": "haed"}]}, "Nearest: head"),
        ({"groups": [{"match": "head", "rl": 1}]}, "no option 'rl'"),
        ({"stages": {"a": Stage(losses="stat")}}, "stages.a matches nothing. Nearest: state"),
        ({"recompute": ["block"]}, "Nearest: blocks"),
        ({"teacher_device": "tpu"}, "teacher_device=tpu"),
        ({"losses": lambda merged: None}, "at least one term"),
    ],
)
def test_mistakes_are_met_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(DistillError, match=message):
        problems.trainer(tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())
