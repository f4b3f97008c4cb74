"""Each loss against its definition, in float64 loops."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from distill import DistillError, losses
from tests.by_hand import close

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


def softmax(row, temperature=1.0):
    return (row / temperature).exp() / (row / temperature).exp().sum()


def kd(student, teacher):
    ours, theirs = softmax(student, 3.0), softmax(teacher, 3.0)
    return 9 * sum(p * (p / q).log() for p, q in zip(theirs, ours, strict=True))


def smoothed(student, teacher):
    logs = softmax(student).log()
    return -0.8 * logs[teacher.argmax()] - 0.2 * logs.mean()


# The loss, how the teacher's tensor becomes its second argument, and its value at one position.
CASES = {
    "KD": (losses.KD(3.0), lambda t: t, kd),
    "MSE": (losses.MSE(), lambda t: t, lambda s, t: ((s - t) ** 2).mean()),
    "classes": (losses.CrossEntropy(0.2), lambda t: t.argmax(-1), smoothed),
    "probabilities": (
        losses.CrossEntropy(),
        lambda t: t.softmax(-1),
        lambda s, t: -(softmax(t) * softmax(s).log()).sum(),
    ),
}


@pytest.mark.parametrize("case", CASES)
@hypothesis.settings(max_examples=30, deadline=None, derandomize=True, database=None)
@hypothesis.given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 999))
def test_value_and_gradient_equal_the_definition_whatever_is_under_the_mask(case, shape, seed):
    loss, second, definition = CASES[case]
    torch.manual_seed(seed)
    student, teacher = torch.randn(2, *shape, 5, dtype=torch.float64) * 3
    student.requires_grad_()
    mask = torch.rand(shape) < (seed % 4) / 3 if seed % 5 else None
    kept = [i for i in itertools.product(*map(range, shape)) if mask is None or mask[i]]
    expected = sum((definition(student[i], teacher[i]) for i in kept), student.sum() * 0)
    expected = expected / max(len(kept), 1)

    given, target = student, second(teacher)
    if mask is not None:
        given = torch.where(mask[..., None], student, math.nan)
        junk = math.inf if target.is_floating_point() else 10**6
        target = target.masked_fill(~mask.reshape(*shape, *[1] * (target.ndim - len(shape))), junk)
    value = loss(given, target, mask=mask)
    close(value, expected, rtol=1e-9, atol=1e-12)
    close(*(torch.autograd.grad(x, student) for x in (value, expected)), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(case, dtype):
    loss, second, _ = CASES[case]
    student, teacher = (torch.randn(2, 4, 5) * 3000).to(dtype)
    with torch.autocast("cpu", dtype):
        value = loss(student, second(teacher))
    assert value.dtype == torch.float32
    close(value, loss(student.float(), second(teacher.float())))


def test_kd_with_classes_that_the_teacher_rules_out():
    student, teacher = torch.randn(2, 3, 4)
    student.requires_grad_()
    teacher[:, 0] = -math.inf
    value = losses.KD(1.0)(student, teacher)
    expected = functional.kl_div(
        student.log_softmax(1)[:, 1:], teacher.softmax(1)[:, 1:], reduction="batchmean"
    )
    close(
        [value, *torch.autograd.grad(value, student)],
        [expected, *torch.autograd.grad(expected, student)],
    )


def test_classes_on_axis_one_and_ignored_labels():
    student, teacher = torch.randn(2, 2, 3, 4, 5)
    labels, mask = torch.randint(3, (2, 4, 5)), torch.rand(2, 4, 5) > 0.5
    labels[0, 0] = -100
    close(losses.CrossEntropy()(student, labels), functional.cross_entropy(student, labels))
    masked = functional.cross_entropy(student, labels.masked_fill(~mask, -100))
    close(losses.CrossEntropy(axis=1)(student, labels, mask), masked)
    last = losses.KD()(student.movedim(1, -1), teacher.movedim(1, -1), mask)
    close(losses.KD(axis=1)(student, teacher, mask), last)
    assert losses.CrossEntropy()(student, torch.full_like(labels, -100)) == 0


X = torch.zeros(2, 3, 4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: losses.KD(0), "positive"),
        (lambda: losses.KD("4"), "positive"),
        (lambda: losses.CrossEntropy(2), "from 0 to 1"),
        (lambda: losses.KD(axis=3)(X, X), "no axis 3"),
        (lambda: losses.KD()(X, X[:1]), "equal shapes"),
        (lambda: losses.MSE()(X, X[..., :1]), "equal shapes"),
        (lambda: losses.MSE()(X, X, torch.ones(3, 2)), "does not fit"),
        (lambda: losses.MSE()(X, X, torch.ones(2, 1)), "does not fit"),
        (lambda: losses.MSE()(X, X, torch.full((2, 3), -math.inf)), "1 where a position counts"),
        (lambda: losses.KD()(X, X, torch.ones(2, 3, 4)), "covers the class axis"),
        (lambda: losses.CrossEntropy()(X, torch.zeros(2, 3)), "cannot pair"),
        (lambda: losses.CrossEntropy()(X, torch.zeros(2, 4).long()), r"axis=\.\.\."),
        (
            lambda: losses.CrossEntropy()(torch.zeros(2, 3, 3, 3), torch.zeros(2, 3, 3).long()),
            "axis",
        ),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(DistillError, match=message):
        mistake()
