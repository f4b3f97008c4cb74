"""What must hold for every loss: its definition, masks, sums and counts, and half precision."""

import math

import pytest
import torch
from torch.nn import functional

from distill import losses
from tests.by_hand import close
from tests.losses.definitions import CASES

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

every_loss = pytest.mark.parametrize("name", CASES)
EXACT = {"rtol": 1e-7, "atol": 1e-9}
WIDTH = 6


def batch(lengths, device="cpu"):
    student, teacher = torch.randn(2, len(lengths), max(lengths), WIDTH, dtype=torch.float64) * 2
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return student.to(device).requires_grad_(), teacher.to(device), mask.to(device)


def called(name, loss, student, teacher, mask=None, method="__call__"):
    arguments, more = CASES[name].arguments(student, teacher)
    torch.manual_seed(1)
    return getattr(loss, method)(*arguments, mask=mask, **more)


def with_gradients(value, student, loss):
    leaves = [student, *loss.parameters()]
    return [value, *torch.autograd.grad(value, leaves, allow_unused=True, materialize_grads=True)]


def test_no_loss_is_left_out():
    tested = {type(case.make()).__name__ for case in CASES.values()}
    assert set(losses.__all__) - tested == {"Loss", "Tally", "ModelLoss"}


@every_loss
@hypothesis.settings(max_examples=8, deadline=None, derandomize=True, database=None)
@hypothesis.given(st.lists(st.integers(1, 7), min_size=3, max_size=5), st.integers(0, 999))
def test_value_and_gradient_equal_the_definition(name, lengths, seed):
    torch.manual_seed(seed)
    lengths = lengths if seed % 3 else [lengths[0]] * len(lengths)
    (student, teacher, mask), loss = batch(lengths), CASES[name].make()
    called(name, loss, student, teacher)  # makes its weights
    value = called(name, loss, student, teacher, mask if seed % 3 else None)
    sides = (
        [x[:length] for x, length in zip(side, lengths, strict=True)] for side in (student, teacher)
    )
    torch.manual_seed(1)
    expected = CASES[name].definition(loss, *sides)
    close(*(with_gradients(x, student, loss) for x in (value, expected)), **EXACT)


@every_loss
@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e30])
def test_junk_and_more_padding_under_the_mask_change_nothing(device, name, junk):
    (student, teacher, mask), case = batch([5, 2, 3, 1], device), CASES[name]
    loss = losses.MGD() if name == "MGD" else case.make()
    called(name, loss, student, teacher, mask)  # makes its weights
    expected = with_gradients(called(name, loss, student, teacher, mask), student, loss)

    longer = functional.pad(mask, (0, 3, 0, 1))  # three more positions, and a whole sample
    arguments, more = case.arguments(
        *(functional.pad(x, (0, 0, 0, 3, 0, 1)) for x in (student, teacher))
    )

    def spoilt(x, keep):
        if isinstance(x, list):
            return [spoilt(part, keep) for part in x]
        if name.startswith("Attention"):
            keep = keep[:, None, :, None] & keep[:, None, None]
        keep = keep.reshape(*keep.shape, *[1] * (x.ndim - keep.ndim))
        return torch.where(keep, x, junk if x.is_floating_point() else 10**6)

    def outcome(keep):
        extra = {key: spoilt(x, keep if x.ndim > 1 else keep.any(1)) for key, x in more.items()}
        torch.manual_seed(1)
        value = loss(*(spoilt(x, keep) for x in arguments), mask=keep, **extra)
        leaves = [student, *loss.parameters()]
        gradients = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
        return [value, *gradients]

    close(outcome(longer), expected, **EXACT)
    assert not any(x.any() for x in outcome(longer & False))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.splits])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_sums_and_counts_add_up_over_parts_of_a_batch(name, size):
    (student, teacher, mask), loss = batch([7, 2, 3, 1, 5, 5, 6, 2]), CASES[name].make()
    whole = called(name, loss, student, teacher, mask)
    tallies = []
    for s, t, own in zip(*(x.split(size) for x in (student, teacher, mask)), strict=True):
        length = int(own.sum(1).max())
        own = None if own[:, :length].all() else own[:, :length]
        tallies.append(called(name, loss, s[:, :length], t[:, :length], own, "tally"))
    parts = sum(x.sum for x in tallies) / sum(x.size for x in tallies)
    close(*(with_gradients(x, student, loss) for x in (parts, whole)), **EXACT)


