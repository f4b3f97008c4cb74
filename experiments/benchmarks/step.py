"""One training step: `merge()` beside torchdistill's hooks."""

import copy
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchdistill.core.forward_hook import ForwardHookManager
from torchdistill.losses.mid_level import KDLoss

from distill import losses, merge
from experiments.benchmarks.workloads import Workload

Step = Callable[[dict[str, Tensor], Tensor], Tensor]


def _training(loss: Step, parameters: Any) -> Step:
    optimizer = torch.optim.SGD(parameters, lr=1e-4, momentum=0.9)

    def step(inputs: dict[str, Tensor], labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        value = loss(inputs, labels)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def _merged(work: Workload, example: dict[str, Tensor]) -> tuple[Step, nn.Module]:
    merged = merge(work.teacher, work.student, example)
    logits = "output" if work.logits is None else f"output[{work.logits}]"
    part = "" if work.part is None else f"[{work.part}]"
    merged.add_loss(losses.KD(4.0), logits, logits, weight=0.9)
    merged.add_loss(losses.CrossEntropy(), logits, target="classes", weight=0.1)
    hint = merged.add_loss(losses.MSE(), work.student_module + part, work.teacher_module + part)
    step = _training(lambda inputs, y: merged(**inputs, classes=y).loss, merged.parameters())
    if hint.adapter is None:
        return step, nn.Identity()
    projection = hint.adapter.projection
    layer = nn.Linear(projection.in_features, projection.out_features).to(projection.weight.device)
    layer.load_state_dict(projection.state_dict())
    return step, layer


def _hooked(work: Workload, adapter: nn.Module, device: torch.device) -> Step:
    sides = (work.teacher.eval(), work.teacher_module), (work.student, work.student_module)
    managers = {model: ForwardHookManager(device) for model, _ in sides}
    for model, path in sides:
        managers[model].add_hook(model, path, requires_input=False, accumulates=work.looped)
    criterion = KDLoss("logits", "output", "logits", "output", temperature=4.0, alpha=0.1)

    def run(model: nn.Module, path: str, inputs: dict[str, Tensor]) -> tuple[Any, Tensor]:
        output = model(**inputs)
        tapped = managers[model].pop_io_dict()[path]["output"]
        if work.looped:
            tapped = torch.stack([step[work.part] for step in tapped], 1)
        return {"logits": {"output": output[work.logits] if work.logits else output}}, tapped

    def loss(inputs: dict[str, Tensor], labels: Tensor) -> Tensor:
        with torch.no_grad():
            theirs, wanted = run(*sides[0], inputs)
        ours, tapped = run(*sides[1], inputs)
        return criterion(ours, theirs, labels) + functional.mse_loss(adapter(tapped), wanted)

    return _training(loss, [*work.student.parameters(), *adapter.parameters()])


def compare(work: Workload, varying: bool, rounds: int, device: torch.device) -> list[float]:
    """Mean seconds for a step of torchdistill's and of ours, taking turns on the same batches.

    Only the first step is left out, so the cost of recording new lengths is counted.
    """

    def batch(length: int) -> tuple[dict[str, Tensor], Tensor]:
        inputs, labels = work.batch(length)
        return {name: x.to(device) for name, x in inputs.items()}, labels.to(device)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    work.teacher.to(device), work.student.to(device)
    theirs, example = copy.deepcopy(work), batch(work.length)
    ours, adapter = _merged(work, example[0])
    sides = [_hooked(theirs, adapter, device), ours]
    first = []
    for step in sides:
        torch.manual_seed(0)
        first.append(step(*example))
    torch.testing.assert_close(*first, rtol=1e-3, atol=1e-4)

    lengths = itertools.cycle(work.lengths if varying else [work.length])
    totals = [0.0, 0.0]
    for turn in range(rounds):
        batches = [batch(length) for length in itertools.islice(lengths, work.repeats)]
        for side in (turn % 2, 1 - turn % 2):
            start = now()
            for inputs, labels in batches:
                sides[side](inputs, labels)
            totals[side] += now() - start
    return [total / rounds / work.repeats for total in totals]
