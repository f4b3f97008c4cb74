"""Other tasks and kinds of data from end to end, and exports."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import IterableDataset

from distill import DistillError, Stage, Trainer, losses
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
    assert scores["student"]["agreement"] > 0.9 and list(scores) == ["teacher", "start", "student"]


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
    assert sorted(file.name for file in tmp_path.iterdir()) == ["student.json", "student.onnx"]


def test_an_export_that_differs_from_the_student_is_not_kept(tmp_path):
    calls = iter(range(1000))
    student = Net(lambda self, x: self.f(x) + next(calls), f=nn.Linear(4, 3))
    trainer = Trainer(nn.Linear(4, 3), student, torch.randn(8, 4), **QUIET)
    with pytest.raises(ExportError, match="other outputs than the student"):
        trainer.export("safetensors", tmp_path)
    assert not list(tmp_path.iterdir())


def test_t5_gets_its_labels_and_is_scored_as_it_scores_itself(tmp_path):
    library = pytest.importorskip("transformers")

    def t5(width):
        sizes = {"d_model": width, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = library.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes)
        return library.T5ForConditionalGeneration(config)

    rows = [torch.randint(2, 12, (3 + n % 3,)) for n in range(8)]
    samples, student = [{"input_ids": row, "labels": row[1:]} for row in rows], t5(8)
    settings = {"epochs": 3, "baseline": True, "optimizer": adam, **QUIET}
    trainer = Trainer(t5(16), student, Splits(samples, samples), output_dir=tmp_path, **settings)
    scores = trainer.fit()
    with torch.no_grad():
        total = sum(student(x[None], labels=x[None, 1:]).loss * (len(x) - 1) for x in rows)
    expected = float(total / sum(len(x) - 1 for x in rows))
    assert scores["student"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert scores["student"]["perplexity"] < scores["start"]["perplexity"]
    assert trainer.export("huggingface").is_dir()


def test_a_ctc_model_is_trained_and_scored_on_its_own_loss(tmp_path):
    library = pytest.importorskip("transformers")

    def wav2vec(width):
        config = library.Wav2Vec2Config(
            vocab_size=5, hidden_size=width, num_hidden_layers=1, num_attention_heads=2,
            intermediate_size=8, conv_dim=[4], conv_stride=[8], conv_kernel=[8], mask_time_prob=0,
            num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, ctc_loss_reduction="mean",
        )  # fmt: skip
        return library.Wav2Vec2ForCTC(config)

    sounds, labels, student = torch.randn(8, 96), torch.randint(1, 5, (8, 3)), wav2vec(8)
    samples = [{"input_values": x, "labels": y} for x, y in zip(sounds, labels, strict=True)]
    settings = {"epochs": 5, "baseline": True, "optimizer": adam, **QUIET}
    scores = Trainer(
        wav2vec(16), student, Splits(samples, samples), output_dir=tmp_path, **settings
    ).fit()
    expected = float(student(sounds, labels=labels).loss.detach())
    assert scores["student"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert (
        scores["baseline"]["loss"] < scores["start"]["loss"]
        and "agreement" not in scores["student"]
    )


def test_two_detectors_have_no_agreement(tmp_path):
    def detector():
        def detect(self, images):
            boxes = self.head(self.body(images).mean((2, 3))).view(-1, 1, 4).cumsum(2)
            return [{"boxes": x, "scores": x[:, 0]} for x in boxes]

        return Net(detect, body=nn.Conv2d(3, 4, 1), head=nn.Linear(4, 4))

    def attach(merged):
        merged.add_loss(losses.MSE(), "body", "body")

    images = torch.randn(8, 3, 4, 4)
    trainer = Trainer(
        detector(),
        detector(),
        Splits(images, images),
        attach,
        output_dir=tmp_path,
        epochs=1,
        **QUIET,
    )
    assert trainer.main_score is None
    assert set(trainer.fit()["student"]) == {"parameters", "flops", "latency_ms"}


def test_a_baseline_leaves_padding_out_of_a_regression(tmp_path):
    samples = [(x, x.sum(1, keepdim=True) + 0.5) for x in (torch.randn(1 + n, 2) for n in range(8))]
    student, sgd = nn.Linear(2, 1), partial(torch.optim.SGD, lr=0.1)
    by_hand = copy.deepcopy(student)
    settings = {"epochs": 1, "baseline": True, "optimizer": sgd, "clip": None, "warmup": 0, **QUIET}
    Trainer(nn.Linear(2, 1), student, samples, output_dir=tmp_path, **settings).fit()
    inputs, targets = map(torch.cat, zip(*samples, strict=True))
    nn.functional.mse_loss(by_hand(inputs), targets).backward()
    sgd(by_hand.parameters()).step()
    close(
        load_file(tmp_path / "checkpoints/baseline_last.safetensors")["student.bias"], by_hand.bias
    )


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (torch.arange(8) % 3, {"logits": "KD(temperature=2.0)", "output": "MSE()"}),
        (torch.arange(24.0).view(8, 3), {"output": "MSE()"}),
        (torch.arange(24.0).view(8, 3) % 2, {"logits": "KD(temperature=2.0, sigmoid=True)"}),
    ],
    ids=["classes", "regression", "binary"],
)
def test_the_task_says_what_the_outputs_mean_to_the_recipe(labels, expected):
    data = list(zip(torch.randn(8, 4), labels, strict=True))
    terms = Trainer(nn.Linear(4, 3), nn.Linear(4, 3), data, **QUIET).merged.terms.all()
    assert {x.name: repr(x.loss) for x in terms if x.name in ("logits", "output")} == expected


def test_bart_decodes_its_labels_even_where_they_are_as_long_as_its_input():
    library = pytest.importorskip("transformers")
    sizes = dict.fromkeys(["encoder_layers", "decoder_layers"], 1) | {"d_model": 16}
    sizes |= dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "vocab_size"], 12)
    teacher, student = (
        library.BartForConditionalGeneration(library.BartConfig(**sizes)) for _ in "ab"
    )
    ids, labels = torch.randint(3, 12, (2, 8, 5))
    samples = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    scores = Trainer(teacher, student, Splits(samples, samples), **QUIET).evaluate()
    expected = student.eval()(ids, labels=labels).loss.detach()
    assert scores["student"]["perplexity"] == pytest.approx(float(expected.exp()), rel=1e-4)


def test_logits_smaller_than_their_label_maps_are_enlarged_to_be_scored(tmp_path):
    class Coarse(nn.Conv2d):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            if labels is None:
                return {"logits": logits, "loss": None}
            large = nn.functional.interpolate(logits, labels.shape[1:], mode="bilinear")
            return {"logits": logits, "loss": nn.functional.cross_entropy(large, labels)}

    images, labels, student = (
        torch.randn(8, 3, 8, 8),
        torch.randint(3, (8, 8, 8)),
        Coarse(3, 3, 2, 2),
    )
    samples = list(zip(images, labels, strict=True))
    trainer = Trainer(
        Coarse(3, 3, 2, 2),
        student,
        Splits(samples, samples),
        output_dir=tmp_path,
        epochs=1,
        **QUIET,
    )
    scores = trainer.fit()["student"]
    assert trainer.main_score == "miou"
    assert scores["loss"] == pytest.approx(
        float(student(images, labels)["loss"].detach()), rel=1e-5
    )


@pytest.mark.parametrize("whole_numbers", [True, False])
def test_one_value_for_each_position_is_trained_and_scored_without_its_padding(
    tmp_path, whole_numbers
):
    def tagger():
        return Net(lambda self, x: self.f(x).squeeze(2), f=nn.Linear(2, 1))

    rows = [torch.randn(2 + n, 2) for n in range(8)]
    samples = [(x, (x[:, 0] > 0).long() if whole_numbers else x.sum(1) + 2) for x in rows]
    student, sgd = tagger(), partial(torch.optim.SGD, lr=0.1)
    by_hand, (inputs, targets) = copy.deepcopy(student), map(torch.cat, zip(*samples, strict=True))
    settings = {"epochs": 1, "baseline": True, "optimizer": sgd, "clip": None, "warmup": 0, **QUIET}
    scores = Trainer(
        tagger(), student, Splits(samples, samples), output_dir=tmp_path, **settings
    ).fit()
    functional = nn.functional
    compare = functional.binary_cross_entropy_with_logits if whole_numbers else functional.mse_loss
    loss = compare(by_hand(inputs[None])[0], targets.float())
    assert scores["start"]["loss" if whole_numbers else "mse"] == pytest.approx(
        loss.item(), rel=1e-5
    )
    loss.backward()
    sgd(by_hand.parameters()).step()
    close(
        load_file(tmp_path / "checkpoints/baseline_last.safetensors")["student.f.bias"],
        by_hand.f.bias,
    )


@pytest.mark.parametrize("task", ["auto", "regression"])
def test_a_regression_that_ends_in_a_sigmoid_is_trained_on_its_output(task):
    teacher, student = (nn.Sequential(nn.Linear(4, 2), nn.Sigmoid()) for _ in range(2))
    x, y = torch.randn(8, 4), torch.rand(8, 2)
    merged = Trainer(
        teacher, student, Splits(list(zip(x, y, strict=True)), task=task), **QUIET
    ).merged
    close(merged(x, labels=y, teacher_input=x).terms["task"], nn.functional.mse_loss(student(x), y))
