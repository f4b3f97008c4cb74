"""Scores against scikit-learn's and against their definitions."""

import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

from distill import Trainer, losses
from distill.data import Splits
from tests.models import Net

metrics = pytest.importorskip("sklearn.metrics")
pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")


def scored(output, labels, task="auto", teachers=None, own=None, ending=lambda x: x):
    """The scores of a student that looks each sample's output up, in uneven batches."""

    def looking_up(table):
        return Net(
            lambda self, index: ending(table[index] + 0 * self.f.bias), f=torch.nn.Linear(1, 1)
        )

    indices = torch.arange(len(output))
    samples = TensorDataset(indices) if labels is None else TensorDataset(indices, labels)
    teacher, data = (
        looking_up(output if teachers is None else teachers),
        Splits(samples, samples, task=task),
    )
    trainer = Trainer(
        teacher, looking_up(output), data, None, batch_size=4, metrics=own, device="cpu"
    )
    scores = trainer.evaluate()["student"]
    left_out = ["parameters"] + ([] if teachers is not None else ["agreement", "teacher_mse"])
    return {name: value for name, value in scores.items() if name not in left_out}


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


def test_torchmetrics_work_as_they_are_on_tokens_with_ignored_labels():
    library = pytest.importorskip("torchmetrics")
    output, labels = torch.randn(9, 5, 4), torch.randint(4, (9, 5))
    labels[::2, 3:] = -100
    own = {"kappa": library.CohenKappa("multiclass", num_classes=4)}
    own["auc"] = library.AUROC("multiclass", num_classes=4)
    logits, known = output[labels >= 0], labels[labels >= 0]
    scores = scored(output, labels, own=own)
    assert scores["kappa"] == pytest.approx(
        metrics.cohen_kappa_score(known, logits.argmax(1)), abs=1e-6
    )
    expected = metrics.roc_auc_score(known, logits.softmax(1), multi_class="ovr")
    assert scores["auc"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("ending", "labels"),
    [
        (lambda x: x.softmax(1), torch.arange(12) % 3),
        (lambda x: x.log_softmax(1), torch.arange(12) % 3),
        (torch.sigmoid, (torch.arange(36).view(12, 3) % 5 < 2).float()),
    ],
)
def test_a_model_that_ends_in_probabilities_scores_as_its_logits_do(ending, labels):
    output = torch.randn(12, 3)
    assert scored(output, labels, ending=ending) == pytest.approx(scored(output, labels), rel=1e-5)


def test_one_probability_that_is_squeezed_scores_as_its_logit_does():
    output, labels = torch.randn(12, 1), (torch.arange(12) % 3 == 0).float()
    scores = scored(output, labels, ending=lambda x: x.sigmoid().squeeze(1))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, output[:, 0] > 0))


def test_binary_torchmetrics_get_probabilities_whatever_a_batch_holds():
    library = pytest.importorskip("torchmetrics")
    output, labels = 2 * torch.randn(40, 2), torch.randint(2, (40, 2))
    output[:8] = torch.rand(8, 2)  # logits that could be taken for probabilities
    own = {"precision": library.AveragePrecision("multilabel", num_labels=2)}
    expected = metrics.average_precision_score(labels, output)
    scores = scored(output, labels.float(), "binary", own=own)
    assert scores["precision"] == pytest.approx(expected, abs=1e-6)


def test_a_yes_or_no_that_is_unknown_is_not_scored():
    output, labels = torch.randn(12, 3), torch.randint(2, (12, 3))
    labels[0], labels[5, 1] = -100, -100
    known = labels >= 0
    expected = {
        "accuracy": metrics.accuracy_score(labels[known], output[known] > 0),
        "loss": metrics.log_loss(labels[known], output[known].sigmoid()),
    }
    assert scored(output, labels, "binary") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "ending",
    [
        lambda x: x.clone().sigmoid_(),
        lambda x: x.sigmoid()[:, 0].clone(),
        lambda x: torch.cat([0 * x, x], 1).softmax(1)[:, 1],
    ],
)
def test_any_way_to_one_probability_scores_as_its_logit_does(ending):
    output, labels = torch.randn(12, 1), (torch.arange(12) % 3 == 0).float()
    assert scored(output, labels, ending=ending) == pytest.approx(scored(output, labels), rel=1e-4)


def test_a_collections_members_keep_their_names_apart_and_their_directions(tmp_path):
    library = pytest.importorskip("torchmetrics")
    top_two = library.Accuracy("multiclass", num_classes=4, top_k=2)
    own = {"acc": library.MetricCollection({"accuracy": top_two})}
    output, labels = torch.randn(30, 4), torch.arange(30) % 4
    scores = scored(output, labels, own=own)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, output.argmax(1)))
    assert scores["acc_accuracy"] == pytest.approx(metrics.top_k_accuracy_score(labels, output))

    x = torch.randn(16, 2)
    samples, errors = (
        TensorDataset(x, 3 * x),
        library.MetricCollection([library.MeanAbsoluteError()]),
    )
    models, data = (torch.nn.Linear(2, 2) for _ in range(2)), Splits(samples, validation=samples)
    options = {"metrics": {"my": errors}, "monitor": "my_MeanAbsoluteError", "patience": 2}
    options |= {"losses": lambda merged: merged.add_loss(losses.MSE(), target="labels")}
    scores = Trainer(*models, data, output_dir=tmp_path, epochs=20, progress=False, **options).fit()
    assert scores["student"]["mae"] < scores["start"]["mae"] - 0.005
