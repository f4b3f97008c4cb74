"""What is special to single losses, and mistakes in using them."""

import math

import pytest
import torch
from torch.nn import functional

from distill import DistillError, losses
from tests.by_hand import close
from tests.losses import definitions


@pytest.mark.parametrize("in_both", [False, True])
def test_kd_with_classes_that_the_teacher_rules_out(in_both):
    student, teacher = torch.randn(2, 3, 4)
    student.requires_grad_()
    teacher[:, 0] = -math.inf
    given = student.masked_fill(teacher.isinf() & in_both, -math.inf)
    logs = student[:, 1:].log_softmax(1) if in_both else student.log_softmax(1)[:, 1:]
    expected = functional.kl_div(logs, teacher.softmax(1)[:, 1:], reduction="batchmean")
    close(
        *([x, *torch.autograd.grad(x, student)] for x in (losses.KD(1)(given, teacher), expected))
    )


def test_kd_is_dkd_with_the_rest_weighted_by_the_teachers_doubt():
    (student, teacher), target = torch.randn(2, 1, 7), torch.tensor([2])
    doubt = float(1 - (teacher / 4).softmax(1)[0, 2])
    close(losses.DKD(1, doubt)(student, teacher, target), losses.KD()(student, teacher))


def test_dkd_targets():
    (student, teacher), loss = torch.randn(2, 3, 5), losses.DKD()
    labels = torch.tensor([1, -100, 4])
    close(loss(student, teacher, labels), loss(student[::2], teacher[::2], labels[::2]))
    expected = loss(student, teacher, teacher.argmax(1))
    close([loss(student, teacher), loss(student, teacher, teacher.softmax(1))], [expected] * 2)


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


def test_cross_entropy_shifted_for_a_language_model():
    logits, ids = torch.randn(2, 4, 5), torch.randint(5, (2, 4))
    mask = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]])
    rows, labels = torch.cat([logits[0, :2], logits[1, 1:3]]), torch.cat([ids[0, 1:3], ids[1, 2:]])
    close(losses.CrossEntropy(shift=1)(logits, ids, mask), functional.cross_entropy(rows, labels))


BCE = functional.binary_cross_entropy_with_logits


@pytest.mark.parametrize(
    ("shape", "target", "expected"),
    [
        ((2, 3), [2, 0], functional.cross_entropy),
        ((2, 3), [[0.5, 0.5, 0], [0, 0, 1.0]], functional.cross_entropy),
        ((2, 3), [[1, 1, 0], [0, 0, 1]], lambda x, y: BCE(x, y.float())),
        ((2, 1), [1.0, 0.0], lambda x, y: BCE(x[:, 0], y)),
        ((2,), [1, 0], lambda x, y: BCE(x, y.float())),
        ((2, 1), [0.3, 7.0], lambda x, y: functional.mse_loss(x[:, 0], y)),
        ((2, 2), [[0.3, -1], [2, 1]], functional.mse_loss),
    ],
)
def test_the_task_loss_suits_the_target(shape, target, expected):
    output, target = torch.randn(shape), torch.tensor(target)
    close(losses.Task()(output, target), expected(output, target))


def test_a_mask_on_single_features():
    (student, teacher), mask = torch.randn(2, 4, 6), torch.rand(4, 6) > 0.5
    close(losses.L1()(student, teacher, mask), (student - teacher)[mask].abs().mean())
    close(
        losses.MSE()(student[0], teacher[0], mask[0]),
        (student - teacher)[0, mask[0]].square().mean(),
    )


def test_mgd_hides_whole_pixels_at_its_rate():
    loss, student = losses.MGD(), torch.randn(8, 3, 30, 30, requires_grad=True)
    loss(student, torch.randn(8, 3, 30, 30)).backward()
    hidden = student.grad == 0
    assert torch.equal(hidden.all(1), hidden.any(1))
    assert float(hidden.float().mean()) == pytest.approx(0.65, abs=0.02)


def test_ofd_margins_from_batch_norm_match_a_simulation():
    scale, shift = torch.tensor([1.0, -2.0, 0.1]), torch.tensor([0.5, -1.0, 5.0])
    drawn = torch.randn(400_000, 3) * scale + shift
    margins = torch.stack(
        [
            drawn[:, 0][drawn[:, 0] < 0].mean(),
            drawn[:, 1][drawn[:, 1] < 0].mean(),
            torch.tensor(-0.3),
        ]
    )
    student = torch.zeros(1, 3, requires_grad=True)
    losses.OFD()(student, torch.full((1, 3), -100.0), scale=scale, shift=shift).backward()
    close(-student.grad[0] / 2, margins, rtol=0, atol=0.01)


def test_vid_starts_from_a_variance_of_five():
    features = torch.randn(2, 3)
    close(losses.VID()(features, features), torch.tensor(math.log(5) / 2))


def test_crd_moves_its_banks_only_in_training():
    loss, (student, teacher) = losses.CRD(10, width=4), torch.randn(2, 2, 3)
    indices = torch.tensor([7, 1])
    loss.eval()(student, teacher, indices)
    before = loss.banks.clone()
    assert not loss.started
    loss.train()(student, teacher, indices)
    new = functional.normalize(torch.stack([loss.heads[0](student), loss.heads[1](teacher)]), dim=2)
    before[:, indices] = functional.normalize(before[:, indices] + new.detach(), dim=2)
    close(loss.banks, before)
    partitions = loss.log_partitions.clone()
    loss(teacher, student, indices)
    assert loss.started and torch.equal(loss.log_partitions, partitions)


