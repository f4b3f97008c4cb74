"""The merged program as an `nn.Module`, and what it leaves of the two models."""

import copy
import gc
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import losses, merge
from tests.by_hand import assert_trains_like_by_hand, close, is_copied
from tests.models import MLP, Net, TwoCells


def distilled(teacher, student, x, name="first"):
    merged = merge(teacher, student, x)
    merged.add_loss(losses.MSE(), "output", "output", name="output")
    merged.add_loss(losses.MSE(), name, name, name="hint")
    return merged


def by_hand(teacher, student, x):
    with torch.no_grad():
        target = copy.deepcopy(teacher).eval()(x)
    return functional.mse_loss(student(x), target)


def flags(model):
    return [module.training for module in model.modules()]


def test_train_and_eval_reach_only_the_student():
    teacher, student, x = MLP(8), MLP(), torch.randn(6, 4)
    teacher.drop.eval()
    before = flags(teacher)
    merged = distilled(teacher, student, x)
    for training in (False, True):
        merged.train(training)
        assert set(flags(student)) == {training}
        torch.manual_seed(1)
        found = merged(x).terms["output"]
        torch.manual_seed(1)
        close(found, by_hand(teacher, student, x))
        assert flags(teacher) == before


def test_a_batch_norm_that_the_user_froze_stays_frozen(device):
    student = MLP()
    student.norm.eval()
    batches = [torch.randn(6, 4) for _ in range(3)]
    assert_trains_like_by_hand(MLP(8), student, batches, [("norm", "norm")], device)
    assert not student.norm.training and student.drop.training
    assert student.norm.num_batches_tracked == 0


def test_a_teacher_with_its_own_train_method():
    class Switching(nn.Module):
        scale = 2.0

        def train(self, mode=True):
            self.scale = 2.0 if mode else 3.0
            return super().train(mode)

        def forward(self, x):
            return x * self.scale

    teacher, x = Switching().train(), torch.ones(2)
    close(merge(teacher, nn.Identity(), x).fetch("teacher_output", x)["teacher_output"], x * 3)
    assert teacher.training and teacher.scale == 2


def test_double_and_to_move_the_teacher_too(device):
    teacher, student, x = MLP(8), MLP().eval(), torch.randn(6, 4)
    merged = distilled(teacher, student, x)
    merged(x)
    for dtype in (torch.float64, torch.float32):
        merged.to(device, dtype)
        merged.add_loss(losses.MSE(), "norm", "norm")
        x = x.to(device, dtype)
        *_, result = (merged(x) for _ in range(3))
        assert result.loss.dtype == dtype and is_copied(merged)
        close(result.terms["output"], by_hand(teacher, student, x))


def test_autocast(device):
    teacher, student, x = (
        MLP(8).to(device).eval(),
        MLP().to(device).eval(),
        torch.randn(6, 4).to(device),
    )
    merged = distilled(teacher, student, x)
    for enabled in (True, False, True):
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            result, found = merged(x), merged.fetch("teacher_output", x)["teacher_output"]
            close([result.output, found], [student(x), teacher(x)], rtol=0, atol=0)
        assert result.loss.dtype == torch.float32


def test_inference_mode_and_no_grad():
    teacher, student = MLP(8), MLP().eval()
    with torch.inference_mode():
        merged = distilled(teacher, student, torch.randn(2, 4))
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            x = torch.randn(6, 4)
            result = merged(x)
            close(result.terms["output"], by_hand(teacher, student, x))
    result.loss.backward()
    assert is_copied(merged) and student.first.weight.grad.any()


