"""The models, losses and batches that both sides of a benchmark share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Workload:
    """KD and cross-entropy on the logits, and an MSE behind an adapter on one pair of modules."""

    teacher: nn.Module
    student: nn.Module
    adapter: nn.Module
    # Makes `(inputs by keyword, labels)` of a given length: image side, tokens or steps.
    batch: Callable[[int], tuple[dict[str, Tensor], Tensor]]
    length: int
    # The lengths that batches take in turn, where every batch has a new one.
    lengths: range
    student_module: str
    teacher_module: str
    # The key of the logits in the models' outputs, and of the tapped part in the modules'.
    logits: str | None = None
    part: int | None = None
    looped: bool = False
    # Steps between two readings of the clock. The clock then adds nothing to a short step.
    repeats: int = 1

    def stacked(self, steps: list[Any]) -> Tensor:
        return torch.stack([x if self.part is None else x[self.part] for x in steps], 1)


class _Residual(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width_in, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.skip = nn.Sequential()
        if width_in != width:
            self.skip.append(nn.Conv2d(width_in, width, 1, stride, bias=False))
            self.skip.append(nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x)).relu_()


class CifarResNet(nn.Module):
    """resnet<depth>x4: three stages of 64, 128 and 256 channels."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)
        )
        self.stages = nn.Sequential()
        for width, stride in ((64, 1), (128, 2), (256, 2)):
            rest = (_Residual(width, width, 1) for _ in range((depth - 2) // 6 - 1))
            self.stages.append(nn.Sequential(_Residual(width // 2, width, stride), *rest))
        self.head = nn.Linear(256, 100)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(x)).mean((2, 3)))


class Cells(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.LSTMCell(32, width), nn.LSTMCell(width, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        first = second = None
        for step in x.unbind(1):
            first = self.first(step, first)
            second = self.second(first[0], second)
        return self.head(second[0])


def vision() -> Workload:
    def batch(side: int) -> Any:
        return {"x": torch.randn(64, 3, side, side)}, torch.randint(100, (64,))

    models = CifarResNet(32), CifarResNet(8)
    return Workload(*models, nn.Identity(), batch, 32, range(20, 40), "stages.2", "stages.2")


def text() -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    def batch(length: int) -> Any:
        mask = torch.arange(length) < torch.randint(length // 2, length, (16, 1))
        inputs = {"input_ids": torch.randint(30000, (16, length)), "attention_mask": mask.long()}
        return inputs, torch.randint(2, (16,))

    # Without dropout, so that the compiled sides' losses can be compared too.
    config = partial(BertConfig, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    small = config(hidden_size=312, num_hidden_layers=4, intermediate_size=1200)
    models = *map(BertForSequenceClassification, (config(), small)), nn.Linear(312, 768)
    layers = "bert.encoder.layer.3", "bert.encoder.layer.11"
    return Workload(*models, batch, 64, range(48, 80), *layers, logits="logits")


def recurrent(teacher: int = 256, student: int = 64, size: int = 32, steps: int = 64) -> Workload:
    def batch(length: int) -> Any:
        return {"x": torch.randn(size, length, 32)}, torch.randint(10, (size,))

    lengths = range(steps // 2, steps * 3 // 2)
    models = Cells(teacher), Cells(student), nn.Linear(student, teacher)
    return Workload(*models, batch, steps, lengths, "second", "second", None, 0, True, repeats=8)


def tiny() -> Workload:
    """Where the framework's own cost shows most."""
    return recurrent(teacher=32, student=16, size=8, steps=16)


def vit() -> Workload:
    import timm

    def batch(_: int) -> Any:
        return {"x": torch.randn(16, 3, 128, 128)}, torch.randint(100, (16,))

    sizes = ("small", "tiny")
    models = (
        timm.create_model(f"vit_{x}_patch16_224", img_size=128, num_classes=100) for x in sizes
    )
    return Workload(*models, nn.Linear(192, 384), batch, 128, range(0), "blocks.11", "blocks.11")


class _Whisper(nn.Module):
    """The logits of its last token."""

    def __init__(self, width: int, layers: int) -> None:
        from transformers import WhisperConfig, WhisperModel

        super().__init__()
        sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
        both = {f"{side}_{x}": n for side in ("encoder", "decoder") for x, n in sizes.items()}
        self.model = WhisperModel(WhisperConfig(d_model=width, use_cache=False, **both))
        self.head = nn.Linear(width, 51865, bias=False)

    def forward(self, sound: Tensor, ids: Tensor) -> Tensor:
        return self.head(self.model(sound, decoder_input_ids=ids).last_hidden_state[:, -1])


def whisper() -> Workload:
    def batch(length: int) -> Any:
        inputs = {"sound": torch.randn(2, 80, 3000), "ids": torch.randint(50000, (2, length))}
        return inputs, torch.randint(50000, (2,))

    models = _Whisper(512, 6), _Whisper(384, 2), nn.Linear(384, 512)
    return Workload(
        *models, batch, 24, range(0), "model.encoder.layers.1", "model.encoder.layers.5"
    )


class _Decoder(nn.Module):
    """Each step's input depends on the state, so the cell cannot run ahead."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder, self.embedding = (
            nn.GRU(32, width, batch_first=True),
            nn.Embedding(1000, width),
        )
        self.query, self.cell = nn.Linear(width, width), nn.GRUCell(2 * width, width)
        self.head = nn.Linear(width, 1000)

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        memory, (state,) = self.encoder(x)
        for step in range(ids.shape[1]):
            weights = (memory @ self.query(state).unsqueeze(2)).softmax(1)
            context = (weights * memory).sum(1)
            state = self.cell(torch.cat([self.embedding(ids[:, step]), context], 1), state)
        return self.head(state)


def decoder() -> Workload:
    def batch(length: int) -> Any:
        inputs = {"x": torch.randn(32, 40, 32), "ids": torch.randint(1000, (32, length))}
        return inputs, torch.randint(1000, (32,))

    models = _Decoder(256), _Decoder(64), nn.Linear(64, 256)
    return Workload(*models, batch, 32, range(16, 48), "cell", "cell", looped=True, repeats=4)


WORKLOADS = {x.__name__: x for x in (vision, text, recurrent, tiny, vit, whisper, decoder)}
