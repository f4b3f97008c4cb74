"""The device paths without a GPU. A meta tensor has no values, and mixes with no CPU tensor."""

import pytest
import torch

from distill.callbacks import EMA, TrainState
from distill.data import Splits
from distill.data.batches import Batches, Division, Part
from distill.models import BiLSTM, ResNet, ViT
from distill.tasks import Classification
from distill.train.devices.hardware import Hardware
from distill.train.devices.ranks import Ranks
from distill.train.objective import Objective
from distill.train.optimisation import Optimisation
from distill.train.settings import TrainerSettings
from distill.train.step import Stepper
from tests.losses.definitions import CASES
from tests.train.test_trainer import sentences

# Under a mask, these pick out the samples that count.
READ_THE_MASK = ("DIST", "RKD", "PKT", "SP", "CRD", "ReviewKD")
PROBLEMS = {
    "images": lambda: (ResNet(6, [4, 4]), ViT(8, 1, 2, 8), [(torch.randn(3, 8, 8), 1)] * 8),
    "text": lambda: (BiLSTM(20, 4, 6), BiLSTM(20, 3, 2), sentences(8)),
}


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_reads_no_value_and_leaves_nothing_on_the_host(problem, accumulate):
    teacher, student, samples = PROBLEMS[problem]()
    batches = Batches(Splits(samples), Division(8, accumulate))
    task, example = Classification(), batches.examples()[0]
    objective = Objective.distilling({"": teacher}, student, task, example, batches.padded)
    objective.merged.add_default_losses("labels", task=task)
    hardware = Hardware(torch.device("meta"), None)
    objective.to(hardware.device)
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    optimisation = Optimisation(
        objective.merged, torch.optim.SGD, None, TrainerSettings(), scaler, steps=2, epoch_steps=1
    )
    stepper, average = Stepper(objective, hardware, Ranks(), False), EMA(0.9)
    state = TrainState("student", objective.merged, task, example, objective.fetch)
    average.on_train_start(state)
    for state.step, parts in enumerate(batches.training(0, 2), 1):
        stepper.backward(state.step, [Part(hardware.moved(x), n) for x, n in parts], scaler)
        assert all(parameter.grad.is_meta for parameter in objective.parameters())
        optimisation.update(state.step)
        average.on_step_end(state)


@pytest.mark.parametrize("name", CASES)
def test_a_loss_stays_on_its_inputs_device(name):
    student, teacher = torch.randn(2, 4, 5, 6, device="meta")
    arguments, more = CASES[name].arguments(student.requires_grad_(), teacher)
    for mask in (None, torch.ones(4, 5, dtype=torch.long))[: 1 if name in READ_THE_MASK else 2]:
        value = CASES[name].make()(*arguments, mask=mask, **more)
        assert value.is_meta and torch.autograd.grad(value, student, retain_graph=True)[0].is_meta
