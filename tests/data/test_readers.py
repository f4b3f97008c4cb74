"""Each reader on files written here, clean and as people really save them."""

import json
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from distill import DistillError, data
from distill.data.batches import Batches, Division
from distill.errors import MissingPackage
from tests.by_hand import close

ROWS = [("good, very", "pos"), ('a "so-so" film', "neg"), ("naïve", "pos")]
EXPECTED = [{"input": text, "labels": int(label == "pos")} for text, label in ROWS]
FORMS = {
    "clean.csv": 'text,label\n"good, very",pos\n"a ""so-so"" film",neg\nnaïve,pos\n',
    "semicolons.CSV": "\ufeffText ; LABEL;\r\ngood, very;Pos.;\r\n;;\r\n"
    '"a ""so-so"" film"; Neg ;\r\nnaïve;POS\r\n',
    "title.csv": 'Reviews, 2026\n\nid,label,text\n1,pos,"good, very"\n\n'
    '2,neg,a "so-so" film\n3,pos,naïve',
    "tabs.tsv": 'text\tlabel\ngood, very\tpos\na "so-so" film\tneg\n"naïve"\tpos\n',
    "lines.jsonl": "\n\n".join(json.dumps({"Text": x, "label": y}) for x, y in ROWS),
}


def written(folder, name, text):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return str(folder / name)


def samples(dataset):
    return [dataset[index] for index in range(len(dataset))]


def first_batch(splits):
    return next(Batches(splits, Division(64)).evaluation(splits.train)).batch


@pytest.mark.parametrize("name", FORMS)
def test_a_table_of_text(tmp_path, name):
    splits = data.table(written(tmp_path, name, FORMS[name]), validation=None)
    assert samples(splits.train) == EXPECTED and splits.class_count == 2


def test_parquet_and_hugging_face_data_sets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = datasets.Dataset.from_dict({"text": [x for x, _ in ROWS], "label": [y for _, y in ROWS]})
    rows.class_encode_column("label").to_parquet(tmp_path / "set/train.parquet")
    assert samples(data.table(str(tmp_path / "set/train.parquet"), None).train) == EXPECTED
    options = {"validation": None, "cache_dir": str(tmp_path / "cache")}
    splits = data.huggingface_dataset(str(tmp_path / "set"), **options)
    assert samples(splits.train) == EXPECTED and splits.classes == ["neg", "pos"]
    assert (
        list(data.huggingface_dataset(str(tmp_path / "set"), streaming=True, **options).train)
        == EXPECTED
    )
    with pytest.raises(DistillError, match="no column 'sentence'"):
        data.huggingface_dataset(str(tmp_path / "set"), "sentence", **options)