def test_fsp_pools_the_larger_map():
    student, teacher = ([torch.randn(2, 3, 4, 4), torch.randn(2, 5, 2, 2)] for _ in range(2))
    flows = [
        torch.einsum("bihw,bjhw->bij", functional.max_pool2d(a, 2), b) / 4
        for a, b in (student, teacher)
    ]
    close(losses.FSP()(student, teacher), functional.mse_loss(*flows))


def test_rkd_in_many_chunks_and_with_repeated_samples(monkeypatch):
    student, teacher = torch.randn(2, 7, 1, 4, dtype=torch.float64)
    student.requires_grad_()
    monkeypatch.setattr(losses.rkd, "_TRIPLETS_ON_CPU", 100)
    pair = losses.RKD()(student, teacher), definitions.rkd(None, list(student), list(teacher))
    close(*([x, *torch.autograd.grad(x, student)] for x in pair))
    twice = losses.RKD()(student.float()[[0, 0, 1, 2]], teacher.float()[[0, 0, 1, 2]])
    assert torch.autograd.grad(twice, student)[0].abs().max() < 100


def test_a_large_gram_matrix_has_the_true_gradient():
    student, teacher = torch.randn(2, 64, 1, 2000, dtype=torch.float64)
    student.requires_grad_()
    pair = losses.SP()(student, teacher), definitions.sp(None, list(student), list(teacher))
    close(*([x, *torch.autograd.grad(x, student)] for x in pair), rtol=1e-8, atol=1e-14)


X = torch.zeros(2, 3, 4)


def used(loss, *arguments):
    loss(*arguments)
    return loss


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: losses.KD(0), "positive"),
        (lambda: losses.KD("4"), "positive"),
        (lambda: losses.JSD(2), "from 0 to 1"),
        (lambda: losses.CrossEntropy(2), "from 0 to 1"),
        (lambda: losses.AttentionMap("l2"), "'mse' or 'kl'"),
        (lambda: losses.KD(axis=3)(X, X), "no axis 3"),
        (lambda: losses.KD()(X, X[:1]), "equal shapes"),
        (lambda: losses.KD()(X[..., :1], X[..., :1]), "sigmoid=True"),
        (lambda: losses.MSE()(X, X[..., :1]), "equal shapes"),
        (lambda: losses.AT()(X, X[:, :1]), "apart from axis 2"),
        (lambda: losses.AT()(X[0], X[0]), "no positions"),
        (lambda: losses.RKD()(X, X[:1]), "same batch"),
        (lambda: losses.RKD()(*torch.zeros(2, 9000, 1)), "at most 8192"),
        (lambda: losses.FSP()(X, X), "list of 2"),
        (lambda: losses.MiniLM(3)([X], [X]), "does not divide"),
        (lambda: losses.AttentionMap()(X, X), "/attention"),
        (lambda: losses.CRD(2)(X, X, torch.tensor([0, 2])), "from 0 to below"),
        (lambda: losses.CRD(2)(X, X, None), "index in the data set"),
        (lambda: used(losses.VID(), X, X)(X[..., :2], X[..., :2]), "a loss of its own"),
        (lambda: losses.ReviewKD()([X[None]], [X[None]], torch.eye(3, 4)[None]), "whole rows"),
        (lambda: losses.ModelLoss()({"logits": X}), "holds no loss"),
        (lambda: losses.MSE()(X, X, torch.ones(3, 2)), "does not fit"),
        (lambda: losses.MSE()(X, X, torch.ones(2, 1)), "does not fit"),
        (lambda: losses.MSE()(X, X, torch.full((2, 3), -math.inf)), "1 where a position counts"),
        (lambda: losses.KD()(X, X, torch.ones(2, 3, 4)), "covers the class axis"),
        (lambda: losses.DKD()(X, X, torch.zeros(2, 4).long()), "cannot pair"),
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


@pytest.mark.parametrize(
    ("first", "later"),
    [([[0.0, 0.0], [1.0, 1.0]], [[3.0, 0.0], [1.0, 2.0]]), ([[0.0, 1.0]] * 2, [[1.0, 1.0]] * 2)],
)
def test_labels_that_contradict_a_guessed_task_are_refused(first, later):
    task, output = losses.Task(), torch.randn(2, 2)
    close(task(output, torch.tensor(first)), task(output, torch.tensor(first)))
    with pytest.raises(DistillError, match="first labels were taken for"):
        task(output, torch.tensor(later))


def test_rkd_refuses_a_second_derivative_of_its_angles():
    student, teacher = torch.randn(5, 3, requires_grad=True), torch.randn(5, 4)
    with pytest.raises(DistillError, match="no second derivative"):
        torch.autograd.grad(losses.RKD()(student, teacher), student, create_graph=True)
    torch.autograd.grad(losses.RKD(angle=0)(student, teacher), student, create_graph=True)
