"""The unedited models that pruning is measured on, each with random weights and an example."""

import os
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from distill.optional import require

Case = tuple[nn.Module, torch.Tensor]


def images(side: int = 224) -> torch.Tensor:
    return torch.randn(2, 3, side, side)


def tokens() -> torch.Tensor:
    return torch.randint(1000, (2, 32))


def yolo(name: str) -> Case:
    """A YOLO, from its architecture alone. Offline, the package neither downloads nor reports."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_AUTOINSTALL="false")
    os.environ["YOLO_CONFIG_DIR"] = tempfile.gettempdir()  # not the user's own settings
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel(f"{name}.yaml", verbose=False), images(256)


def vision(name: str, side: int = 224, **options: bool) -> Case:
    return require("torchvision.models").get_model(name, **options), images(side)


def timm(name: str) -> Case:
    return require("timm").create_model(name), images()


class Segmenter(nn.Module):
    """HRNet-W18, whose four branches are resized and concatenated."""

    def __init__(self) -> None:
        super().__init__()
        self.body = require("timm").create_model(
            "hrnet_w18", features_only=True, feature_location="", out_indices=(1, 2, 3, 4)
        )
        self.head = nn.Sequential(
            nn.Conv2d(270, 270, 1), nn.BatchNorm2d(270), nn.ReLU(), nn.Conv2d(270, 19, 1)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.body(images)
        size = maps[0].shape[2:]
        return self.head(torch.cat([functional.interpolate(x, size) for x in maps], 1))


class UNet(nn.Module):
    """A U-Net, whose skips are concatenated."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def block(width_in: int, width: int) -> nn.Module:
            first = [nn.Conv2d(width_in, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
            return nn.Sequential(*first, nn.Conv2d(width, width, 3, padding=1), nn.ReLU())

        rising = widths[-2::-1]
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in rising)
        self.join = nn.ModuleList(block(2 * n, n) for n in rising)
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(maps := block(functional.max_pool2d(maps, 2) if skips else maps))
        for up, join, skip in zip(self.up, self.join, skips[-2::-1], strict=True):
            maps = join(torch.cat([skip, up(maps)], 1))
        return self.head(maps)


class Tagger(nn.Module):
    """A BiLSTM of three layers that tags each token."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, 128)
        self.lstm = nn.LSTM(128, 256, 3, batch_first=True, bidirectional=True, dropout=0.1)
        self.head = nn.Linear(512, 9)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(ids))[0])


class CellLoop(nn.Module):
    """A tagger that loops over an LSTM cell in Python."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(1000, 128)
        self.cell, self.head = nn.LSTMCell(128, width), nn.Linear(width, 9)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = memory = torch.zeros(len(ids), self.width, device=ids.device)
        outputs = []
        for step in self.embedding(ids).unbind(1):
            hidden, memory = self.cell(step, (hidden, memory))
            outputs.append(self.head(hidden))
        return torch.stack(outputs, 1)


def text(family: str, head: str, **sizes: int) -> Case:
    library = require("transformers")
    config = getattr(library, f"{family}Config")(**sizes)
    return getattr(library, family + head)(config), tokens()


_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 12}
ZOO: dict[str, Callable[[], Case]] = {
    "YOLOv8n": partial(yolo, "yolov8n"),
    "YOLOv9t": partial(yolo, "yolov9t"),
    "YOLO11n": partial(yolo, "yolo11n"),
    "HRNet-W18": lambda: (Segmenter(), images()),
    "ResNet-50": partial(vision, "resnet50"),
    "DenseNet-121": partial(vision, "densenet121"),
    "MobileNet v2": partial(vision, "mobilenet_v2"),
    "MobileNet v3": partial(vision, "mobilenet_v3_large"),
    "RegNetY-800MF": partial(vision, "regnet_y_800mf"),
    "EfficientNet-B0": partial(vision, "efficientnet_b0"),
    "ConvNeXt-T": partial(vision, "convnext_tiny"),
    "Inception v3": partial(vision, "inception_v3", 299, init_weights=False),
    "ShuffleNet v2": partial(vision, "shufflenet_v2_x1_0"),
    "U-Net": lambda: (UNet(), images(128)),
    "ViT-B/16": partial(vision, "vit_b_16"),
    "ViT-S/16 (timm)": partial(timm, "vit_small_patch16_224"),
    "Swin-T": partial(vision, "swin_t"),
    "Swin-T (timm)": partial(timm, "swin_tiny_patch4_window7_224"),
    "BERT-base": partial(text, "Bert", "ForSequenceClassification"),
    "GPT-2": partial(text, "GPT2", "LMHeadModel"),
    "Llama": partial(
        text, "Llama", "ForCausalLM", **_LLAMA, num_attention_heads=9, num_key_value_heads=3
    ),
    "BiLSTM": lambda: (Tagger(), tokens()),
    "LSTMCell loop": lambda: (CellLoop(), tokens()),
}