def test_classes_in_the_teachers_order_pairs_and_no_labels(tmp_path):
    path = written(tmp_path, "a.csv", FORMS["title.csv"])
    assert [x["labels"] for x in samples(data.table(path, None, classes=["POS", "neg"]).train)] == [
        0,
        1,
        0,
    ]
    pairs = data.table(path, None, text=["text", "label"], label=None).train
    assert pairs[2] == {"input": ("naïve", "pos"), "labels": None}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b,label\n1.5,-2,0\n3e2,4,2.0\n", {}),
        ("Measurements\nA;B;Label\n1,5;-2;0\n300;4;2\n", {"decimal": ","}),
        ("b\tid\ta\ty\n-2\tx\t1.5\t0\n4\ty\t300\t2\n", {"features": ["a", "b"], "label": "y"}),
    ],
)
def test_a_table_of_numbers(tmp_path, text, options):
    batch = first_batch(data.table(written(tmp_path, "a.csv", text), None, **options))
    close(
        [batch["input"], batch["labels"]],
        [torch.tensor([[1.5, -2], [300, 4]]), torch.tensor([0, 2])],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\nfine,0\n\ngood, very,1\n", r"a.csv, line 4 has 3 cells"),
        ('text,label\n"two\nlines",0\n,1\n', r"a.csv, row 4: 'text' is empty"),
        ("text,label\ntwo\nlines,0\n", r"a.csv, row 2: it ends before 'label'"),
        ('text,label\nfine,0\n"open,1\nmore,0\n', r"line 3.*stray quote"),
        ("a;label\n1,234;0\n", r"row 2: 'a' is '1,234'.*decimal=','"),
        ("a,label\n1,0.5\n", r"row 2: the label '0.5' is no class.*task=regression"),
        ("review,label\nfine,0\n", r"'review' is 'fine'.*text="),
        ("a,a,label\n1,2,0\n", "column 'a' twice"),
        ("1.5,2,0\n3,4,1\n", "no header"),
        ("text,label\n", "no samples"),
        ("label\n1\n", "no column of text or numbers"),
        ("text,label\nnaïve,0\n".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_a_bad_row_is_named_before_training(tmp_path, text, message):
    with pytest.raises(DistillError, match=message):
        data.table(written(tmp_path, "a.csv", text))


def test_a_class_that_only_the_validation_file_has(tmp_path):
    paths = [
        written(tmp_path, name, f"text,label\nx,yes\ny,{other}\n")
        for name, other in (("a.csv", "no"), ("b.csv", "maybe"))
    ]
    with pytest.raises(DistillError, match="b.csv, row 3 has the class 'maybe'"):
        data.table(*paths)


def test_memory_does_not_hold_the_text(tmp_path):
    def peak(rows):
        path = written(
            tmp_path, "a.txt", "".join(f"{row} {'word ' * 400}\n" for row in range(rows))
        )
        tracemalloc.start()
        splits = data.text_lines(path)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(splits.train) + len(splits.validation) == rows
        return found

    peak(10)
    assert peak(5000) - peak(500) < 100 * 4500


def test_arrays_and_idx_files(tmp_path):
    images, labels = (
        np.random.randint(256, size=(5, 4, 6, 3), dtype=np.uint8),
        np.arange(5, dtype=">i2"),
    )
    np.save(tmp_path / "x.npy", images)
    idx = written(tmp_path, "y-idx1", struct.pack(">HBBI", 0, 11, 1, 5) + labels.tobytes())
    batch = first_batch(data.arrays([str(tmp_path / "x.npy"), idx], None))
    close(
        [batch["input"], batch["labels"]],
        [torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.arange(5)],
    )

    np.save(tmp_path / "nan.npy", np.array([[0.0], [1], [np.nan]]))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for source, message in (
        ("nan.npy", "nan.npy, row 2, 'input' holds a NaN"),
        ("objects.npy", "Cannot read"),
    ):
        with pytest.raises(DistillError, match=message):
            first_batch(data.arrays(str(tmp_path / source), None))
    with pytest.raises(DistillError, match="as many rows"):
        data.arrays([images, labels[:3]])


def test_image_folders(tmp_path):
    image = pytest.importorskip("PIL.Image")
    files = {
        "dog/a.JPG": ("RGB", (0, 255, 0)),
        "dog/more/b.png": ("RGBA", (255, 0, 0, 9)),
        "Cat/c.png": ("L", 255),
        "Cat/d.tif": ("I;16", 65535),
    }
    for name, (mode, colour) in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.new(mode, (30, 20), colour).save(tmp_path / name)
    for junk in ("Cat/._c.png", "Cat/Thumbs.db", "README.txt"):
        written(tmp_path, junk, "junk")
    splits = data.image_folder(str(tmp_path), None, size=8)
    batch = first_batch(splits)
    assert splits.classes == ["Cat", "dog"] and batch["labels"].tolist() == [0, 0, 1, 1]
    close(
        batch["input"].mean((2, 3)),
        torch.tensor([[1.0, 1, 1], [1, 1, 1], [0, 1, 0], [1, 0, 0]]),
        atol=0.01,
        rtol=0,
    )
    assert "labels" not in first_batch(data.image_folder(str(tmp_path / "Cat"), None, size=8))

    written(tmp_path, "dog/cut.jpg", "junk")
    with pytest.raises(DistillError, match="dog/cut.jpg"):
        first_batch(data.image_folder(str(tmp_path), None, size=8))
    written(tmp_path, "loose.png", "junk")
    with pytest.raises(DistillError, match="loose.png is in no class's folder"):
        data.image_folder(str(tmp_path))


def test_a_torchvision_data_set(tmp_path):
    pytest.importorskip("torchvision")
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        written(
            tmp_path,
            f"MNIST/raw/{part}-images-idx3-ubyte",
            struct.pack(">4I", 0x803, 2, 3, 3) + bytes([255] * 18),
        )
        written(
            tmp_path,
            f"MNIST/raw/{part}-labels-idx1-ubyte",
            struct.pack(">2I", 0x801, 2) + bytes([7, 1]),
        )
    batch = first_batch(data.torchvision_dataset("MNIST", str(tmp_path), validation=0))
    close([batch["input"], batch["labels"]], [torch.ones(2, 1, 3, 3), torch.tensor([7, 1])])


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(MissingPackage, match=r"pip install datasets.*\[text\]"):
        data.huggingface_dataset("anything")
