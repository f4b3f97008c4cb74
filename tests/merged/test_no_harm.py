"""Merging leaves users' objects as they were: their weights' memory, and their other threads."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import Trainer, losses, merge
from distill.data import Splits
from distill.errors import ReplayMismatch, Unsupported
from distill.graph import private
from distill.graph.speedups import checksums
from distill.models import ResNet, RowRNN
from tests.by_hand import close, is_copied
from tests.models import Net

pytestmark = pytest.mark.usefixtures("speedups")


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def with_kd(teacher, student, x, **options):
    merged = merge(teacher, student, x, **options)
    merged.add_loss(losses.KD(1.0), "output", "output")
    return merged


def kd(ours, theirs):
    logs = ours.log_softmax(-1), theirs.detach().log_softmax(-1)
    return functional.kl_div(*logs, log_target=True, reduction="batchmean")


def test_a_folded_and_stored_teacher_keeps_its_memory_as_it_was():
    teacher, x = ResNet(8), torch.randn(2, 3, 8, 8)
    addresses = [weight.data_ptr() for weight in teacher.parameters()]
    merged = with_kd(teacher, ResNet(8), x).store_teachers()
    merged(x), merged(x)
    assert addresses == [weight.data_ptr() for weight in teacher.parameters()]
    for weight in teacher.parameters():  # as offloading does
        kept, storage = weight.detach().clone(), weight.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        storage.resize_(size)
        weight.data.copy_(kept)
    merged(x)
    assert merged.stores["teacher_"].hits == 4


@pytest.mark.parametrize("size", [3, 1024, 5000])
def test_the_sums_for_an_accelerator_show_any_one_change_and_a_swap(size):
    weight = torch.randn(size)
    before = checksums.summary(weight.view(torch.uint8))
    for place in (0, size // 2, size - 1):
        nudged = weight.clone()
        nudged[place] = nudged[place].nextafter(torch.tensor(9.0))
        assert not torch.equal(checksums.summary(nudged.view(torch.uint8)), before)
    for other in (weight.roll(1), -weight, weight.flip(0)):
        assert not torch.equal(checksums.summary(other.view(torch.uint8)), before)
    assert torch.equal(checksums.summary(weight.clone().view(torch.uint8)), before)


def train(tmp_path, teacher, after_step):
    pytest.importorskip("tensorboard")

    def optimizer(groups):
        made, steps = torch.optim.SGD(groups, 0.01), []
        made.register_step_post_hook(lambda *_: steps.append(0) or after_step(len(steps)))
        return made

    torch.manual_seed(0)
    student, data = nn.Linear(4, 3), Splits([(x,) for x in torch.randn(8, 4)])
    options = {"epochs": 20, "batch_size": 4, "validate_every": 20, "progress": False}
    return student, partial(
        Trainer, teacher, student, data, output_dir=tmp_path, optimizer=optimizer, **options
    )


def test_a_trainer_reads_its_teachers_weights_rarely(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(checksums, "_memory", lambda x, f=checksums._memory: read.append(x) or f(x))
    teacher = nn.Linear(4, 3)
    train(tmp_path, teacher, lambda _: None)[1](store=str(tmp_path.parent / "rarely")).fit()
    assert 0 < sum(x is teacher.weight for x in read) <= 10


@pytest.mark.parametrize(("first_step", "through_data"), [(1, True), (30, False), (30, True)])
def test_a_trainer_follows_a_teacher_that_is_changed_or_stops(tmp_path, first_step, through_data):
    def run(folder, **options):
        torch.manual_seed(0)
        teacher = nn.Linear(4, 3)

        def change(step):
            if step >= first_step:
                (teacher.weight.data if through_data else teacher.weight.detach()).mul_(0.9)

        student, make = train(tmp_path / folder, teacher, change)
        make(**options).fit()
        return student.state_dict()

    stored = partial(run, "stored", store=str(tmp_path / "file"))
    if through_data and first_step > 1:
        with pytest.raises(ReplayMismatch, match="changed through `.data`"):
            stored()
    else:
        close(stored(), run("plain", optimize=False))


def test_merging_undoes_its_own_changes_and_not_another_threads():
    def forward(self, x):
        self.mine.append(1)
        self.steps += 1
        ready.set()
        assert done.wait(10)
        return x

    def meanwhile():
        assert ready.wait(10)
        student.theirs.append(1)
        student.note = "new"
        done.set()

    ready, done = threading.Event(), threading.Event()
    student = Net(forward, mine=[], theirs=[], steps=0, note="old")
    thread = threading.Thread(target=meanwhile)
    thread.start()
    merge(nn.Identity(), student, torch.ones(2))
    thread.join()
    assert (student.mine, student.steps, student.theirs, student.note) == ([], 0, [1], "new")


class Interrupted(nn.Module):
    """Lets another thread do something in the middle of its next run."""

    waiting = None

    def forward(self, x):
        job, Interrupted.waiting = Interrupted.waiting, None
        if job is not None:
            Interrupted.result = in_another_thread(job)
        return x


@pytest.mark.parametrize("role", ["teacher", "student"])
def test_another_thread_gets_plain_results_and_leaves_the_step_alone(role):
    def model(interrupts):
        middle = Interrupted() if interrupts else nn.Identity()
        return nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 4), nn.Linear(4, 5)).eval()

    teacher, student, x, other = (
        model(role == "teacher"),
        model(role == "student"),
        *torch.randn(2, 3, 4),
    )
    merged, used = (
        with_kd(teacher, student, x).keep_live(),
        teacher if role == "teacher" else student,
    )
    merged.add_loss(losses.MSE(), "0", "0")
    expected = kd(student(x), teacher(x)) + functional.mse_loss(student[0](x), teacher[0](x))
    Interrupted.waiting = lambda: (used(other), copy.deepcopy(used))
    close(merged(x).loss, expected)
    output, twin = Interrupted.result
    assert type(output) is torch.Tensor
    close(output, used(other))
    twin[3].weight.data.zero_()
    close(twin(other), twin[3].bias.expand(3, 5))


def test_two_threads_share_a_teacher_that_is_left_in_train_mode():
    def forward(self, x):
        if armed:
            barrier.wait(10)
            if threading.current_thread() is not threading.main_thread():
                assert finished.wait(10)
        return self.drop(x)

    armed, barrier, finished = False, threading.Barrier(2), threading.Event()
    teacher, x = Net(forward, drop=nn.Dropout()), torch.ones(2, 50)
    first, second = (merge(teacher, nn.Identity(), x).keep_live() for _ in range(2))
    armed = True
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(
            lambda: threading.Event().wait(0.05) or second.fetch("teacher_output", x)
        )
        first.fetch("teacher_output", x)
        finished.set()
        close(later.result()["teacher_output"], x)
    assert teacher.training and teacher.drop.training


def test_a_variable_in_one_of_the_models_own_threads_is_refused():
    teacher = Net(lambda self, x: in_another_thread(lambda: self.layer(x)), layer=nn.Linear(4, 4))
    x = torch.randn(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    close(merged.fetch("teacher_output", x)["teacher_output"], teacher(x).detach())
    with pytest.raises(Unsupported, match="starts threads"):
        merged.fetch("teacher_layer", x)


def block(self, x):
    return self.layer(x).tanh()


def reusing(self, x):
    return self.relu(self.blocks(self.relu(x))) + x


def branching(self, x):
    h = reusing(self, x)
    return torch.cond(h.sum() > 0, self.blocks[1], lambda y: -y, (h,))


@pytest.mark.parametrize("branches", [False, True])
def test_a_compiled_program_equals_the_plain_one_at_any_batch_size(branches):
    def model():
        blocks = nn.Sequential(*(Net(block, layer=nn.Linear(4, 4)) for _ in range(2)))
        return Net(branching if branches else reusing, blocks=blocks, relu=nn.ReLU())

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    merged, graphs = with_kd(model(), model(), torch.randn(4, 4)), []
    for name in ("relu@1", "blocks.0"):
        merged.add_loss(losses.MSE(), name, name)
    compiled, weight = torch.compile(merged, backend=backend), merged.student.blocks[0].layer.weight
    try:
        for size in (4, 3, 1, 7, 3):
            x = torch.randn(size, 4)
            results = compiled(x), merged(x)
            close(*(result.terms for result in results))
            close(*(torch.autograd.grad(result.loss, weight) for result in results))
    finally:
        torch.compiler.reset()
    assert len(results[0].terms) == 3 and bool(graphs) != branches


PRIVATE_PIECES = [
    "torch._higher_order_ops.cond:",
    "torch.utils._pytree:",
    "torch._subclasses.fake_tensor:FakeTensor",
    "torch._subclasses.fake_tensor:FakeTensorMode",
    "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "torch:Tensor._make_wrapper_subclass",
    "torch._C:DisableTorchFunctionSubclass",
    "torch._C._functorch:is_functorch_wrapped_tensor",
    "torch.fx.node:_get_qualified_name",
    "torch:_safe_softmax",
]


@pytest.mark.parametrize("missing", PRIVATE_PIECES)
def test_without_a_private_piece_of_pytorch_only_its_own_feature_is_lost(missing, monkeypatch):
    assert private.find(missing) is not None
    monkeypatch.setattr(private, "find", lambda x, f=private.find: None if x == missing else f(x))
    teacher, student, x = RowRNN([], [8]).eval(), RowRNN([], [4]).eval(), torch.rand(3, 1, 8, 8)
    merged = with_kd(teacher, student, x[:2])
    for batch in (x[:2], x, x / 2, x / 3, x):
        close(merged(batch).loss, kd(student(batch), teacher(batch)))
    assert is_copied(merged) or "Fake" in missing


def test_cond_is_patched_only_for_a_model_that_has_one():
    home = private.find("torch._higher_order_ops.cond:")
    check, seen = home.validate_subgraph_args_types, []
    student = nn.Linear(2, 2)
    student.register_forward_hook(lambda *_: seen.append(getattr(home, check.__name__)))
    merge(nn.Identity(), student, torch.ones(2))
    assert seen == [check]


def test_only_one_module_reaches_for_pytorchs_private_functions():
    package = Path(private.__file__).parents[1]
    pattern = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]")
    users = [x.name for x in package.rglob("*.py") if pattern.search(x.read_text())]
    assert users == ["private.py"]
