"""One loss, as each peer computes it and as `merge()` does. Each side gets its own models."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill import Merged, losses, merge
from distill.graph import has_bfloat16
from experiments.benchmarks.workloads import Workload

Inputs = dict[str, Tensor]
TEMPERATURE, SOFT = 4.0, 0.9


@dataclass
class Side:
    loss: Callable[[Inputs, Tensor], Tensor]
    parameters: list[Tensor]
    # With channels last; and in bfloat16, where the hardware has it and nothing loops.
    tuned: bool = False
    looped: bool = False
    merged: Merged | None = None

    def __post_init__(self) -> None:
        self._optimizer = torch.optim.SGD(self.parameters, lr=1e-4, momentum=0.9)

    def step(self, inputs: Inputs, labels: Tensor) -> Tensor:
        lowers = self.tuned and not self.looped and has_bfloat16(labels.device)
        if self.tuned:
            layout = torch.channels_last
            inputs = {
                k: x.to(memory_format=layout) if x.ndim == 4 else x for k, x in inputs.items()
            }
        self._optimizer.zero_grad()
        with torch.autocast(labels.device.type, torch.bfloat16) if lowers else nullcontext():
            value = self.loss(inputs, labels)
        value.backward()
        self._optimizer.step()
        return value.detach()


def ours(work: Workload, example: Inputs, tuned: bool = False, **options: Any) -> Side:
    work = copy.deepcopy(work)
    merged = merge(work.teacher, work.student, example, **options)
    logits = "output" if work.logits is None else f"output[{work.logits}]"
    part = "" if work.part is None else f"[{work.part}]"
    merged.add_loss(losses.KD(TEMPERATURE), logits, logits, weight=SOFT)
    merged.add_loss(losses.CrossEntropy(), logits, target="classes", weight=1 - SOFT)
    hint = merged.add_loss(losses.MSE(), work.student_module + part, work.teacher_module + part)
    if hint.adapter is not None:
        hint.adapter.projection.load_state_dict(work.adapter.state_dict())

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        return merged(**inputs, classes=labels).loss

    return Side(loss, list(merged.parameters()), tuned, work.looped, merged)


def _trained(work: Workload) -> list[Tensor]:
    return [*work.student.parameters(), *work.adapter.parameters()]


def _logits(work: Workload, output: Any) -> Tensor:
    return output[work.logits] if work.logits else output


def torchdistill(work: Workload, device: torch.device) -> Side:
    from torchdistill.core.forward_hook import ForwardHookManager
    from torchdistill.losses.mid_level import KDLoss

    work = copy.deepcopy(work)
    sides = (work.teacher.eval(), work.teacher_module), (work.student, work.student_module)
    managers = {model: ForwardHookManager(device) for model, _ in sides}
    for model, path in sides:
        managers[model].add_hook(model, path, requires_input=False, accumulates=work.looped)
    criterion = KDLoss("logits", "output", "logits", "output", TEMPERATURE, alpha=1 - SOFT)

    def run(model: nn.Module, path: str, inputs: Inputs) -> tuple[Any, Tensor]:
        output = model(**inputs)
        tapped = managers[model].pop_io_dict()[path]["output"]
        if work.looped:
            tapped = work.stacked(tapped)
        return {"logits": {"output": _logits(work, output)}}, tapped

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        with torch.no_grad():
            theirs, wanted = run(*sides[0], inputs)
        own, tapped = run(*sides[1], inputs)
        return criterion(own, theirs, labels) + functional.mse_loss(work.adapter(tapped), wanted)

    return Side(loss, _trained(work))


def modelopt(work: Workload) -> Side:
    """It keeps one output of each layer, so it cannot distil a loop's steps."""
    import modelopt.torch.distill as theirs

    work = copy.deepcopy(work)

    class Hint(nn.modules.loss._Loss):
        def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
            return functional.mse_loss(work.adapter(student), teacher)

    head, parameters = "classifier" if work.logits else "head", _trained(work)
    criterion = {
        (head, head): theirs.LogitsDistillationLoss(TEMPERATURE, "batchmean"),
        (work.student_module, work.teacher_module): Hint(),
    }
    balancer = theirs.StaticLossBalancer([SOFT / 2, 1 / 2])  # its weights must add up to 1
    settings = {"teacher_model": work.teacher, "criterion": criterion, "loss_balancer": balancer}
    model = theirs.convert(work.student, mode=[("kd_loss", settings)])

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        task = functional.cross_entropy(_logits(work, model(**inputs)), labels)
        return 2 * model.compute_kd_loss(student_loss=task)

    return Side(loss, parameters)


def by_hand(work: Workload, compiled: bool, floor: bool = False) -> Side:
    """Plain hooks, tuned. At the `floor`, the teacher's first answer serves for every batch."""
    work, kept = copy.deepcopy(work), []

    def tapped(model: nn.Module, path: str) -> Callable[[Inputs], tuple[Tensor, Tensor]]:
        seen: list[Any] = []
        model.to(memory_format=torch.channels_last)
        model.get_submodule(path).register_forward_hook(lambda _, __, output: seen.append(output))

        def run(inputs: Inputs) -> tuple[Tensor, Tensor]:
            seen.clear()
            logits = _logits(work, model(**inputs))
            return logits, work.stacked(seen) if work.looped else seen[0]

        return torch.compile(run) if compiled else run

    teacher = tapped(work.teacher.eval(), work.teacher_module)
    student = tapped(work.student, work.student_module)

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        if not (floor and kept):
            with torch.no_grad():
                kept[:] = teacher(inputs)
        logits, features = student(inputs)
        logs = [(x.float() / TEMPERATURE).log_softmax(1) for x in (logits, kept[0])]
        soft = functional.kl_div(*logs, reduction="batchmean", log_target=True) * TEMPERATURE**2
        hint = functional.mse_loss(work.adapter(features), kept[1])
        return SOFT * soft + (1 - SOFT) * functional.cross_entropy(logits, labels) + hint

    return Side(loss, _trained(work), True, work.looped)
