"""The shipped experiments, on stand-ins for their data and their teachers."""

import json

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments import comparing

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")


class Pictures(list):
    def __init__(self, root, train, download, transform):
        pixels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)
        super().__init__((Image.fromarray(x), index) for index, x in enumerate(pixels))


def test_the_cifar_recipe_drops_its_rate_by_epochs(distill, tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torchvision.datasets"), "CIFAR100", Pictures)
    distill(
        *"experiment=cifar100 teacher.name=resnet8 student.name=resnet8 baseline=false".split(),
        *"teacher.pretrain.epochs=1 trainer.epochs=4 scheduler.milestones=[2,3]".split(),
        *"trainer.batch_size=2 trainer.log_every=1 trainer.workers=0 output_dir=run".split(),
    )
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    rates = [event.value for event in events.Scalars("student/learning_rate")]
    assert rates == pytest.approx([0.05] * 4 + [0.005] * 2 + [0.0005] * 2)


def test_reworded_text_and_plain_kd_on_hugging_face_outputs(distill, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.cli.test_language import tokenizer

    config = transformers.DistilBertConfig(vocab_size=12, dim=8, n_layers=1, n_heads=2)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")
    (tmp_path / "x.csv").write_text("text,label\n" + "a b c d,0\ne f g,1\n" * 4)
    distill(
        *"experiment=sst2_bilstm teacher.name=bert student.vocabulary=12 losses=kd".split(),
        *"data.train=x.csv data.validation=x.csv data.augment.copies=3 output_dir=run".split(),
        *"trainer.epochs=1 trainer.batch_size=4 trainer.log_every=1".split(),
    )
    assert len(EventAccumulator(str(tmp_path / "run")).Reload().Scalars("student/loss")) == 8


def test_a_claim_reads_finished_runs_and_gives_the_gap_closed(tmp_path):
    def scores(accuracy):
        sizes = {"parameters": 1000, "flops": 2e6, "latency_ms": 1}
        return {"accuracy": accuracy, "validation_accuracy": 0.5, **sizes}

    for name, accuracy in {"auto-0": 0.8, "auto-1": 0.96, "kd-0": 0.7, "kd-1": 0.7}.items():
        (folder := tmp_path / "claim" / name).mkdir(parents=True)
        metrics = {"teacher": scores(1.0), "student": scores(accuracy), "baseline": scores(0.6)}
        (folder / "metrics.json").write_text(json.dumps(metrics))
        (folder / "report.html").touch()
    options = comparing.parser("claim", "", 2).parse_args(["--folder", str(tmp_path)])
    lines = list(comparing.table(comparing.results(options, "claim", [], comparing.USUAL)))
    assert "| `losses=auto` | 88.00 (80.0, 96.0) | 70% | 50.00 |" in lines
    assert "| Plain KD | 70.00 (70.0, 70.0) | 25% | 50.00 |" in lines
    assert lines[-1] == "| Student | 1,000 | 2.00 | 1.00 ms |"
