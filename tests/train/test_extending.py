"""What users add from outside the package: tasks, metrics, callbacks, loggers and teachers."""

import copy
import json
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from distill import DistillError, Stage, Trainer, losses
from distill.callbacks import Callback
from distill.data import Splits
from distill.errors import Interrupted
from distill.tasks import BaseTask, OutputTerm
from tests.by_hand import close
from tests.models import Net
from tests.train import problems
from tests.train.test_resume import at_step
from tests.train.test_trainer import QUIET, network, plain_kd, points

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
adam = partial(torch.optim.Adam, lr=0.03)


def decoded(logits, mask):
    """The best path of each sample, without repeats and blanks, as words."""
    paths = (
        row[keep].unique_consecutive().tolist()
        for row, keep in zip(logits.argmax(2), mask, strict=True)
    )
    return [" ".join(str(token) for token in path if token) for path in paths]


def words(labels):
    return [" ".join(str(token) for token in row if token > 0) for row in labels.tolist()]


def ctc(log_probabilities, labels, mask):
    known = labels != -100
    total = functional.ctc_loss(
        log_probabilities.transpose(0, 1), labels[known], mask.sum(1), known.sum(1), reduction="sum"
    )
    return total, known.sum()


class CTC(BaseTask):
    def loss(self):
        return ctc

    def predict(self, model, batch):
        return decoded(super().predict(model, batch), batch["mask"])

    def scored(self, predictions, batch):
        return predictions, words(batch["labels"])

    def metrics(self):
        return {"wer": pytest.importorskip("torchmetrics.text").WordErrorRate()}

    def output_terms(self, pair):
        return [OutputTerm("frames", losses.KD(1.0))]


def utterances(count, seed):
    """Each of 1 to 4 words sounds for two frames, and a pause follows it."""
    generator, samples = torch.Generator().manual_seed(seed), []
    for index in range(count):
        labels = torch.randint(1, 4, (1 + index % 4,), generator=generator)
        frames = torch.stack([labels, labels, 0 * labels], 1).flatten()
        noise = 0.25 * torch.randn(len(frames), 4, generator=generator)
        samples.append((functional.one_hot(frames, 4) + noise, labels))
    return samples


def recogniser(width):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4), nn.LogSoftmax(2))


class Diary(Callback):
    def __init__(self):
        self.steps, self.scores = {}, []

    def on_step_end(self, state):
        self.steps[state.name] = state.step

    def on_validation_end(self, state, scores):
        if state.name == "student":
            self.scores.append(scores["wer"])


def test_a_ctc_task_with_a_corpus_metric_a_callback_and_two_teachers(tmp_path):
    teachers = {"wide": recogniser(24), "slim": recogniser(12)}
    test, student, diary = utterances(30, 2), recogniser(6), Diary()
    data = Splits(utterances(48, 0), test, utterances(12, 1), task=CTC())
    settings = {"epochs": 15, "batch_size": 16, "optimizer": adam, "baseline": True, **QUIET}
    trainer = Trainer(
        teachers,
        student,
        data,
        output_dir=tmp_path,
        pretrain=Stage(),
        callbacks=[diary],
        **settings,
    )
    metrics = trainer.fit()

    assert list(metrics) == ["teacher_wide", "teacher_slim", "start", "student", "baseline"]
    assert diary.steps == dict.fromkeys(["teacher_wide", "teacher_slim", "student", "baseline"], 45)
    assert {"task", "wide_frames", "slim_frames"} <= {x.name for x in trainer.merged.terms.all()}
    assert trainer.main_score == "wer" and metrics["student"]["wer"] < 0.3 < metrics["start"]["wer"]
    heard = [decoded(student(x[None]), torch.ones(1, len(x), dtype=torch.bool))[0] for x, _ in test]
    said = [words(labels[None])[0] for _, labels in test]
    by_hand = pytest.importorskip("torchmetrics.functional.text").word_error_rate(heard, said)
    assert metrics["student"]["wer"] == pytest.approx(float(by_hand))
    assert json.loads((tmp_path / "run.json").read_text())["task"] == "CTC"

    again = Trainer(
        teachers, recogniser(6), data, output_dir=tmp_path, pretrain=Stage(), **settings
    )
    again.load("best")  # the lowest error rate, as the metric itself declares
    assert again.evaluate()["student"]["validation_wer"] == min(diary.scores)
    assert again.fit(resume=True)["student"]["wer"] == metrics["student"]["wer"]


