"""Other tasks and kinds of data from end to end, and exports."""

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from distill import DistillError, Stage, Trainer
from distill.data import Augment, Splits
from distill.errors import ExportError
from distill.models import ResNet
from tests.by_hand import close
from tests.models import Net

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
QUIET = {"progress": False, "device": "cpu", "batch_size": 8}


def adam(groups):
    return torch.optim.Adam(groups, lr=0.03)


def test_segmentation_with_moved_label_maps(tmp_path):
    def network(width):
        return nn.Sequential(nn.Conv2d(3, width, 1), nn.ReLU(), nn.Conv2d(width, 3, 1))

    samples = [(image, image.argmax(0)) for image in torch.randn(24, 3, 6, 6)]
    data = Splits(samples[:16], samples[16:], augment=Augment(shift=1, flip=True))
    settings = {"epochs": 40, "optimizer": adam, "pretrain": Stage(), **QUIET}
    scores = Trainer(network(16), network(6), data, output_dir=tmp_path, **settings).fit()
    assert scores["teacher"]["miou"] > 0.85 and scores["student"]["miou"] > 0.8


def test_a_void_label_is_named_and_then_does_not_count(tmp_path):
    images, metrics = torch.randn(8, 3, 4, 4), []
    labels = images.argmax(1).masked_fill(images[:, 0] > 1, -100)

    def trainer(name, own, **options):
        torch.manual_seed(0)
        samples = list(zip(images, own, strict=True))
        data = Splits(samples, samples, augment=Augment(shift=1), **options)
        models = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        return Trainer(*models, data, output_dir=tmp_path / name, epochs=2, **QUIET)

    as_bytes = labels.where(labels >= 0, 255).byte()
    with pytest.raises(DistillError, match="255 is out of bounds.*3 classes.*void="):
        trainer("refused", as_bytes)
    for each in (trainer("void", as_bytes, void=255), trainer("plain", labels)):
        metrics.append(each.fit()["student"])
    assert all(metrics[0][name] == metrics[1][name] for name in ("miou", "loss"))


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4)


def test_an_endless_stream_without_labels(tmp_path):
    teacher, student, data = nn.Linear(4, 3), nn.Linear(4, 3), Splits(Endless(), torch.randn(50, 4))
    with pytest.raises(DistillError, match="set trainer.max_steps"):
        Trainer(teacher, student, data, **QUIET)
    settings = {"max_steps": 150, "optimizer": adam, "baseline": True, **QUIET}
    scores = Trainer(teacher, student, data, output_dir=tmp_path, **settings).fit()
    assert scores["student"]["agreement"] > 0.9 and list(scores) == ["teacher", "student"]


def test_the_teacher_and_the_student_tokenise_in_their_own_ways(tmp_path):
    def tokens(split):
        def encode(texts):
            rows = [torch.tensor([sum(x.encode()) % 50 for x in split(text)]) for text in texts]
            return {"ids": nn.utils.rnn.pad_sequence(rows, batch_first=True)}

        return encode

    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(50, 6, padding_idx=0), nn.Linear(6, 2)

        def forward(self, ids):
            return self.head(self.embed(ids).sum(1))

    texts = [("very " * (n % 3) + ("good", "bad")[n % 2], n % 2) for n in range(16)]
    forms = {"teacher_preprocess": tokens(str.split), "student_preprocess": tokens(list)}
    settings = {"epochs": 20, "optimizer": adam, "pretrain": Stage(), **QUIET, **forms}
    trainer = Trainer(Bag(), Bag(), Splits(texts, texts), output_dir=tmp_path, **settings)
    assert trainer.fit()["student"]["accuracy"] == 1
    assert [term.name for term in trainer.merged.terms.all()] == [
        "task",
        "features",
        "logits",
        "output",
    ]


def test_a_convolutional_student_as_onnx_for_any_batch(tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    student, x = ResNet(4, [2]), torch.randn(5, 3, 8, 8)
    path = Trainer(ResNet(4, [4]), student, x[:3], **QUIET).export("onnx", tmp_path)
    (output,) = runtime.InferenceSession(path).run(["output"], {"images": x.numpy()})
    close(torch.tensor(output), student.eval()(x))
    assert [file.name for file in tmp_path.iterdir()] == ["student.onnx"]


def test_an_export_that_differs_from_the_student_is_not_kept(tmp_path):
    calls = iter(range(1000))
    student = Net(lambda self, x: self.f(x) + next(calls), f=nn.Linear(4, 3))
    trainer = Trainer(nn.Linear(4, 3), student, torch.randn(8, 4), **QUIET)
    with pytest.raises(ExportError, match="other outputs than the student"):
        trainer.export("safetensors", tmp_path)
    assert not list(tmp_path.iterdir())