def test_the_teacher_stays_bit_identical(device):
    teacher, x = MLP(8).to(device), torch.randn(6, 4, device=device)
    teacher.head.requires_grad_(False)
    before = copy.deepcopy(teacher)
    merged = distilled(teacher, MLP().to(device), x)
    optimizer = torch.optim.AdamW(merged.parameters())
    repr(merged), merged.fetch(merged.variables, x), merged.to_fx(x)(x).loss.backward()
    for _ in range(3):
        merged.train()(x).loss.backward()
        optimizer.step()
    close(teacher.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert flags(teacher) == flags(before)
    for ours, theirs in zip(teacher.parameters(), before.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad and ours.grad is None
    assert not set(teacher.parameters()) & set(merged.parameters())
    assert {key.split(".")[0] for key in merged.state_dict()} == {"student", "terms"}


@pytest.mark.parametrize("assign", [False, True])
def test_weights_loaded_after_the_merge_take_effect(assign):
    teacher, other, x = MLP(8), MLP(8), torch.randn(6, 4)
    other(x)
    merged = merge(teacher, MLP(), x)
    merged.fetch("teacher_output", x)
    teacher.load_state_dict(other.state_dict(), assign=assign)
    close(merged.fetch("teacher_output", x)["teacher_output"], other.eval()(x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("same", [False, True])
def test_one_object_on_both_sides_or_a_shared_backbone(same, autocast):
    student, x = MLP(), torch.randn(6, 4)
    teacher = student if same else nn.Sequential(student.first, student.norm, nn.Linear(6, 3))
    hand_teacher, hand_student = copy.deepcopy((teacher, student))
    merged = merge(teacher, student, x)
    merged.add_loss(losses.MSE(), "output", "output")
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (merged, hand_student)]
    for step in range(3):
        for optimizer in optimizers:
            torch.manual_seed(step)
            with torch.autocast("cpu", enabled=autocast):
                ours = optimizer is optimizers[0]
                loss = merged(x).loss if ours else by_hand(hand_teacher, hand_student, x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        close(student.state_dict(), hand_student.state_dict())
    assert student.norm.num_batches_tracked == 3 and is_copied(merged)


def leftovers(*models):
    modules = [module for model in models for module in model.modules()]
    hooks = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules)
    modes = torch._C._len_torch_function_stack()
    return hooks, modes, sys.getprofile(), torch.is_grad_enabled(), [flags(x) for x in models]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("failing", ["teacher", "live teacher", "student"])
def test_an_exception_leaves_nothing_behind(failing, error):
    def forward(self, x):
        h = self.first(x).sin()
        if self.fails and len(x) == 3:
            raise error
        return h

    teacher = Net(forward, first=nn.Linear(4, 4), fails=failing != "student")
    student = Net(forward, first=nn.Linear(4, 4), fails=failing == "student")
    before = leftovers(teacher, student)
    merged = distilled(teacher, student, torch.randn(2, 4))
    merged.add_loss(losses.MSE(), "/sin", "/sin")
    if failing == "live teacher":
        merged.keep_live()
    with pytest.raises(error):
        merged(torch.randn(3, 4))
    assert leftovers(teacher, student) == before
    x = torch.randn(2, 4)
    close(merged(x).terms["output"], by_hand(teacher, student, x))


def test_the_student_alone_can_be_copied_pickled_and_exported():
    student, x = MLP(), torch.randn(6, 4)
    attributes = [set(vars(module)) for module in student.modules()]
    distilled(MLP(8), student, x)(x).loss.backward()
    student.eval()
    assert [set(vars(module)) for module in student.modules()] == attributes
    exported = torch.export.export(student, (x,)).module()
    for other in (copy.deepcopy(student), pickle.loads(pickle.dumps(student)), exported):
        close(other(x), student(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_merged_program_can_be_copied(duplicate):
    x = torch.randn(2, 5, 4)
    merged = distilled(TwoCells(8), TwoCells(6), x, "cell[0]")
    expected = merged(x).loss
    other = duplicate(merged)
    close(other(x).loss, expected)
    other(x).loss.backward()
    assert all(x.grad is not None for x in other.parameters())
    assert all(x.grad is None for x in merged.parameters())
    assert is_copied(other) and not is_copied(duplicate(merged.keep_live()))


@pytest.mark.parametrize("varying", [False, True])
def test_memory_is_flat_over_a_thousand_steps(varying):
    merged = distilled(TwoCells(4), TwoCells(3), torch.randn(2, 2, 4), "cell[0]")
    optimizer = torch.optim.SGD(merged.parameters(), lr=0.01)

    def objects_after(steps):
        for step in range(steps):
            optimizer.zero_grad()
            merged(torch.randn(1 + varying * (step % 50), 2, 4)).loss.backward()
            optimizer.step()
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(200)
    assert objects_after(1000) - settled < 50


@pytest.mark.parametrize("live", [False, True])
def test_a_steps_tensors_are_freed_without_the_garbage_collector(live):
    def count():
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    merged = distilled(TwoCells(8), TwoCells(6), torch.randn(2, 5, 4), "cell[0]")
    merged.add_loss(losses.MSE(), "/relu", "/relu")
    if live:
        merged.keep_live()
    merged(torch.randn(2, 5, 4))
    gc.collect()
    gc.disable()
    try:
        before = count()
        for _ in range(5):
            merged(torch.randn(2, 5, 4))
        assert count() == before
    finally:
        gc.enable()


def test_importing_distill_imports_no_optional_package():
    banned = {"hydra", "omegaconf", "tensorboard", "sklearn", "torchvision", "timm", "transformers"}
    code = f"import sys; from distill import *; assert not {banned} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