FILLS = {
    "zero": torch.zeros,
    "constant": lambda *shape: torch.full(shape, 3.0),
    "thousands": lambda *shape: torch.randn(shape) * 3000,
    "ordinary": torch.randn,
}


def is_past_float16(name, student, teacher):
    """Where the true gradient is above 65,504. FSP is of the fourth degree, and the BatchNorms of
    ReviewKD each multiply by 316 on a constant."""
    if name == "ReviewKD":
        return student in ("zero", "constant") and teacher == "thousands"
    return name == "FSP" and "thousands" in (student, teacher)


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_finite_float32(device, name, dtype):
    for ours in FILLS:
        for theirs in FILLS:
            student, teacher = (FILLS[x](8, 5, WIDTH).to(device, dtype) for x in (ours, theirs))
            student.requires_grad_()
            loss = CASES[name].make()
            arguments, more = CASES[name].arguments(student, teacher)
            loss(*arguments, **more)  # makes its weights
            torch.manual_seed(1)
            with torch.autocast(device, dtype):
                value = loss(*arguments, **more)
            found = with_gradients(value, student, loss)
            assert value.dtype == torch.float32
            if dtype is torch.float16 and is_past_float16(name, ours, theirs):
                del found[1]
            assert all(x.isfinite().all() for x in found), (ours, theirs)
            torch.manual_seed(1)
            wide = torch.utils._pytree.tree_map(
                lambda x: x.float() if x.is_floating_point() else x, arguments
            )
            close(value, loss(*wide, **more))


@pytest.mark.parametrize(
    "name", [x for x in CASES if CASES[x].make().on_logits and not CASES[x].teacher]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("ruled_out", [slice(0, 2), slice(1, None)])
def test_minus_infinity_in_the_teachers_logits(device, name, dtype, ruled_out):
    student, teacher = torch.randn(2, 4, 3, WIDTH, device=device).to(dtype)
    teacher[..., ruled_out] = -math.inf
    loss = CASES[name].make()
    value = called(name, loss, student.requires_grad_(), teacher)
    assert all(x.isfinite().all() for x in with_gradients(value, student, loss))
    assert 0 < value < 1e4 or name == "DKD"


@every_loss
def test_a_nan_is_never_hidden(name):
    student, teacher, _ = batch([3, 3, 3])
    spoilt = student.detach().index_put((torch.tensor(0),) * 3, torch.tensor(math.nan).double())
    assert called(name, CASES[name].make(), spoilt, teacher).isnan()


@pytest.mark.parametrize(
    "name", [x for x in CASES if not x.startswith(("Attention", "MGD", "Review"))]
)
def test_maps_and_vectors_are_sequences_in_another_shape(name):
    (student, teacher, mask), case = batch([6, 4, 2]), CASES[name]
    loss = case.make()
    called(name, loss, student, teacher)  # makes its weights
    expected = called(name, loss, student, teacher, mask)

    def as_map(x):
        if isinstance(x, list):
            return list(map(as_map, x))
        x = x.unflatten(1, (3, 2)) if x.ndim > 1 else x
        return x.movedim(-1, 1) if x.ndim == 4 else x

    arguments, more = case.arguments(student, teacher)
    more = {key: as_map(x) for key, x in more.items()}
    torch.manual_seed(1)
    tally = loss.tally(*map(as_map, arguments), as_map(mask), axis=1, **more)
    close(tally.mean, expected, **EXACT)
    if not loss.least_positions:
        one = student[:, :1], teacher[:, :1]
        close(called(name, loss, *(x[:, 0] for x in one)), called(name, loss, *one), **EXACT)
