"""A batch that is run in parts gives the update of the whole batch."""

import copy
import signal
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distill import Trainer, losses, merge
from distill.errors import Interrupted, Unsupported
from tests.by_hand import close
from tests.models import MLP, Net
from tests.train import problems
from tests.train.test_resume import at_step
from tests.train.test_trainer import QUIET, network, points

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
SGD = partial(torch.optim.SGD, lr=0.05)


def fitted(folder, **settings):
    trainer = problems.trainer(folder, optimizer=SGD, **settings)
    trainer.fit()
    return trainer.merged.state_dict()


@pytest.mark.parametrize("accumulate", [3, 8])  # of 8 parts, one is a filler
def test_the_default_recipe_beyond_its_first_ten_measurements(tmp_path, accumulate):
    whole, parts = (
        fitted(tmp_path / str(n), losses="auto", accumulate=n, epochs=7) for n in (1, accumulate)
    )
    assert {int(x) for key, x in parts.items() if key.endswith("balance._extra_state")} == {21}
    close(parts, whole)


@pytest.mark.parametrize("name", ["RKD", "SP", "PKT", "DIST", "PKD", "OFD"])
def test_a_loss_that_compares_samples_gets_the_whole_batch(tmp_path, name):
    def attach(merged):
        variable = "output" if name == "DIST" else "blocks.0"
        merged.add_loss(getattr(losses, name)(), variable, variable, mask="mask", balance=True)

    close(*(fitted(tmp_path / str(n), losses=attach, accumulate=n, epochs=1) for n in (1, 3)))


def test_a_loss_that_keeps_statistics_of_its_batch_is_refused(tmp_path):
    def attach(merged):
        merged.add_loss(losses.CRD(21), "cell", "cell", target="sample_index")

    with pytest.raises(Unsupported, match="'CRD'.*accumulate=1"):
        fitted(tmp_path, losses=attach, accumulate=2)


def test_a_term_on_a_head_that_only_train_mode_has(tmp_path):
    def forward(self, x):
        if self.training:
            self.aux(x)
        return self.body(x)

    def attach(merged):
        merged.add_loss(lambda s, t: (s - t).square().mean(), "aux", "output")

    teacher, data = network(6), points()
    start = Net(forward, body=network(5), aux=nn.Linear(4, 3))
    students = [copy.deepcopy(start) for _ in range(2)]
    for n, student in enumerate(students, 1):
        settings = {"accumulate": n, "max_steps": 2, "optimizer": SGD, **QUIET}
        Trainer(teacher, student, data, attach, output_dir=tmp_path / str(n), **settings).fit()
    assert not torch.equal(students[1].aux.weight, start.aux.weight)
    close(*(student.state_dict() for student in students))


def test_a_resumed_run_of_parts_has_the_same_bits(tmp_path):
    build = partial(problems.trainer, rough=True, losses="auto", accumulate=3, epochs=5)
    build(tmp_path / "whole").fit()
    with at_step(8, partial(signal.raise_signal, signal.SIGTERM)), pytest.raises(Interrupted):
        build(tmp_path / "broken").fit()
    build(tmp_path / "broken").fit(resume=True)
    ends = (load_file(tmp_path / x / "checkpoints/last.safetensors") for x in ("broken", "whole"))
    close(*ends, rtol=0, atol=0)


def own_loop(parts):
    torch.manual_seed(0)
    merged = merge(network(8), network(5), torch.randn(2, 4))
    merged.add_loss(losses.MSE(), "1", "1", balance=True)
    merged.add_loss(losses.RKD(), "0", "0")
    merged.add_loss(losses.KD(), "output", "output")
    optimizer = SGD(merged.parameters())
    for x in torch.randn(21, 7, 4):
        optimizer.zero_grad()
        if parts == 1:
            merged(x).loss.backward()
        else:
            with merged.terms.one_batch(merged, x.chunk(parts)):
                for part in x.chunk(parts):
                    merged(part).share({"MSE": 7, "RKD": 7, "KD": 7}).backward()
        optimizer.step()
    return merged.state_dict()


def test_a_users_own_loop():
    with warnings.catch_warnings(action="error"):
        close(own_loop(3), own_loop(1))


def test_sharing_a_balanced_term_outside_one_batch_warns():
    x = torch.randn(4, 4)
    merged = merge(network(8), network(5), x)
    merged.add_loss(losses.MSE(), "1", "1", balance=True)
    with pytest.warns(UserWarning, match="'MSE'.*one_batch"):
        merged(x).share({"MSE": 8})


def test_a_rehearsal_leaves_no_trace():
    def forward(self, x):
        self.calls += 1
        return self.body(x)

    x, student = torch.randn(8, 4), Net(forward, body=MLP(), calls=0)
    merged, by_hand = merge(MLP(), student, x), copy.deepcopy(student)
    merged.add_loss(losses.MSE(), "output", "output", balance=True)
    torch.manual_seed(1)
    with merged.terms.one_batch(merged, x.chunk(2)):
        outputs = [merged(part).output for part in x.chunk(2)]
    torch.manual_seed(1)
    close(outputs, [by_hand(part) for part in x.chunk(2)])
    close(student.state_dict(), by_hand.state_dict())
    assert student.calls == 2
