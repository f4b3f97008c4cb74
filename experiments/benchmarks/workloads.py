"""The models, losses and batches that both sides of a benchmark share."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
Batch = tuple[Inputs, Tensor]
Tapped = Tensor | tuple[Tensor, ...]
MASK = "attention_mask"


@dataclass
class Workload:
    """KD and cross-entropy on the logits, and an MSE behind an adapter on one pair of modules."""

    teacher: nn.Module
    student: nn.Module
    adapter: nn.Module
    # Makes `(inputs by keyword, labels)` of a size and a length: image side, tokens or steps.
    draw: Callable[[int, int], Batch]
    _: KW_ONLY
    size: int
    length: int
    student_module: str
    teacher_module: str
    # Other lengths that the models take.
    lengths: Sequence[int] = ()
    # The key of the logits in the models' outputs, and of the tapped part in the modules'.
    logits: str | None = None
    part: int | None = None
    is_looped: bool = False
    # A batch is as long as its longest sample, and the MSE masks the padding.
    is_padded: bool = False
    # Shrunk for a rehearsal.
    is_small: bool = False
    # Steps between two readings of the clock. The clock then adds nothing to a short step.
    repeats: int = 1

    @property
    def device(self) -> torch.device:
        return next(self.student.parameters()).device

    @property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def to(self, device: torch.device) -> Self:
        for model in (self.teacher, self.student, self.adapter):
            model.to(device)
        return self

    def copy(self) -> Self:
        """The same, with copies of the models. `to` flattens a copied RNN's weights for cuDNN."""
        return copy.deepcopy(self).to(self.device)

    def batch(self, length: int | None = None, size: int | None = None) -> Batch:
        """A new batch, on the models' device."""
        inputs, labels = self.draw(size or self.size, length or self.length)
        return {name: x.to(self.device) for name, x in inputs.items()}, labels.to(self.device)

    def select(self, samples: Batch, rows: Tensor) -> Batch:
        """Some rows of a batch, as a loader would collate them."""
        inputs = {name: x[rows] for name, x in samples[0].items()}
        if self.is_padded:
            longest = int(inputs[MASK].sum(1).max())
            inputs = {name: x[:, :longest].contiguous() for name, x in inputs.items()}
        return inputs, samples[1][rows]

    def stacked(self, steps: list[Tapped]) -> Tensor:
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

    def forward(self, maps: Tensor) -> Tensor:
        return self.body(maps).add_(self.skip(maps)).relu_()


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

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(images)).mean((2, 3)))


class Cells(nn.Module):
    """A Python loop over two stacked LSTM cells."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.LSTMCell(32, width), nn.LSTMCell(width, width)
        self.head = nn.Linear(width, 10)

    def forward(self, sequence: Tensor) -> Tensor:
        first = second = None
        for step in sequence.unbind(1):
            first = self.first(step, first)
            second = self.second(first[0], second)
        return self.head(second[0])


def vision(small: bool = False) -> Workload:
    def draw(size: int, side: int) -> Batch:
        return {"images": torch.randn(size, 3, side, side)}, torch.randint(100, (size,))

    return Workload(
        CifarResNet(8 if small else 32),
        CifarResNet(8),
        nn.Identity(),
        draw,
        size=2 if small else 64,
        length=32,
        lengths=range(20, 40),
        student_module="stages.2",
        teacher_module="stages.2",
        is_small=small,
    )


def text(small: bool = False) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    def draw(size: int, length: int) -> Batch:
        mask = torch.arange(length) < torch.randint(length // 2, length, (size, 1))
        inputs = {"input_ids": torch.randint(30000, (size, length)), MASK: mask.long()}
        return inputs, torch.randint(2, (size,))

    def bert(width: int, layers: int, inner: int) -> nn.Module:
        # Without dropout, so that the compiled sides' losses can be compared too.
        config = partial(BertConfig, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner}
        return BertForSequenceClassification(config(**sizes))

    teacher, student = ((144, 2, 144), (24, 1, 48)) if small else ((768, 12, 3072), (312, 4, 1200))
    return Workload(
        bert(*teacher),
        bert(*student),
        nn.Linear(student[0], teacher[0]),
        draw,
        size=2 if small else 16,
        length=64,
        lengths=range(48, 80),
        student_module=f"bert.encoder.layer.{student[1] - 1}",
        teacher_module=f"bert.encoder.layer.{teacher[1] - 1}",
        logits="logits",
        is_small=small,
    )


def sentences(small: bool = False) -> Workload:
    """The text models on random batches of sentences, each batch padded to its longest.

    Lengths are skewed like those of SST-2's whole sentences: about 25 +- 11 tokens.
    """

    def draw(size: int, most: int) -> Batch:
        lengths = (2 + torch.distributions.Gamma(4.5, 1 / 5.2).sample((size, 1))).long()
        mask = torch.arange(min(int(lengths.max()), most)) < lengths
        ids = torch.randint(1000, 30000, mask.shape).masked_fill(~mask, 0)
        return {"input_ids": ids, MASK: mask.long()}, torch.randint(2, (size,))

    size = 4 if small else 32
    return replace(text(small), draw=draw, size=size, lengths=(), is_padded=True, repeats=2)


def _cells(teacher: int, student: int, *, size: int, steps: int, small: bool) -> Workload:
    def draw(size: int, length: int) -> Batch:
        return {"sequence": torch.randn(size, length, 32)}, torch.randint(10, (size,))

    steps = 12 if small else steps
    return Workload(
        Cells(teacher),
        Cells(student),
        nn.Linear(student, teacher),
        draw,
        size=size,
        length=steps,
        lengths=range(steps // 2, steps * 3 // 2),
        student_module="second",
        teacher_module="second",
        part=0,
        is_looped=True,
        is_small=small,
        repeats=8,
    )


def recurrent(small: bool = False) -> Workload:
    return _cells(256, 64, size=32, steps=64, small=small)


def tiny(small: bool = False) -> Workload:
    """The smallest recurrent models, where the framework's cost shows most."""
    return _cells(32, 16, size=8, steps=16, small=small)


