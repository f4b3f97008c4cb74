"""From the shell, models are fitted to the data, and the saved config builds them again."""

import re

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from distill.data import Splits
from distill.data.batches import first_sample
from distill.data.preprocess import describe

pytest.importorskip("hydra")
Image, timm = pytest.importorskip("PIL.Image"), pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")

PHOTOS = "data=image_folder data.train=photos"
TIMM = "teacher=timm teacher.name=test_resnet student=timm student.name=test_resnet"
VIT = "teacher=huggingface teacher.name=vit"
QUICK = "trainer.epochs=1 trainer.progress=false baseline=false losses=kd output_dir=run"
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


class Built(Exception):
    pass


@pytest.fixture
def built(distill, monkeypatch):
    """Runs a command up to where it has built the trainer's arguments, and gives those."""
    from distill.cli import build, models

    def stop(config):
        raise Built(models.models_and_data(config) | {"config": config})

    def run(command):
        with monkeypatch.context() as patch, pytest.raises(Built) as caught:
            patch.setattr(build, "models_and_data", stop)
            distill(*command.split())
        return caught.value.args[0]

    return run


def save_photos(root, classes):
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(4):
            Image.effect_noise((40 + index, 50), 60).save(root / name / f"{index}.png")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """Three classes; and seeded weights in place of those that timm would download."""
    save_photos(tmp_path / "photos", ["cat", "dog", "emu"])

    def load_pretrained(model, **_):
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            parameter.data.normal_(std=0.1, generator=generator)

    monkeypatch.setattr(timm.models._builder, "load_pretrained", load_pretrained)


