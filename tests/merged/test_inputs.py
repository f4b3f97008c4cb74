"""What reaches which model."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import DistillError, losses, merge
from tests.by_hand import assert_trains_like_by_hand, close, is_copied
from tests.models import MLP, Net


def model_with(forward):
    """A module whose `forward` has the signature of `forward`."""
    return type("Model", (nn.Module,), {"forward": forward})()


def taught(merged, *args, **keywords):
    return merged.fetch("teacher_output", *args, **keywords)["teacher_output"]


A, B = torch.ones(2), torch.full((2,), 5.0)
STUDENT = model_with(lambda self, a, b=None, extra=None: a)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, a, b: a - b,
        lambda self, b, a: a - b,
        lambda self, x, y: x - y,
        lambda self, x, y=None: x - y,
        lambda self, x, /, *, b: x - b,
        lambda self, a, cache=None, b=None: a - b if cache is None else None,
        lambda self, a, extra=None, *, b: a - b if extra is None else None,
        lambda self, *args, **kwargs: STUDENT(*args, **kwargs) - B,
    ],
)
def test_by_name_else_by_position(forward):
    for example in ((A, B), {"a": A, "b": B}):
        merged = merge(model_with(forward), STUDENT, example)
        for args, keywords in (((A, B), {}), ((A,), {"b": B}), ((), {"b": B, "a": A})):
            close(taught(merged, *args, **keywords), A - B)


def test_a_teacher_may_take_fewer_inputs_or_one_of_its_own():
    close(taught(merge(model_with(lambda self, x: x * 2), STUDENT, (A, B)), A, B), A * 2)
    merged = merge(model_with(lambda self, a, ids: a + ids), STUDENT, {"a": A, "ids": B})
    close(taught(merged, A, ids=B * 2), A + B * 2)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("b", B),
        (lambda b: b * 2, B * 2),
        (lambda first: first * 2, A * 2),
        (lambda first, second, scale=3: first + second * scale, A + B * 3),
        (lambda inputs: inputs["b"] + 1, B + 1),
        (lambda **given: given["a"] + given["b"], A + B),
        (lambda a, **_: -a, -A),
        (partial(functional.softplus, beta=2), functional.softplus(A, beta=2)),
        (torch.neg, -A),
        (nn.Tanh(), A.tanh()),
    ],
)
def test_data_name_map(source, expected):
    merged = merge(
        model_with(lambda self, x: x + 0), STUDENT, (A * 0, B * 0), data_name_map={"x": source}
    )
    merged.add_loss(losses.MSE(), "output", "output")
    close(taught(merged, A, B), expected)
    close(merged.to_fx(A * 0, B * 0)(A, B).loss, (A - expected).square().mean())


def test_a_teacher_with_its_own_resolution():
    def conv():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def larger(x):
        return functional.interpolate(x, scale_factor=2) * 2 - 1

    teacher, x = conv(), torch.rand(2, 3, 6, 6)
    merged = merge(teacher, conv(), x, data_name_map={"input": larger})
    assert merged.variables["teacher_0"].shape == (2, 4, 10, 10)
    close(taught(merged, x), teacher(larger(x)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_name_map": {"y": "a"}}, r"names 'y', but the forward of the teacher takes \['x'\]"),
        ({"data_name_map": {"x": "aa"}}, "no such input. Nearest: a"),
        ({"data_name_map": {"x": 3}}, "an input's name or a function"),
        ({"data_name_map": {"x": lambda a: a.nope}}, "fails on the example: AttributeError"),
        ({"data_name_map": ["x"]}, "is a dict"),
        ({"example_inputs": (A, A, A, A)}, "takes 3 inputs by position"),
        ({"example_inputs": {"b": A}}, "needs 'a'"),
        ({"example_inputs": None}, "the teacher fails on the example inputs: TypeError"),
        ({"teacher": model_with(lambda self, x, y: x)}, "teacher needs 'y'"),
        ({"teacher": "resnet"}, "must be an nn.Module"),
        ({"teacher": {}}, "at least one"),
        ({"student": MLP()}, "the student fails on the example inputs: RuntimeError"),
    ],
)
def test_mistakes_in_merge(options, message):
    good = {"teacher": model_with(lambda self, x: x * 2), "student": STUDENT, "example_inputs": A}
    with pytest.raises(DistillError, match=message):
        merge(**good | options)


def test_a_keyword_for_a_loss_reaches_only_a_model_that_declares_it():
    open_ended = model_with(lambda self, x, **kwargs: x + len(kwargs))
    declaring = model_with(lambda self, x, mask=None: x if mask is None else x * mask)
    x, mask = torch.rand(2, 3), torch.tensor([[1, 0, 1], [1, 1, 0]])
    for teacher, student in ((open_ended, declaring), (declaring, open_ended)):
        merged = merge(teacher, student, x)
        merged.add_loss(losses.MSE(), "output", "output", mask="mask")
        found = merged.fetch(["teacher_output", "output"], x, mask=mask)
        close(list(found.values()), [x * mask if m is declaring else x for m in (teacher, student)])
    close(merged(x, mask=mask, other=1).output, x + 1)


def test_missing_and_unknown_keywords():
    x, y = torch.randn(2, 4), torch.tensor([0, 1])
    merged = merge(MLP(), MLP(), x)
    merged.add_loss(losses.CrossEntropy(), "output", target="labels")
    with pytest.raises(DistillError, match=r"needs 'labels'.*Pass labels=\.\.\."):
        merged(x)
    with pytest.raises(DistillError, match="keyword 'lables'. Nearest: labels"):
        merged(x, lables=y)
    with pytest.raises(DistillError, match="it is None"):
        merged(x, labels=None)
    with pytest.raises(DistillError, match="by keyword"):
        merged(x, y)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, query, memory, mask=None):
        return self.attention(query, memory, memory, key_padding_mask=mask)[0] - memory.mean()


def test_examples_that_hide_something(device):
    """A batch of 1, a batch equal to the length, one tensor twice, and no mask."""
    mask = torch.tensor([[False, False, True], [False, True, True]])
    batches = [(torch.randn(2, 3, 4), torch.randn(2, 3, 4), m) for m in (None, mask, None, mask)]
    batches.append((torch.randn(5, 2, 4), torch.randn(5, 7, 4)))
    for shape in ((1, 3, 4), (3, 3, 4), (2, 3, 4)):
        teacher, student, x = Attending().to(device), Attending().to(device), torch.randn(shape)
        merged = assert_trains_like_by_hand(
            teacher, student, batches, [("output", "output")], device, example=(x, x, None)
        )
        assert is_copied(merged)


def test_one_tensor_for_two_arguments():
    teacher = model_with(lambda self, a, b: a * 3 if a is b else a - b)
    merged = merge(teacher, STUDENT, (A, A))
    close([taught(merged, A, B), taught(merged, B, B)], [A - B, B * 3])


def test_batch_norm_with_an_example_of_one(device):
    batches = [torch.randn(5, 4), torch.randn(3, 4)]
    pairs = [("norm", "norm")]
    assert_trains_like_by_hand(MLP(8), MLP(), batches, pairs, device, example=torch.randn(1, 4))


@dataclass
class Batch:
    x: torch.Tensor
    power: int


class Opaque:
    def __init__(self, x):
        self.x = x


def test_arguments_that_are_no_tensors():
    def forward(self, batch, mode, options, nothing):
        y = self.layer(batch.x) ** getattr(batch, "power", 1) * options["scale"][0]
        return {"y": y.tanh() if mode == "tanh" else y, "mode": mode, "nothing": nothing, "n": 3}

    teacher, student = (Net(forward, layer=nn.Linear(4, 4)) for _ in "ts")
    x = torch.randn(2, 4)
    batches = [
        (Batch(x, 1), "tanh", {"scale": [1.0]}, None),
        (Batch(x * 2, 2), "tanh", {"scale": [1.0]}, None),
        (Batch(x, 2), "none", {"scale": [torch.tensor(0.5)]}, None),
        (Opaque(x), "none", {"scale": [2]}, None),
        (Batch(-x, 1), "tanh", {"scale": [1.0]}, None),
    ]
    merged = assert_trains_like_by_hand(teacher, student, batches, [("output[y]", "output[y]")])
    assert is_copied(merged)
    assert taught(merged, *batches[0]) | {"y": 0} == {
        "y": 0,
        "mode": "tanh",
        "nothing": None,
        "n": 3,
    }


def test_several_teachers():
    big, wide, student, x = MLP(8).eval(), MLP(12).eval(), MLP().eval(), torch.randn(5, 4)
    teachers = {"big": big, "wide": wide}
    merged = merge(teachers, student, x, data_name_map={"wide": {"x": lambda x: x * 2}})
    merged.add_loss(losses.MSE(), "output", "teacher_big_output", name="big")
    merged.add_loss(losses.MSE(), "output", "wide.output", name="wide", weight=2)
    expected = functional.mse_loss(student(x), big(x)) + 2 * functional.mse_loss(
        student(x), wide(x * 2)
    )
    close([merged(x).loss, merged.to_fx(x)(x).loss], [expected] * 2)
    assert merged.variables["teacher_wide_first"].shape == (5, 12)
    assert set(merged.parameters()) == set(student.parameters())
    with pytest.raises(DistillError, match="Nearest: teacher_big_first"):
        merged.add_loss(losses.MSE(), "first", "teacher_big_frist")
    assert (
        "w_first" in merge(teachers, student, x, name_prefix={"big": "b_", "wide": "w_"}).variables
    )
    with pytest.raises(DistillError, match="name_prefix"):
        merge(teachers, student, x, name_prefix={"big": "t_", "wide": "t_"})
