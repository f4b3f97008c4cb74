"""Scores against scikit-learn's and against their definitions."""

import pytest
import torch
from torch.nn import functional

from distill.train.metrics import Tallies

metrics = pytest.importorskip("sklearn.metrics")


def scored(output, labels, task="auto", teachers=None, own=None):
    """In uneven batches on two ranks, one of which also runs a batch that does not count."""
    ranks = [Tallies(task, own or {}) for _ in range(2)]
    for rank, rows, counts in (
        (0, slice(0, 3), True),
        (1, slice(3, 4), True),
        (0, slice(4, None), True),
        (1, slice(0, 2), False),
    ):
        batch = {} if labels is None else {"labels": labels[rows]}
        ranks[rank].update(
            output[rows], None if teachers is None else teachers[rows], batch, counts
        )
    return ranks[0].result([rank.plain() for rank in ranks])


def test_classes_agreement_and_a_users_own():
    (output, teachers), labels = torch.randn(2, 30, 4), torch.randint(4, (30,))
    own = {"each": lambda x, _: x[:, 0], "mean": lambda x, _: float(x.mean())}
    expected = {
        "accuracy": metrics.accuracy_score(labels, output.argmax(1)),
        "f1": metrics.f1_score(labels, output.argmax(1), average="macro"),
        "loss": metrics.log_loss(labels, output.softmax(1)),
        "agreement": metrics.accuracy_score(teachers.argmax(1), output.argmax(1)),
        "each": float(output[:, 0].mean()),
        "mean": float(output.mean()),
    }
    assert scored(output, labels, teachers=teachers, own=own) == pytest.approx(expected, rel=1e-4)
    assert scored(output, None, teachers=teachers) == {"agreement": expected["agreement"]}


def test_regression_and_several_labels():
    output, labels = torch.randn(2, 9, 2)
    expected = {
        "mse": metrics.mean_squared_error(labels, output),
        "mae": metrics.mean_absolute_error(labels, output),
    }
    assert scored(output, labels) == pytest.approx(expected)
    wrong = metrics.hamming_loss(labels > 0, output > 0)
    assert scored(output, (labels > 0).long())["accuracy"] == pytest.approx(1 - wrong)


def test_segmentation_leaves_ignored_pixels_out():
    output, labels = torch.randn(6, 3, 4, 4), torch.randint(3, (6, 4, 4))
    labels[:, 0] = -100
    iou = metrics.jaccard_score(
        labels[:, 1:].flatten(), output.argmax(1)[:, 1:].flatten(), average="macro"
    )
    assert scored(output, labels)["miou"] == pytest.approx(iou)


def test_perplexity_is_over_all_next_tokens():
    output, ids = torch.randn(6, 5, 7), torch.randint(7, (6, 5))
    ids[:3, 3:] = -100
    expected = functional.cross_entropy(output[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp()
    assert scored(output, ids, "language_model")["perplexity"] == pytest.approx(float(expected))
