"""Image readers lose no picture, and each model gets the input that its own library makes."""

import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from distill import DistillError
from distill.data import (
    Augment,
    Images,
    Tokens,
    huggingface_dataset,
    image_folder,
    torchvision_dataset,
)
from distill.data.batches import Batches, Division, first_sample
from distill.data.pictures import read_for
from distill.data.preprocess import describe

Image = pytest.importorskip("PIL.Image")
# Width and height: wide and tall, odd margins, small, large enough to draft, and a strip.
SHAPES = (301, 250), (250, 333), (263, 263), (45, 38), (900, 701), (9, 100)


def save(root, *names, format="PNG"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 7), "red").save(root / name, format)
    return str(root)


def noise(width, height):
    """Short of black and white, where the order in which a library clips two axes would show."""
    pixels = np.random.default_rng(width).integers(48, 208, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def labels(samples):
    return [samples[index][1] for index in range(len(samples))]


def test_any_picture_is_read_and_every_other_file_is_counted(tmp_path):
    save(tmp_path, "a/1.jfif", "a/2.JPEG", "a/no_suffix", "b/3.jpg_large", format="JPEG")
    save(tmp_path, "b/4.tga", format="TGA")
    for name in ("a/.DS_Store", "a/2.CR2", "b/boxes.xml", "b/data.h5"):
        (tmp_path / name).write_text("<no picture>")
    splits = image_folder(str(tmp_path), None, size=4)
    assert labels(splits.train) == splits.train.targets.tolist() == [0, 0, 0, 1, 1]
    (note,) = splits.notes
    assert "Skipped 4 " in note and "2.CR2" in note


@pytest.mark.parametrize(
    "name, message",
    [
        ("a/phone.HEIC", "format of 1 of the pictures.*phone.HEIC.*Convert"),
        ("a/cut.jpg", "Cannot open 1 of the pictures.*cut.jpg"),
        ("c/scan.pdf", "no images in the folder c"),
    ],
)
def test_lost_pictures_and_classes_are_refused(tmp_path, name, message):
    save(tmp_path, "a/1.png", "b/1.png", name)
    (tmp_path / name).write_text("not what it seems")
    with pytest.raises(DistillError, match=message):
        image_folder(str(tmp_path))


def test_a_truncated_picture_is_reported_by_name(tmp_path):
    noise(64, 64).save(path := tmp_path / "half.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(DistillError, match="half.jpg"):
        first_sample(image_folder(str(tmp_path), None).train)


def test_a_root_of_split_folders_is_read_as_those_splits(tmp_path):
    save(tmp_path, "Train/cat/1.png", "Train/dog/1.png", "VALID/dog/1.png", "test/cat/1.png")
    splits = image_folder(str(tmp_path))
    assert splits.classes == ["cat", "dog"]
    assert list(map(labels, (splits.train, splits.validation, splits.test))) == [[0, 1], [1], [0]]
    splits = image_folder(str(tmp_path), validation=None)
    assert splits.validation is None and "VALID" in splits.notes[-1]


def test_splits_among_other_folders_are_refused_with_overrides_that_work(tmp_path):
    root = save(tmp_path / "my photos", "train/a/1.png", "val/a/1.png", "extra/1.png")
    with pytest.raises(DistillError, match="look like splits") as caught:
        image_folder(root)
    advice = str(caught.value).partition("its folder: ")[2].partition(". If")[0]
    splits = image_folder(**dict(x.removeprefix("data.").split("=") for x in shlex.split(advice)))
    assert splits.classes == ["a"] and len(splits.validation) == 1
    assert labels(image_folder(root, None, classes=["val", "train", "extra"]).train) == [2, 1, 0]


def test_a_class_may_be_called_train(tmp_path):
    save(tmp_path, "bus/1.png", "train/1.png")
    assert image_folder(str(tmp_path)).classes == ["bus", "train"]


def test_a_fingerprint_survives_a_move_but_no_change(tmp_path):
    def fingerprint(name):
        return image_folder(str(tmp_path / name), None).train.fingerprint()

    save(tmp_path / "first", "a/1.png", "b/1.png")
    root = shutil.copytree(tmp_path / "first", tmp_path / "moved")
    assert fingerprint("moved") == fingerprint("first")
    noise(9, 7).save(root / "a/1.png")
    replaced = fingerprint("moved")
    (root / "b").rename(root / "c")
    assert len({fingerprint("first"), replaced, fingerprint("moved")}) == 3


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for index, shape in enumerate(SHAPES):
        noise(*shape).save(root / f"{index}.jpg")
    return root


def assert_same_input(photos, ours, theirs, std=0.22):
    """To within a grey level or two, on noise, where any shift or other filter would show."""
    samples = read_for(image_folder(str(photos), None, str(photos)), ours).test
    for index in range(len(SHAPES)):
        with Image.open(photos / f"{index}.jpg") as picture:
            expected = theirs(picture)
            whole = first_sample([picture])["input"]
        for pixels in (first_sample([samples[index]])["input"], whole):
            errors = (ours(pixels[None] / 255)[0] - expected).abs() * std * 255
            assert errors.max() < 3 and errors.mean() < 0.5


@pytest.mark.parametrize("size", [None, 96])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"crop_pct": 0.875, "interpolation": "bilinear"},
        {"crop_pct": 0.9, "crop_mode": "squash"},
    ],
)
def test_a_timm_model_gets_its_own_transform(photos, config, size):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=config)
    arguments = timm.data.resolve_data_config({"img_size": size}, model=model)
    transform = timm.data.create_transform(**arguments)
    assert_same_input(photos, Images.from_model(model, size), transform)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "efficientnet_b0"])