def test_each_teacher_gets_its_own_form_of_the_input(tmp_path):
    teachers, student, data = {"a": network(8), "b": network(6)}, network(5), points()
    by_hand, x = copy.deepcopy(student), data.tensors[0]
    forms = {"teacher_preprocess": {"a": torch.tanh}, "student_preprocess": torch.sin}
    sgd, constant = (
        partial(torch.optim.SGD, lr=0.5),
        partial(torch.optim.lr_scheduler.ConstantLR, factor=1),
    )
    settings = {"epochs": 1, "batch_size": 32, "clip": None, "optimizer": sgd, **forms, **QUIET}
    Trainer(
        teachers,
        student,
        data,
        plain_kd,
        output_dir=tmp_path,
        scheduler=lambda x, _: constant(x),
        **settings,
    ).fit()
    targets = teachers["a"](x.tanh()), teachers["b"](x)
    sum(losses.KD()(by_hand(x.sin()), y.detach()) / 2 for y in targets).backward()
    sgd(by_hand.parameters()).step()
    close(student.state_dict(), by_hand.state_dict())


class Counter(Callback):
    """Has state of both kinds, and ends the training after eight steps."""

    def on_train_start(self, state):
        self.batches, self.total = 0, torch.zeros(())

    def on_batch(self, state, batch):
        self.batches, self.total = self.batches + 1, self.total + batch["input"].sum()
        return batch

    def on_step_end(self, state):
        state.should_stop = state.step == 8

    def state_dict(self):
        return {"batches": self.batches, "total": self.total}

    def load_state_dict(self, saved):
        self.batches, self.total = saved["batches"], saved["total"]


def test_a_callback_is_resumed_and_can_stop_the_training(tmp_path):
    unbroken, resumed = Counter(), Counter()
    problems.trainer(tmp_path / "whole", callbacks=[unbroken]).fit()
    with at_step(4, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(Interrupted):
        problems.trainer(tmp_path / "broken", callbacks=[Counter()]).fit()
    problems.trainer(tmp_path / "broken", callbacks={"mine": resumed}).fit(resume=True)
    assert resumed.state_dict() == unbroken.state_dict() and unbroken.batches == 8


def test_a_logger_needs_one_method_and_gets_what_tensorboard_gets(tmp_path):
    class Notes(list):
        def log_metrics(self, metrics, step=None):
            self.extend((name, step, value) for name, value in metrics.items())

    notes = Notes()
    metrics = problems.trainer(tmp_path, loggers=[notes]).fit()
    assert ("student/accuracy", None, metrics["student"]["accuracy"]) in notes
    assert [step for name, step, _ in notes if name == "student/terms/state"] == [3, 6, 9]


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_collate_fn_gets_the_samples_as_they_are(tmp_path, as_loader):
    def collate(samples):
        ids = [torch.tensor([ord(letter) % 7 + 1 for letter in text]) for text, _, _ in samples]
        return pad_sequence(ids, batch_first=True), torch.tensor([x for _, x, _ in samples])

    def bag():
        layers = {"embed": nn.Embedding(8, 6, padding_idx=0), "head": nn.Linear(6, 2)}
        return Net(lambda self, ids: self.head(self.embed(ids).sum(1)), **layers)

    samples = [("ab"[n % 2] * (1 + n % 5), n % 2, "a third part") for n in range(20)]
    train = DataLoader(samples, 4, shuffle=True, collate_fn=collate) if as_loader else samples
    options = {} if as_loader else {"collate_fn": collate}
    settings = {"epochs": 10, "optimizer": adam, "pretrain": Stage(), **options, **QUIET}
    trainer = Trainer(bag(), bag(), Splits(train, samples), output_dir=tmp_path, **settings)
    assert trainer.fit()["student"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [Counter]}, "instance of a Callback"),
        ({"loggers": [print]}, "log_metrics"),
        ({"metrics": {"mine": 3}}, "update, compute and reset"),
        ({"teacher_preprocess": {"other": abs}}, "names 'other'"),
    ],
)
def test_a_wrong_kind_of_extension_is_named(tmp_path, options, message):
    with pytest.raises(DistillError, match=message):
        problems.trainer(tmp_path, **options)
