"""Language models' heads with KL, and a whole step, beside eager PyTorch and Liger."""

import copy
import traceback
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill import losses, merge
from distill.graph import has_bfloat16
from experiments.benchmarks.measuring import describe_failure, peak_bytes, seconds

CLASSES, WIDTH = 50_257, 768
# For a rehearsal: still enough logits for the head to be fused.
SMALL_CLASSES, SMALL_WIDTH = 4096, 48


def _kl(student: Tensor, teacher: Tensor) -> Tensor:
    logs = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return functional.kl_div(*logs, reduction="batchmean", log_target=True)


class _Head(nn.Module):
    """A language model's head. The norm stands for the rest, and passes the gradient on."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))


def _rows(title: str, sides: dict[str, Callable[[], Tensor]], student: nn.Module) -> Iterator[str]:
    """Each side's best time and its peak, if its loss is that of the side "eager"."""
    weight, values, peaks = next(student.parameters()), {}, {}
    device, slack = weight.device, 1e-3 if weight.dtype == torch.float32 else 0.05

    def step(name: str) -> None:
        student.zero_grad()
        loss = sides[name]()
        loss.backward()
        values[name] = loss.detach().float()

    def warm_up(name: str) -> None:
        # Liger compiles at its first call, and CUDA's libraries take their workspaces.
        if "Liger" in name or weight.is_cuda:
            step(name)
        student.zero_grad()
        peaks[name] = peak_bytes(partial(step, name), device)
        torch.testing.assert_close(values[name], values["eager"], rtol=slack, atol=0)

    # Compiling is slow and may fail, so the others' rows are out before Liger starts.
    times = dict.fromkeys(sides, float("inf"))
    for group in ([x for x in sides if "Liger" not in x], [x for x in sides if "Liger" in x]):
        try:
            for name in group:
                warm_up(name)
            for name in group * (20 if weight.is_cuda else 2):
                times[name] = min(times[name], seconds(partial(step, name), device))
        except Exception as error:
            if not isinstance(error, ModuleNotFoundError):
                traceback.print_exc()
            yield f"| {title}: {name} | | | | {describe_failure(error)} |"
            return
        for name in group:
            speed = f"{times[name] * 1e3:,.1f} ms | {times['eager'] / times[name]:.2f}"
            yield f"| {title}: {name} | {speed} | {peaks[name] / 1e6:,.0f} MB | |"


def _heads(device: torch.device, dtype: torch.dtype, width: int, classes: int) -> Iterator[str]:
    teacher, student = (_Head(width, classes).to(device, dtype) for _ in range(2))
    teacher.requires_grad_(False)
    many = torch.randn(20_480, width, device=device, dtype=dtype)
    few, labels = many[:2048], torch.zeros(2048, dtype=torch.long, device=device)
    merged = merge(teacher, student, many[:8], optimize=["heads"])
    merged.add_loss(losses.KD(1.0), "output", "output")
    chunk = 1024 if few.is_cuda else 256  # the former is Liger's default

    def liger() -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        loss = LigerFusedLinearJSDLoss(
            weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0, chunk_size=chunk
        )
        return loss(
            student.norm(few), student.head.weight, teacher.norm(few), teacher.head.weight, labels
        )

    sides = {
        "eager": lambda: _kl(student(few), teacher(few)),
        "distill": lambda: merged(few).loss,
        f"Liger, in chunks of {chunk}": liger,
    }
    title = f"Heads and KL in {str(dtype).removeprefix('torch.')}"
    yield from _rows(f"{title}, 2,048 tokens", sides, student)
    student.zero_grad()
    peak = peak_bytes(lambda: merged(many).loss.backward(), device)
    yield f"| {title}, 20,480 tokens: distill | | | {peak / 1e6:,.0f} MB | |"


def _whole_step(device: torch.device, width: int, classes: int) -> Iterator[str]:
    """GPT-2 to DistilGPT2's shape on 8 x 128 tokens, of which the first 40% are a prompt."""
    from transformers import GPT2Config, GPT2LMHeadModel

    steady = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
    config = partial(GPT2Config, n_embd=width, vocab_size=classes, **steady)
    with device:
        teacher, student = (GPT2LMHeadModel(config(n_layer=layers)) for layers in (12, 6))
    ids = torch.randint(classes, (8, 128), device=device)
    labels = ids.masked_fill(torch.arange(128, device=device) < 51, -100)

    def eager() -> Tensor:
        with torch.no_grad():
            teacher_logits = teacher.eval()(ids).logits
        output, counted = student(ids, labels=labels), labels[:, 1:] >= 0
        return output.loss + _kl(output.logits[:, :-1][counted], teacher_logits[:, :-1][counted])

    merged = merge(copy.deepcopy(teacher), student, ids, optimize=["heads"])
    merged.add_loss(losses.ModelLoss(shift=1), "output", target="labels")
    merged.add_loss(losses.KD(1.0), "output[logits]", "output[logits]", mask="labels:next")
    sides = {"eager": eager, "distill": lambda: merged(ids, labels=labels).loss}
    yield from _rows("GPT-2 to DistilGPT2", sides, student)


def table(device: torch.device, *, small: bool) -> Iterator[str]:
    sizes = (SMALL_WIDTH, SMALL_CLASSES) if small else (WIDTH, CLASSES)
    yield "| Work | Time | Speed over eager | Peak | Note |\n|---|---|---|---|---|"
    yield from _whole_step(device, *sizes)
    if small or has_bfloat16(device):
        yield from _heads(device, torch.bfloat16, *sizes)
    yield from _heads(device, torch.float32, *sizes)
