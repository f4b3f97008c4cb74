"""Language models' heads with KL, and a whole step, beside eager PyTorch and Liger."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill import losses, merge
from experiments.benchmarks.measuring import peak_bytes, seconds

CLASSES, WIDTH = 50_257, 768


def _kl(student: Tensor, teacher: Tensor) -> Tensor:
    logs = student.log_softmax(-1), teacher.log_softmax(-1)
    return functional.kl_div(*logs, reduction="batchmean", log_target=True)


class _Head(nn.Module):
    """Its first layer stands for the rest of a model, and passes the gradient on."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))


def _rows(sides: dict[str, Callable[[], Tensor]], model: nn.Module, rounds: int) -> Iterator[str]:
    device, values = next(model.parameters()).device, {}

    def step(name: str) -> None:
        model.zero_grad()
        values[name] = sides[name]()
        values[name].backward()

    peaks, times = {}, {name: [] for name in sides}
    for name in sides:
        if "Liger" in name:
            step(name)  # which compiles it
        model.zero_grad()
        peaks[name] = peak_bytes(partial(step, name), device)
        torch.testing.assert_close(values[name], next(iter(values.values())), rtol=1e-3, atol=0)
    for name in list(sides) * rounds:
        times[name].append(seconds(partial(step, name), device))
    for name, own in times.items():
        speed = min(next(iter(times.values()))) / min(own)
        yield f"| {name} | {min(own):.2f} s | {speed:.2f} | {peaks[name] / 1e6:,.0f} MB |"


def heads(device: torch.device, rounds: int) -> Iterator[str]:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    teacher, student = _Head().to(device).requires_grad_(False), _Head().to(device)
    hidden = torch.randn(20_480, WIDTH, device=device)
    few, labels = hidden[:2048], torch.zeros(2048, dtype=torch.long, device=device)
    merged = merge(teacher, student, hidden[:8], optimize=["heads"])
    merged.add_loss(losses.KD(1.0), "output", "output")
    liger = LigerFusedLinearJSDLoss(0.0, 1.0, beta=0.0, chunk_size=256)
    sides = {
        "Heads and KL, 2,048 tokens: eager": lambda: _kl(student(few), teacher(few)),
        "Liger, in chunks of 256": lambda: liger(
            student.norm(few), student.head.weight, teacher.norm(few), teacher.head.weight, labels
        ),
        "distill": lambda: merged(few).loss,
    }
    yield from _rows(sides, student, rounds)
    student.zero_grad()
    peak = peak_bytes(lambda: merged(hidden).loss.backward(), device)
    yield f"| distill, 20,480 tokens | | | {peak / 1e6:,.0f} MB |"


def whole_step(device: torch.device, rounds: int) -> Iterator[str]:
    """GPT-2 to DistilGPT2's shape on 8 x 128 tokens, of which the first 40% are a prompt."""
    from transformers import GPT2Config, GPT2LMHeadModel

    steady = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
    teacher, student = (
        GPT2LMHeadModel(GPT2Config(n_layer=n, **steady)).to(device) for n in (12, 6)
    )
    ids = torch.randint(CLASSES, (8, 128), device=device)
    labels = ids.masked_fill(torch.arange(128, device=device) < 51, -100)

    def eager() -> Tensor:
        with torch.no_grad():
            theirs = teacher.eval()(ids).logits
        own, counts = student(ids, labels=labels), labels[:, 1:] >= 0
        return own.loss + _kl(own.logits[:, :-1][counts], theirs[:, :-1][counts])

    merged = merge(copy.deepcopy(teacher), student, ids, optimize=["heads"])
    merged.add_loss(losses.ModelLoss(shift=1), "output", target="labels")
    merged.add_loss(losses.KD(1.0), "output[logits]", "output[logits]", mask="labels:next")
    sides = {
        "GPT-2 to DistilGPT2: eager": eager,
        "distill": lambda: merged(ids, labels=labels).loss,
    }
    yield from _rows(sides, student, rounds)
