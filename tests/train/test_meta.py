"""The device paths without a GPU. A meta tensor has no values, and mixes with no CPU tensor."""

import pytest
import torch

from distill.data import Splits
from distill.data.batches import Batches, Division
from distill.models import BiLSTM, ResNet, ViT
from distill.train.devices.hardware import Hardware
from distill.train.devices.ranks import Ranks
from distill.train.optimisation import Average, Makers, Optimisation
from distill.train.programs import Distilled
from distill.train.settings import TrainerSettings
from distill.train.stepping import Stepper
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
    program = Distilled(teacher, student, batches.examples()[0], batches.padded, {})
    program.merged.add_default_losses("labels", task="classes")
    hardware = Hardware(torch.device("meta"), None)
    program.to(hardware.device)
    scaler, makers = torch.amp.GradScaler("cpu", enabled=False), Makers(torch.optim.SGD, None)
    optimisation = Optimisation(program.trained, makers, TrainerSettings(), scaler, 2, 1)
    stepper, average = Stepper(program, hardware, Ranks(), False), Average(program.trained, 0.9)
    for step, parts in enumerate(batches.training(0, 2), 1):
        stepper.backward(step, parts, scaler)
        assert all(parameter.grad.is_meta for parameter in program.parameters())
        optimisation.update(step)
        average.update(step)


@pytest.mark.parametrize("name", CASES)
def test_a_loss_stays_on_its_inputs_device(name):
    student, teacher = torch.randn(2, 4, 5, 6, device="meta")
    arguments, more = CASES[name].arguments(student.requires_grad_(), teacher)
    for mask in (None, torch.ones(4, 5, dtype=torch.long))[: 1 if name in READ_THE_MASK else 2]:
        value = CASES[name].make()(*arguments, mask=mask, **more)
        assert value.is_meta and torch.autograd.grad(value, student, retain_graph=True)[0].is_meta