def vit(small: bool = False) -> Workload:
    import timm

    def draw(size: int, side: int) -> Batch:
        return {"x": torch.randn(size, 3, side, side)}, torch.randint(100, (size,))

    depth = 1 if small else 12
    create = partial(timm.create_model, img_size=128, num_classes=100, depth=depth)
    return Workload(
        create("vit_small_patch16_224"),
        create("vit_tiny_patch16_224"),
        nn.Linear(192, 384),
        draw,
        size=2 if small else 16,
        length=128,
        student_module=f"blocks.{depth - 1}",
        teacher_module=f"blocks.{depth - 1}",
        is_small=small,
    )


class _Whisper(nn.Module):
    """A Whisper that returns the logits of its last token."""

    def __init__(self, width: int, layers: int, frames: int) -> None:
        from transformers import WhisperConfig, WhisperModel

        super().__init__()
        sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
        both = {f"{side}_{x}": n for side in ("encoder", "decoder") for x, n in sizes.items()}
        config = WhisperConfig(
            d_model=width, max_source_positions=frames // 2, use_cache=False, **both
        )
        self.model = WhisperModel(config)
        self.head = nn.Linear(width, 51865, bias=False)

    def forward(self, sound: Tensor, ids: Tensor) -> Tensor:
        return self.head(self.model(sound, decoder_input_ids=ids).last_hidden_state[:, -1])


def whisper(small: bool = False) -> Workload:
    frames = 40 if small else 3000

    def draw(size: int, length: int) -> Batch:
        sound, ids = torch.randn(size, 80, frames), torch.randint(50000, (size, length))
        return {"sound": sound, "ids": ids}, torch.randint(50000, (size,))

    teacher, student = ((128, 1), (64, 1)) if small else ((512, 6), (384, 2))
    return Workload(
        _Whisper(*teacher, frames),
        _Whisper(*student, frames),
        nn.Linear(student[0], teacher[0]),
        draw,
        size=2,
        length=24,
        lengths=range(16, 32),
        student_module=f"model.encoder.layers.{student[1] - 1}",
        teacher_module=f"model.encoder.layers.{teacher[1] - 1}",
        is_small=small,
    )


class _Decoder(nn.Module):
    """A GRU decoder with attention. A step's input depends on the state, so none runs ahead."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.GRU(32, width, batch_first=True)
        self.embedding = nn.Embedding(1000, width)
        self.query, self.cell = nn.Linear(width, width), nn.GRUCell(2 * width, width)
        self.head = nn.Linear(width, 1000)

    def forward(self, source: Tensor, ids: Tensor) -> Tensor:
        memory, (state,) = self.encoder(source)
        for step in range(ids.shape[1]):
            weights = (memory @ self.query(state).unsqueeze(2)).softmax(1)
            context = (weights * memory).sum(1)
            state = self.cell(torch.cat([self.embedding(ids[:, step]), context], 1), state)
        return self.head(state)


def decoder(small: bool = False) -> Workload:
    def draw(size: int, length: int) -> Batch:
        inputs = {"source": torch.randn(size, 40, 32), "ids": torch.randint(1000, (size, length))}
        return inputs, torch.randint(1000, (size,))

    return Workload(
        _Decoder(256),
        _Decoder(64),
        nn.Linear(64, 256),
        draw,
        size=2 if small else 32,
        length=8 if small else 32,
        lengths=range(16, 48),
        student_module="cell",
        teacher_module="cell",
        is_looped=True,
        is_small=small,
        repeats=4,
    )


WORKLOADS = {
    x.__name__: x for x in (vision, text, sentences, recurrent, tiny, vit, whisper, decoder)
}
