"""Each loss beside torchdistill's for the same value, forward and backward."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchdistill.losses import mid_level as peer
from torchdistill.models.wrapper import AttentionBasedFusion, Regressor4VID

from distill import losses
from experiments.benchmarks.measuring import peak_bytes, seconds

Values = Tensor | list[Tensor]
Loss = Callable[[Values, Values], Tensor]
LOGITS, VECTOR, MAP = (100,), (256,), (128, 8, 8)
_ENDS = "x", "output", "x", "output"
_PAIR = {"pair": {side: {"path": "x", "io": "output"} for side in ("student", "teacher")}}


@dataclass
class Case:
    """One loss, as distill and as torchdistill compute it."""

    name: str
    # Of one sample; a list for a loss over several variables.
    shape: tuple[int, ...] | list[tuple[int, ...]]
    ours: Loss
    theirs: Loss


def _called(criterion: nn.Module, factor: float = 1.0) -> Loss:
    """One of torchdistill's losses as a function of the two sides."""

    def call(student: Values, teacher: Values) -> Tensor:
        value = criterion({"x": {"output": student}}, {"x": {"output": teacher}})
        return value if factor == 1 else value * factor

    return call


def _vid(device: torch.device) -> Case:
    regressor = Regressor4VID(MAP[0], 1, MAP[0], eps=1e-5, init_pred_var=5.0).to(device)
    regressor.regressor, criterion = nn.Identity(), _called(peer.VIDLoss(_PAIR))
    return Case("VID", MAP, losses.VID(), lambda s, t: criterion(regressor(s), t))


def _review(device: torch.device) -> Case:
    shapes = [(32, 16, 16), (64, 8, 8)]
    ours, criterion = losses.ReviewKD(), _called(peer.HierarchicalContextLoss(*_ENDS))
    ours.size_for([32, 64], [32, 64], 2, torch.zeros((), device=device))
    first, last = (AttentionBasedFusion(x, 64, x, x == 32).to(device) for x in (32, 64))
    for theirs, fusion in zip((first, last), ours.fusions, strict=True):
        theirs.conv1[0].weight, theirs.conv2[0].weight = (
            part.convolution.weight for part in (fusion.entry, fusion.exit)
        )
    first.attention_conv[0].load_state_dict(ours.fusions[0].gate.state_dict())

    def fused(student: list[Tensor], teacher: list[Tensor]) -> Tensor:
        deep = last(student[1])
        return criterion(deep, teacher[1]) + criterion(first(student[0], deep[1], 16), teacher[0])

    return Case("ReviewKD", shapes, ours, fused)


def _crd(batch: int, device: torch.device) -> Case:
    """CRD, where both sides draw the same negatives, and neither moves its banks."""
    samples, count, indices = 50_000, 1024, torch.arange(batch, device=device)
    ours = losses.CRD(samples, count, momentum=1.0)
    ours.size_for(VECTOR, VECTOR, 0, torch.zeros((), device=device))
    ours.banks.copy_(functional.normalize(ours.banks, dim=2))
    theirs = peer.CRDLoss("x", "batch", "x", 128, 1, count, samples, momentum=1.0)
    theirs.memory_v1, theirs.memory_v2 = ours.banks.clone()
    theirs.to(device).probs = theirs.probs.to(device)
    generator = torch.cuda.default_generators[0] if indices.is_cuda else torch.default_generator

    def our_loss(student: Tensor, teacher: Tensor) -> Tensor:
        generator.manual_seed(0)
        return ours(student, teacher, indices)

    def their_loss(student: Tensor, teacher: Tensor) -> Tensor:
        generator.manual_seed(0)
        drawn = torch.randint(samples, (count,), device=device).expand(batch, -1)
        positions = {"pos_idx": indices, "contrast_idx": torch.cat([indices[:, None], drawn], 1)}
        sides = [
            {"x": {"output": functional.normalize(head(side))}, "batch": {"input": positions}}
            for head, side in zip(ours.heads, (student, teacher), strict=True)
        ]
        return theirs(*sides)[0]

    return Case("CRD", VECTOR, our_loss, their_loss)


def cases(batch: int, device: torch.device) -> Iterator[Case]:
    yield Case("KD", LOGITS, losses.KD(4.0), _called(peer.KDLoss(*_ENDS, 4.0, 0.0), 16))
    standardised = _called(peer.LogitStdKDLoss(*_ENDS, 2.0, alpha=0.0), 4)
    yield Case("KD, standardised", LOGITS, losses.KD(2.0, standardize=True), standardised)
    yield Case(
        "DIST", LOGITS, losses.DIST(temperature=4.0), _called(peer.DISTLoss(*_ENDS, tau=4.0))
    )
    yield Case("AT", MAP, losses.AT(), _called(peer.ATLoss(_PAIR)))
    yield Case("RKD", VECTOR, losses.RKD(), _called(peer.RKDLoss("x", "x", 25, 50, "mean")))
    yield Case("PKT", VECTOR, losses.PKT(), _called(peer.PKTLoss(*_ENDS)))
    yield _vid(device)
    yield _review(device)
    yield _crd(batch, device)


def inputs(case: Case, batch: int, device: torch.device) -> tuple[Values, Values, list[Tensor]]:
    """The student's side, the teacher's, and the tensors of the student's."""
    shapes = case.shape if isinstance(case.shape, list) else [case.shape]
    student, teacher = ([torch.randn(batch, *x, device=device) for x in shapes] for _ in range(2))
    leaves = [tensor.requires_grad_() for tensor in student]
    return (student, teacher, leaves) if shapes is case.shape else (student[0], teacher[0], leaves)


def compare(
    case: Case, batch: int, device: torch.device, least_seconds: float = 2.0
) -> list[float]:
    """Median seconds of torchdistill's and of ours, taking turns."""
    student, teacher, leaves = inputs(case, batch, device)

    def timed(loss: Loss) -> float:
        return seconds(lambda: torch.autograd.grad(loss(student, teacher), leaves), device)

    values = [loss(student, teacher).detach() for loss in (case.theirs, case.ours)]
    torch.testing.assert_close(*values, rtol=1e-3, atol=1e-7)
    timed(case.theirs), timed(case.ours)
    times: tuple[list[float], list[float]] = [], []
    while len(times[0]) < 5 or sum(map(sum, times)) < least_seconds:
        for side in (len(times[0]) % 2, 1 - len(times[0]) % 2):
            times[side].append(timed((case.theirs, case.ours)[side]))
    return list(map(statistics.median, times))


def rkd_memory(batch: int, device: torch.device) -> float:
    """The most bytes that tensors hold at once during RKD's forward and backward."""
    student, teacher = torch.randn(2, batch, 2048, device=device)
    student.requires_grad_()
    return peak_bytes(lambda: losses.RKD()(student, teacher).backward(), device)


def table(device: torch.device) -> Iterator[str]:
    yield "| Loss | Batch | torchdistill | distill | Ratio |\n|---|---|---|---|---|"
    for batch in (64, 512):
        for case in cases(batch, device):
            theirs, ours = compare(case, batch, device)
            times = f"{theirs * 1e3:.3f} ms | {ours * 1e3:.3f} ms | {ours / theirs:.2f}"
            yield f"| {case.name} | {batch} | {times} |"
    yield f"\nRKD at batch 512 and width 2048: {rkd_memory(512, device) / 1e6:.0f} MB"
