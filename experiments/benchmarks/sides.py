"""One loss, as each peer computes it and as `merge()` does. Each side gets copies of the models."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill import losses, merge
from distill.graph import has_bfloat16
from distill.train.devices.int8 import layers_to_quantise, quantised
from experiments.benchmarks.workloads import MASK, Inputs, Tapped, Workload

TEMPERATURE, SOFT = 4.0, 0.9


@dataclass
class Side:
    """One way to compute the loss, with an optimiser of its own."""

    work: Workload
    loss: Callable[[Inputs, Tensor], Tensor]
    parameters: list[Tensor]
    # With channels last; and in bfloat16, where the hardware has it and nothing loops.
    is_tuned: bool = False
    # Keeps the teacher in int8, if it is, for as long as the side lives.
    contexts: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        self._optimizer = torch.optim.SGD(self.parameters, lr=1e-4, momentum=0.9)
        self._casts = self.is_tuned and not self.work.is_looped and has_bfloat16(self.work.device)

    def step(self, inputs: Inputs, labels: Tensor) -> Tensor:
        if self.is_tuned:
            layout = torch.channels_last
            inputs = {
                name: x.to(memory_format=layout) if x.ndim == 4 else x for name, x in inputs.items()
            }
        self._optimizer.zero_grad()
        with torch.autocast(labels.device.type, torch.bfloat16) if self._casts else nullcontext():
            value = self.loss(inputs, labels)
        value.backward()
        self._optimizer.step()
        return value.detach()


def ours(
    work: Workload,
    example: Inputs,
    *,
    tuned: bool = False,
    live: bool = False,
    int8: bool = False,
    optimize: bool | Sequence[str] = True,
    compile: bool = False,
) -> Side:
    work, contexts = work.copy(), ExitStack()
    if int8:
        contexts.enter_context(quantised(layers_to_quantise(work.teacher, work.student)))
    merged = merge(work.teacher, work.student, example, optimize=optimize, compile=compile)
    if live:
        merged.keep_live()
    logits = "output" if work.logits is None else f"output[{work.logits}]"
    part = "" if work.part is None else f"[{work.part}]"
    merged.add_loss(losses.KD(TEMPERATURE), logits, logits, weight=SOFT)
    merged.add_loss(losses.CrossEntropy(), logits, target="classes", weight=1 - SOFT)
    taps = work.student_module + part, work.teacher_module + part
    hint = merged.add_loss(losses.MSE(), *taps, mask=MASK if work.is_padded else None)
    if hint.adapter is not None:
        hint.adapter.projection.load_state_dict(work.adapter.state_dict())

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        return merged(**inputs, classes=labels).loss

    return Side(work, loss, list(merged.parameters()), is_tuned=tuned, contexts=contexts)


def _trained(work: Workload) -> list[Tensor]:
    return [*work.student.parameters(), *work.adapter.parameters()]


def _logits(work: Workload, output: Tensor | dict[str, Tensor]) -> Tensor:
    return output[work.logits] if work.logits else output


def _hint(work: Workload, student: Tensor, teacher: Tensor, inputs: Inputs) -> Tensor:
    """The MSE behind the adapter, without the padding where the workload masks it."""
    if not work.is_padded:
        return functional.mse_loss(work.adapter(student), teacher)
    errors = functional.mse_loss(work.adapter(student), teacher, reduction="none").mean(-1)
    return errors.masked_fill(inputs[MASK] == 0, 0).sum() / inputs[MASK].sum()


def torchdistill(work: Workload) -> Side:
    from torchdistill.core.forward_hook import ForwardHookManager
    from torchdistill.losses.mid_level import KDLoss

    work = work.copy()
    paths = {work.teacher.eval(): work.teacher_module, work.student: work.student_module}
    managers = {model: ForwardHookManager(work.device) for model in paths}
    for model, path in paths.items():
        managers[model].add_hook(model, path, requires_input=False, accumulates=work.is_looped)
    criterion = KDLoss("logits", "output", "logits", "output", TEMPERATURE, alpha=1 - SOFT)

    def run(model: nn.Module, inputs: Inputs) -> tuple[dict[str, Inputs], Tensor]:
        output = model(**inputs)
        features = managers[model].pop_io_dict()[paths[model]]["output"]
        if work.is_looped:
            features = work.stacked(features)
        return {"logits": {"output": _logits(work, output)}}, features

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        with torch.no_grad():
            teacher_outputs, teacher_features = run(work.teacher, inputs)
        outputs, features = run(work.student, inputs)
        hint = _hint(work, features, teacher_features, inputs)
        return criterion(outputs, teacher_outputs, labels) + hint

    return Side(work, loss, _trained(work))


def modelopt(work: Workload) -> Side:
    """NVIDIA ModelOpt's side. It keeps one output of a layer, so it cannot tap a loop's steps."""
    import modelopt.torch.distill as peer

    work = work.copy()

    class Hint(nn.modules.loss._Loss):
        def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
            return functional.mse_loss(work.adapter(student), teacher)

    head, parameters = "classifier" if work.logits else "head", _trained(work)
    criterion = {
        (head, head): peer.LogitsDistillationLoss(TEMPERATURE, "batchmean"),
        (work.student_module, work.teacher_module): Hint(),
    }
    balancer = peer.StaticLossBalancer([SOFT / 2, 1 / 2])  # its weights must add up to 1
    settings = {"teacher_model": work.teacher, "criterion": criterion, "loss_balancer": balancer}
    model = peer.convert(work.student, mode=[("kd_loss", settings)])

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        task = functional.cross_entropy(_logits(work, model(**inputs)), labels)
        return 2 * model.compute_kd_loss(student_loss=task)

    return Side(work, loss, parameters)


def by_hand(work: Workload, *, compiled: bool = False, floor: bool = False) -> Side:
    """Plain hooks, tuned. At the `floor`, the teacher's first answer serves for every batch."""
    work, answer = work.copy(), []

    def hooked(model: nn.Module, path: str) -> Callable[[Inputs], tuple[Tensor, Tensor]]:
        seen: list[Tapped] = []
        model.to(memory_format=torch.channels_last)
        model.get_submodule(path).register_forward_hook(lambda _, __, output: seen.append(output))

        def run(inputs: Inputs) -> tuple[Tensor, Tensor]:
            seen.clear()
            logits = _logits(work, model(**inputs))
            return logits, work.stacked(seen) if work.is_looped else seen[0]

        return torch.compile(run) if compiled else run

    teacher = hooked(work.teacher.eval(), work.teacher_module)
    student = hooked(work.student, work.student_module)

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        if not (floor and answer):
            with torch.no_grad():
                answer[:] = teacher(inputs)
        (logits, features), (teacher_logits, teacher_features) = student(inputs), answer
        if floor and work.is_padded:
            missing = features.shape[1] - teacher_features.shape[1]
            teacher_features = functional.pad(teacher_features, (0, 0, 0, missing))
        logs = [(x.float() / TEMPERATURE).log_softmax(1) for x in (logits, teacher_logits)]
        soft = functional.kl_div(*logs, reduction="batchmean", log_target=True) * TEMPERATURE**2
        hint = _hint(work, features, teacher_features, inputs)
        return SOFT * soft + (1 - SOFT) * functional.cross_entropy(logits, labels) + hint

    return Side(work, loss, _trained(work), is_tuned=True)