def save_vit(folder, names):
    config = transformers.ViTConfig(image_size=32, id2label=dict(enumerate(names)), **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


def advice(distill, command):
    with pytest.raises(SystemExit) as caught:
        distill(*command.split())
    return " ".join(re.findall(r"(?:teacher|student)\.[\w.]+=\w+", str(caught.value)))


def seen(parts, role):
    """What a model gets for the first validation sample."""
    pixels = first_sample(parts["data"].validation)["input"]
    return parts[f"{role}_preprocess"](pixels[None] / 255)


def test_an_imagenet_teacher_is_refused_and_then_trained_as_advised(distill, built, tmp_path):
    command = f"{TIMM} {PHOTOS} data.size=32 {QUICK}"
    assert advice(distill, command) == "teacher.pretrain.epochs=3"
    assert not (tmp_path / "run").exists()
    distill(*command.split(), "teacher.pretrain.epochs=3")
    for role in ("teacher", "student"):
        assert len(load_file(f"run/{role}.safetensors")["fc.weight"]) == 3

    saved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    save_photos(tmp_path / "fewer", ["cat", "emu"])
    again = built("command=evaluate resume=run data=image_folder data.train=fewer")
    assert again["student"].num_classes == again["teacher"].num_classes == 3
    assert again["config"].student == saved["student"] and seen(again, "student").shape[-1] == 32

    reused = built(f"{TIMM} {PHOTOS} teacher.weights=run/teacher.safetensors")
    assert torch.equal(reused["teacher"].fc.bias, load_file("run/teacher.safetensors")["fc.bias"])
    assert reused["student"].num_classes == 3


@pytest.mark.parametrize("classes", [["goldfish", "n01440764"], ["0", "1"]])
def test_the_student_takes_the_teachers_width(built, tmp_path, classes):
    save_photos(tmp_path / "other", classes)
    parts = built(f"{TIMM} student.name=test_vit data=image_folder data.train=other")
    assert parts["teacher"].num_classes == parts["student"].num_classes == 1000


def test_a_teacher_whose_output_is_not_used_keeps_its_head(built):
    hint = "losses={hint:{loss:{_target_:distill.losses.MSE},student:layer1,teacher:layer1}}"
    parts = built(f"{TIMM} {PHOTOS} losses=kd losses.logits=null ++{hint}")
    assert (parts["teacher"].num_classes, parts["student"].num_classes) == (1000, 3)


def test_a_width_that_the_user_gave_is_kept(built):
    parts = built(f"{TIMM} {PHOTOS} teacher.pretrain.epochs=1 student.num_classes=7")
    assert (parts["teacher"].num_classes, parts["student"].num_classes) == (3, 7)


@pytest.mark.parametrize(
    "overrides, sizes",
    [
        ("", [160, 176]),
        ("data.size=48", [48, 48]),
        ("data.size=48 teacher.preprocess.size=64", [64, 48]),
        ("data.size=48 +student.preprocess.size=32", [48, 32]),
        ("student=torchvision student.name=squeezenet1_1", [160, 160]),
        ("student=custom student._target_=distill.models.cifar student.name=resnet8", [160, 160]),
    ],
)
def test_the_size_that_each_model_sees(built, overrides, sizes):
    models = TIMM.replace("student.name=test_resnet", "student.name=resnet10t")
    parts = built(f"{models} {PHOTOS} teacher.pretrain.epochs=1 {overrides}")
    assert [seen(parts, role).shape[-1] for role in ("teacher", "student")] == sizes


def test_a_vit_is_built_for_the_datas_size_or_refused(distill, built, tmp_path):
    save_vit(tmp_path / "vit", ["emu", "cat", "dog"])
    command = f"{VIT} student=timm student.name=test_vit3 {PHOTOS} data.size=48"
    assert advice(distill, command) == "teacher.preprocess.size=32"
    parts = built(f"{command} teacher.preprocess.size=32")
    assert seen(parts, "student").shape[-1] == parts["config"].student["img_size"] == 48
    assert parts["student"](seen(parts, "student")).shape == (1, 3)


def test_hugging_face_heads_get_the_datas_names(built, tmp_path):
    save_vit(tmp_path / "vit", ["emu", "cat", "dog"])
    save_vit(tmp_path / "wide", [*"vwxyz"])
    parts = built(f"{VIT} student=huggingface student.name=wide {PHOTOS}")
    assert parts["student"].config.id2label == {0: "emu", 1: "cat", 2: "dog"}
    parts = built(f"{VIT} teacher.name=wide teacher.pretrain.epochs=1 student=pruned {PHOTOS}")
    assert parts["teacher"].config.id2label == {0: "cat", 1: "dog", 2: "emu"}
    before = transformers.ViTForImageClassification.from_pretrained("wide").vit.state_dict()
    torch.testing.assert_close(parts["teacher"].vit.state_dict(), before)
    assert parts["pretrain"].lr == 1e-4


def test_text_models_follow_the_data(built, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good"]
    transformers.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained("gpt")
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=6, n_positions=700)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    (tmp_path / "a.csv").write_text("text,label\ngood,x\ngood,y\ngood,z\n")
    teacher = "teacher=huggingface teacher.name=gpt data.train=a.csv data.validation=0"
    parts = built(f"{teacher} teacher.pretrain.epochs=1 student=bilstm data=table")
    assert parts["teacher"].score.out_features == parts["student"].head.out_features == 3
    assert parts["student"].embed.num_embeddings == 6
    assert parts["teacher_preprocess"].max_length == 700
    parts = built(f"{teacher} student=huggingface student.name=gpt data=text_lines")
    assert parts["config"].teacher["head"] == parts["config"].student["head"] == "language_model"


def floats(low):
    return Splits(torch.linspace(low, 1, 4 * 3 * 8 * 8).view(4, 3, 8, 8))


@pytest.mark.parametrize("low, mean", [(0, [0.5] * 3), (-1, None)])
def test_float_images_are_preprocessed_unless_they_are_standardised(built, low, mean):
    parts = built(f"{TIMM} data=custom data._target_={__name__}.floats data.low={low}")
    assert (describe(parts["teacher_preprocess"]) or {}).get("mean") == mean


def test_a_run_without_a_record_is_rebuilt_as_it_was_trained(built, tmp_path):
    (tmp_path / "old").mkdir()
    model = {"_target_": "distill.models.timm", "name": "test_resnet", "weights": None}
    config = {
        "output_dir": "old",
        "data": {"_target_": "distill.data.image_folder", "train": "photos", "size": 32},
        "teacher": model | {"pretrained": True, "preprocess": {"size": 48}},
        "student": model | {"pretrained": False},
        "losses": {"auto": {}},
    }
    (tmp_path / "old/config.yaml").write_text(yaml.safe_dump(config))
    parts = built("resume=old")
    assert parts["teacher"].num_classes == parts["student"].num_classes == 1000
    pixels = first_sample(parts["data"].validation)["input"][None] / 255
    assert pixels.shape[-1] == 32
    for role, size in (("teacher", 48), ("student", 160)):
        enlarged = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
        torch.testing.assert_close(seen(parts, role), (enlarged - 0.5) / 0.5)

    # Once it has a record, the config that it saved means the same.
    config |= {role: getattr(parts["config"], role) for role in ("teacher", "student", "data")}
    (tmp_path / "old/config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "old/run.json").write_text("{}")
    assert torch.equal(seen(built("resume=old"), "student"), seen(parts, "student"))


def test_the_documented_keys_need_no_plus(built):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    save_file({f"module.{key}": x for key, x in state.items()}, "ddp.safetensors")
    keys = "teacher.weights=ddp.safetensors teacher.weights_prefix=module."
    parts = built(f"{TIMM} {PHOTOS} {keys} teacher.allow_untrained=true")
    torch.testing.assert_close(parts["teacher"].state_dict(), state)


def test_a_run_without_a_record_keeps_its_classes(built, tmp_path):
    def data_of(reader, train):
        model = {"_target_": "torch.nn.Identity"}
        config = {
            "output_dir": "old",
            "data": {"_target_": f"distill.data.{reader}", "train": train, "classes": None},
            "teacher": model | {"allow_untrained": True},
            "student": model,
            "losses": {"auto": {}},
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return built("resume=.")["data"]

    (tmp_path / "a.csv").write_text("x,label\n1,-1\n2,0\n3,+1\n4,NA\n")
    assert data_of("table", "a.csv").classes == ["+1", "-1", "0", "NA"]
    save_photos(tmp_path / "root", ["train/cat", "val/cat"])
    (tmp_path / "root/empty").mkdir()
    assert data_of("image_folder", "root").classes == ["train", "val"]