def test_torchvision_weights_get_their_own_transform(photos, name):
    weights = pytest.importorskip("torchvision.models").get_model_weights(name).DEFAULT
    assert_same_input(photos, Images.from_model(weights), weights.transforms())


@pytest.mark.parametrize(
    "family, options",
    [
        ("ViT", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("DeiT", {}),
        ("Levit", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("PoolFormer", {}),
    ],
)
def test_a_hugging_face_model_gets_its_processors_input(photos, tmp_path, family, options):
    processor = getattr(pytest.importorskip("transformers"), f"{family}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    model = torch.nn.Module()
    model.name_or_path, model.main_input_name = str(tmp_path), "pixel_values"
    ours = Images.from_model(model)

    def theirs(picture):
        return processor(picture, return_tensors="pt")["pixel_values"][0]

    assert_same_input(photos, ours, theirs, std=float(ours.std.min()))


@pytest.mark.parametrize("teacher", [None, Images(40, resize=48), Images(30, resize=(36, 48))])
@pytest.mark.parametrize("mixup", [0, 1])
def test_a_crop_made_in_reading_shows_what_a_crop_of_the_whole_view_would(tmp_path, teacher, mixup):
    for index, shape in enumerate(SHAPES[:3] * 2):
        exif = Image.Exif()
        exif[0x0112] = index + 1  # its orientation
        smooth = noise(5 + index, 5).resize(shape, Image.Resampling.BICUBIC)
        smooth.save(tmp_path / f"{index}.png", exif=exif, compress_level=0)
    augment = Augment(crop=0.2, flip=True, mixup=mixup)
    data = replace(read_for(image_folder(str(tmp_path), None, size=48), teacher), augment=augment)
    whole = replace(data, train=[data.train[index] for index in range(6)])
    ours, expected = (next(Batches(x, Division(6)).training(1, 2))[0].batch for x in (data, whole))
    errors = (ours["input"] - expected["input"]).abs().mean((1, 2, 3)) * 255
    assert 0 < errors.max() < 2
    assert torch.equal(*(first_sample(x.train)["input"] for x in (data, whole)))


def test_the_least_crop_of_the_least_picture_stays_within_it(tmp_path):
    for index, shape in enumerate([(1, 1), (1, 40), (3, 2), (40, 1)]):
        Image.new("L", shape, 255).save(tmp_path / f"{index}.png")
    data = replace(image_folder(str(tmp_path), None, size=4), augment=Augment(crop=1e-4))
    for (part,) in Batches(data, Division(4)).training(0, 30):
        assert torch.equal(part.batch["input"], torch.ones(4, 3, 4, 4))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("options", [{}, {"size": 6, "resize": 8}, {"size": 5}, {"bgr": True}])
def test_bytes_give_the_same_bits_as_floats(channels, options):
    images = Images(mean=(0.4, 0.5, 0.6), std=0.3, **options)
    pixels = torch.randint(256, (2, channels, 8, 8), dtype=torch.uint8)
    assert torch.equal(images.of_bytes(pixels), images(pixels / 255))


def test_bicubic_resizing_stays_between_black_and_white():
    resized = Images(20, interpolation="bicubic")(torch.eye(8).expand(1, 3, 8, 8).cumsum(3))
    assert (resized.min(), resized.max()) == (0, 1)
    values = torch.randn(2, 3, 8, 8)
    expected = torch.nn.functional.interpolate(values, 20, mode="bicubic", antialias=True)
    assert torch.equal(Images(20, interpolation="bicubic")(values), expected)


def test_a_model_that_does_not_tell_its_preprocessing_is_refused():
    with pytest.raises(DistillError, match="pass its weights"):
        Images.from_model(pytest.importorskip("torchvision.models").squeezenet1_1())


def test_a_student_keeps_its_own_share_of_the_teachers_view(tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")
    smooth = noise(12, 9).resize((450, 300), Image.Resampling.BICUBIC)
    smooth.save(tmp_path / "1.png")
    teacher, student = Images(96, resize=128), Images(64, resize=64)
    view = first_sample(read_for(image_folder(str(tmp_path), None), teacher, student).train)
    expected = transforms.ToTensor()(transforms.CenterCrop(64)(transforms.Resize(64)(smooth)))
    assert (student(view["input"][None] / 255)[0] - expected).abs().mean() < 0.02


def test_a_much_larger_student_does_not_get_an_enlarged_view(photos):
    splits = read_for(image_folder(str(photos)), Images(32, resize=36), Images(96, resize=100))
    assert splits.train[0].size == splits.validation[0].size == (100, 100)


def test_torchvision_pictures_of_several_sizes_are_brought_to_one(monkeypatch):
    def pets(self, root, split, transform):
        list.__init__(self, [(noise(*shape), 0) for shape in SHAPES[:4]])

    datasets = pytest.importorskip("torchvision.datasets")
    monkeypatch.setattr(datasets, "Pets", type("Pets", (list,), {"__init__": pets}), raising=False)
    assert {picture.size for picture, _ in torchvision_dataset("Pets", "").test} == {(224, 224)}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hugging_face_data_set_of_pictures(tmp_path, streaming):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=[*"ab"]))
    columns = {"image": [noise(9, 7), noise(5, 8), noise(6, 6)], "label": [1, -1, 0]}
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "set/train.parquet")
    options = {"validation": None, "streaming": streaming, "cache_dir": str(tmp_path / "cache")}
    splits = huggingface_dataset(str(tmp_path / "set"), "image", **options)
    samples = list(read_for(splits, Images(4, resize=5)).train)
    assert [(x["input"].size, x["labels"]) for x in samples] == [((5, 5), x) for x in (1, -100, 0)]
    assert streaming or splits.train.targets.tolist() == [1, -100, 0]


def test_a_description_repeats_the_preprocessing():
    images = Images(5, (0.485, 0.4, 0.3), 0.2, resize=(8, 6), interpolation="bicubic", bgr=True)
    settings, batch = json.loads(json.dumps(describe(images))), torch.rand(2, 3, 9, 11)
    assert settings == describe(images) and settings.pop("kind") == "images"
    assert torch.equal(Images(**settings)(batch), images(batch))
    assert describe(torch.nn.Identity())["name"] == "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize("family, positions", [("Bert", 600), ("Roberta", 602)])
def test_text_is_cut_at_the_models_own_limit(tmp_path, family, positions):
    transformers = pytest.importorskip("transformers")
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "word"]
    transformers.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 6}
    config = getattr(transformers, f"{family}Config")(max_position_embeddings=positions, **sizes)
    model = transformers.AutoModel.from_config(config)
    model.name_or_path = str(tmp_path)
    tokens = Tokens.from_model(model)
    assert model(**tokens(["word " * 700])).last_hidden_state.shape[1] == 600
    assert describe(tokens) == describe(Tokens(str(tmp_path), 600))
