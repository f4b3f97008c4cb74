"""A plan in `merge`, in the trainer and in the shell."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import distill
from distill import losses, merge
from distill.errors import InputError
from distill.models import BiLSTM, ResNet, RowRNN
from distill.pruning import Plan
from tests.by_hand import close
from tests.cli.conftest import distill as command  # noqa: F401
from tests.pruning.test_sequences import TEXT_MODELS, sentences


def added(merged):
    return sum(x.numel() for x in merged.parameters()) - sum(
        x.numel() for x in merged.student.parameters()
    )


def test_kept_channels_replace_the_adapter(device):
    teacher, x = ResNet(8).to(device), torch.randn(4, 3, 8, 8, device=device)
    pruned = distill.prune(teacher, x, 0.5)
    merged = merge(teacher, pruned.model, x, plan=pruned.plan)
    merged.add_loss(losses.MSE(), "stages.1", "stages.1")
    merged.add_loss(functional.l1_loss, "stages.0.0/add", "stages.0.0/add")
    assert not added(merged) and "the teacher's kept channels, 16 of 32" in str(merged)
    found, terms = merged.fetch(["stages.1", "teacher_stages.1"], x), merged(x).terms
    kept = pruned.plan.kept["stages.1.0.body.4.weight"][0]
    close(terms["MSE"], functional.mse_loss(found["stages.1"], found["teacher_stages.1"][:, kept]))
    close(copy.deepcopy(merged)(x).terms, terms)
    close(merged.to_fx(x)(x).terms, terms)
    merged.add_loss(losses.MSE(), "stages.0", "stages.0", adapter="linear")
    assert added(merged) == 8 * 16 + 16
    merged.add_loss(losses.MSE(), "stages.0", "stages.0.0.body.0")  # other channels, of one width
    assert added(merged) == 2 * (8 * 16 + 16)


def test_the_first_layer_of_a_student_equals_its_origin():
    """It lost no inputs. So this is zero only if exactly the right channels are compared."""
    teacher, x = RowRNN([8], [16, 16]).eval(), torch.rand(4, 1, 8, 8)
    with torch.no_grad():
        teacher.cells[0].weight_hh.zero_()
    pruned = distill.prune(teacher, x, {"cells.0": 0.5})
    merged = merge(teacher, pruned.model, x, plan=pruned.plan)
    for part in ("cells.0[0]", "cells.0[1]", "cells.0@2[0]"):
        merged.add_loss(losses.MSE(), part, part)
    assert not added(merged) and merged(x).loss < 1e-12


def test_packed_sequences():
    teacher, ids = BiLSTM(20, 8, 16, 2), torch.randint(1, 20, (3, 6))
    batch = {"input_ids": ids, "attention_mask": torch.arange(6) < torch.tensor([[4], [6], [2]])}
    pruned = distill.prune(teacher, batch, 0.5)
    merged = merge(teacher, pruned.model, batch, plan=pruned.plan)
    assert merged.add_default_losses() and not added(merged)
    assert merged(**batch).loss.isfinite()


def test_each_layer_is_matched_with_its_origin():
    teacher, batch = TEXT_MODELS["bert"](num_hidden_layers=4), sentences(6)
    pruned = distill.prune(teacher, batch, 0.35, layers={"bert.encoder.layer": [0, 1, 3]})
    merged = merge(
        {"other": TEXT_MODELS["gpt2"](), "own": teacher}, pruned.model, batch, plan=pruned.plan
    )
    pairs = [x[:2] for x in merged.match() if x.reason == "pruned from it"]
    layer = "bert.encoder.layer."
    assert pairs == [(f"{layer}{a}", f"teacher_own_{layer}{b}") for a, b in enumerate([0, 1, 3])]
    merged = merge(teacher, pruned.model, batch, plan=pruned.plan)
    merged.add_default_losses("labels")
    for part in ("attention", "query"):
        ours, theirs = (f"{layer}{k}.attention.self/{part}" for k in (2, 3))
        merged.add_loss(losses.MSE(), ours, theirs)
    assert not added(merged) and "kept channels, 4 of 6" in str(merged)
    merged(**batch, labels=torch.tensor([0, 1])).loss.backward()
    assert all(weight.grad is not None for weight in pruned.model.parameters())


def test_a_plan_of_other_models_is_refused():
    teacher, x = ResNet(8), torch.randn(2, 3, 8, 8)
    pruned = distill.prune(teacher, x)
    for models in (
        (ResNet(8, [8, 8, 8]), pruned.model),
        (teacher, ResNet(8)),
        (teacher, ResNet(8).stem),
    ):
        with pytest.raises(InputError, match="not of these two models"):
            merge(*models, x, plan=pruned.plan)
    with pytest.raises(InputError, match="the .plan that prune"):
        merge(teacher, pruned.model, x, plan=pruned)


def test_the_trainer_prunes_a_frozen_teacher_without_labels(tmp_path, device):
    teacher = ResNet(8).requires_grad_(False)
    wishes = distill.Pruning(flops=0.5, sensitivity=True, batches=1)
    options = {"output_dir": tmp_path, "max_steps": 2, "device": device, "progress": False}
    trainer = distill.Trainer(teacher, wishes, torch.randn(64, 3, 8, 8), **options)
    metrics = trainer.fit()
    assert 0.35 < metrics["student"]["flops"] / metrics["teacher"]["flops"] <= 0.5
    start = Plan.load(tmp_path / "plan.json").apply(teacher)
    assert not torch.equal(start.head.weight, trainer.student.head.weight)
    assert not added(trainer.merged)


QUICK = "student=pruned", "trainer=quick", "trainer.progress=false", "student.batches=2"


@pytest.mark.filterwarnings("ignore:The teacher's accuracy")
def test_from_the_shell_prune_then_distil_resume_and_export(command, tmp_path, capsys):  # noqa: F811
    command(
        "command=prune", *QUICK, "student.flops=0.5", "student.sensitivity=true", "output_dir=a"
    )
    assert "latency_ms" in capsys.readouterr().out
    sizes = json.loads((tmp_path / "a/metrics.json").read_text())
    assert 0.4 < sizes["student"]["flops"] / sizes["teacher"]["flops"] <= 0.5
    assert {"plan.json", "pruning.txt", "sensitivity.svg"} < {x.name for x in tmp_path.glob("a/*")}
    teacher = RowRNN([16, 32], [96, 96])
    teacher.load_state_dict(load_file("a/teacher.safetensors"))
    student = Plan.load("a/plan.json").apply(teacher)
    close(load_file("a/student.safetensors")["head.weight"], student.head.weight.detach())

    given = "teacher.weights=a/teacher.safetensors", "student.plan=a/plan.json"
    command(*QUICK, *given, "output_dir=b")
    command(*QUICK, *given, "student.scratch=true", "output_dir=c")
    trained, fresh = (load_file(f"{run}/student.safetensors") for run in "bc")
    student.load_state_dict(trained)
    student.load_state_dict(fresh)
    assert "linear" not in (tmp_path / "b/losses.yaml").read_text()
    assert "linear" in (tmp_path / "c/losses.yaml").read_text()
    command("command=export", "resume=b")
    close(load_file("b/export/student.safetensors"), trained)


@pytest.mark.filterwarnings("ignore:The teacher's accuracy")
def test_a_pruned_run_resumes_to_the_same_weights(command):  # noqa: F811
    same = *QUICK, "student.ratio=0.5", "scheduler=constant", "teacher.pretrain.epochs=1"
    command(*same, "output_dir=whole")
    weights = "teacher.weights=whole/teacher.safetensors"
    command(*same, weights, "output_dir=again")
    close(load_file("again/student.safetensors"), load_file("whole/student.safetensors"))
    command("resume=whole")
    close(load_file("again/student.safetensors"), load_file("whole/student.safetensors"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["command=prune"], "needs student=pruned"),
        (["student=pruned", "student.ratio=2"], "from 0 to below 1"),
        (["student=pruned", "student.sensitivity=true"], "Give flops or parameters"),
        (["student=pruned", "+student.ratios=0.5"], "ratios"),
        (["student=pruned", "student.importance=l1"], "one of magnitude"),
        (["student=pruned", "student.weights=x"], "need its plan"),
        (["student=pruned", "student.plan=x.json"], "Cannot read the pruning plan"),
    ],
)
def test_mistakes_stop_the_command_before_it_writes(command, tmp_path, overrides, message):  # noqa: F811
    with pytest.raises(SystemExit, match=message):
        command(*overrides, "output_dir=run")
    assert not list(tmp_path.iterdir())
