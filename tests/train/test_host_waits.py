"""How often a step would make the host wait for an accelerator, counted on the CPU."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from distill import Trainer, losses, merge, trees
from distill.callbacks import Callback
from distill.data import Splits
from distill.graph import Thresholds, to_host
from distill.models import BiLSTM, ResNet
from tests.by_hand import close
from tests.train.problems import Sequences, Tagger

READS = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "_unique2"}


def is_on_device(tensor):
    return type(tensor) in (Tensor, nn.Parameter) and hasattr(tensor.untyped_storage(), "placed")


def placed(value):
    tensors = list(value.state_dict().values()) if isinstance(value, nn.Module) else value
    for tensor in trees.tensors_in(tensors):
        if type(tensor) in (Tensor, nn.Parameter):
            tensor.untyped_storage().placed = True
    return value


class Accelerator(TorchDispatchMode):
    """Treats what is `placed`, and all that is computed from it, as on another device."""

    def __init__(self):
        super().__init__()
        self.waits = self.bytes = 0
        self._copying = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if self._copying or not any(map(is_on_device, trees.tensors_in((args, kwargs)))):
            return result
        indices = trees.tensors_in(args[1]) if name in ("index", "index_put_") else []
        self.waits += name in READS or any(x.dtype is torch.bool for x in indices)
        return placed(result)

    def copy_to_host(self, tensor):
        if not is_on_device(tensor):
            return tensor
        self.waits, self.bytes, self._copying = self.waits + 1, self.bytes + tensor.nbytes, True
        on_host, self._copying = tensor.clone(), False
        return on_host


@pytest.fixture
def accelerator(monkeypatch, speedups):
    device, tolist = Accelerator(), Tensor.tolist
    monkeypatch.setattr(Thresholds, "classes", 20)  # so only a language model's head is fused
    monkeypatch.setattr(Tensor, "is_cpu", property(lambda tensor: not is_on_device(tensor)))
    monkeypatch.setattr(Tensor, "cpu", lambda tensor: device.copy_to_host(tensor))
    monkeypatch.setattr(Tensor, "tolist", lambda tensor: tolist(tensor.cpu()))
    with device:
        yield device


class Counting(Callback):
    def __init__(self, accelerator):
        self.accelerator, self.totals = accelerator, {}

    def on_batch(self, state, batch):
        return placed(batch)

    def on_step_end(self, state):
        self.totals.setdefault(state.name, []).append(self.accelerator.waits)


def sentences():
    return [{"input_ids": torch.randint(1, 20, (4 + row % 2,))} for row in range(4)]


def language_model(width):
    return nn.Sequential(nn.Embedding(20, width), nn.Tanh(), nn.Linear(width, 20))


PROBLEMS = {
    "images": lambda: (
        *(ResNet(6, [width, width]) for width in (4, 2)),
        Splits([(torch.randn(3, 8, 8), row) for row in range(4)]),
    ),
    "text": lambda: (
        *(BiLSTM(20, width, width) for width in (4, 2)),
        Splits([sample | {"labels": row % 2} for row, sample in enumerate(sentences())]),
    ),
    "loops": lambda: (Tagger(4), Tagger(3), Splits(Sequences(4, 0))),
}
NO_STORE = {"store": "none", "optimize": ["loops", "heads", "fold", "share"]}


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize(
    ("settings", "most"),
    [(NO_STORE | {"accumulate": 2, "ema": 0.9, "baseline": True}, 0), ({"store_top_k": 2}, 2)],
    ids=["no store", "store"],
)
def test_a_trainers_step_waits_only_for_the_store(tmp_path, accelerator, problem, settings, most):
    (teacher, student, data), counting = PROBLEMS[problem](), Counting(accelerator)
    quiet = {"log_every": 100, "validate_every": 100, "progress": False, "device": "cpu"}
    options = {"epochs": 11, "batch_size": 4, "callbacks": [counting], **quiet, **settings}
    Trainer(placed(teacher), placed(student), data, output_dir=tmp_path, **options).fit()
    for totals in counting.totals.values():
        # The first steps read the teacher's weights, to see that nobody writes to them.
        assert max(after - before for before, after in pairwise(totals[8:])) <= most


def waits_of(accelerator, merged, **inputs):
    before = accelerator.waits
    merged(**placed(inputs)).loss.backward()
    return accelerator.waits - before


def image_models():
    merged = merge(*(placed(ResNet(8, [8, 8, 8])) for _ in range(2)), torch.randn(2, 3, 4, 4))
    merged.add_loss(losses.KD(), "output", "output")
    merged.add_loss(losses.MSE(), "stages.1", "stages.1", balance=True)
    return merged


def test_a_users_step_on_new_inputs_does_not_wait(accelerator):
    merged = image_models()
    waits = [waits_of(accelerator, merged, images=torch.randn(2, 3, 4, 4)) for _ in range(10)]
    assert waits[0] and not any(waits[4:])  # the first few look for repeats


def test_the_store_waits_once_for_a_hit_and_twice_for_a_miss_and_copies_no_weights(accelerator):
    merged, x = image_models().store_teachers(), torch.randn(5, 3, 4, 4)
    waits_of(accelerator, merged, images=x[:2])
    assert waits_of(accelerator, merged, images=x[2:4]) == 2
    assert waits_of(accelerator, merged, images=x[3:]) == 2
    before = accelerator.bytes
    assert waits_of(accelerator, merged, images=x[1:3]) == 1
    assert accelerator.bytes - before < 2000 and merged.stores["teacher_"].hits == 3


def test_a_write_through_data_is_seen_from_the_sums_alone(accelerator):
    teacher, x = placed(ResNet(8)), placed(torch.randn(2, 3, 8, 8))
    merged = merge(teacher, placed(ResNet(8)), x).store_teachers()
    merged.add_loss(losses.MSE(), "output", "output")
    for _ in range(2):
        result = merged(x)
        close(result.loss, (result.output - copy.deepcopy(teacher).eval()(x)).square().mean())
        teacher.stem[0].weight.data[1, 1] += 1


@pytest.mark.parametrize("stores", [False, True])
def test_a_fused_head_waits_twice_and_its_store_once(accelerator, stores):
    ids = torch.randint(20, (2, 5))
    inputs = {"input": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    models = (placed(language_model(width)) for width in (4, 2))
    merged = merge(*models, ids, optimize=["heads", "store"] if stores else ["heads"])
    merged.allow_keywords("attention_mask")
    merged.add_loss(losses.KD(), "output", "output", mask="labels:next")
    merged.add_loss(losses.CrossEntropy(shift=1), target="labels")
    waits = [waits_of(accelerator, merged, **inputs) for _ in range(4)]
    assert waits[-1] == 2 + stores and "computed in chunks" in repr(merged)


def test_a_shared_backbone_waits_once(accelerator):
    backbone = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4)).requires_grad_(False).eval()
    models = (placed(nn.Sequential(backbone, nn.Linear(4, 2))) for _ in range(2))
    merged = merge(*models, torch.randn(2, 3), optimize=["share"])
    merged.add_loss(losses.KD(), "output", "output")
    assert [waits_of(accelerator, merged, input=torch.randn(2, 3)) for _ in range(2)][1] == 1


def test_a_mask_of_floats_is_checked_on_the_device(accelerator):
    student, teacher, mask = placed((torch.randn(2, 3), torch.randn(2, 3), torch.ones(2)))
    losses.MSE()(student, teacher, mask)
    with pytest.raises(RuntimeError, match="A mask holds 1"):
        losses.MSE()(student, teacher, mask - 2)
    assert not accelerator.waits


def test_tensors_of_any_kind_reach_the_host_in_one_copy(accelerator):
    table = torch.randn(3, 5, dtype=torch.float64)
    tensors = [table[0] > 0, table.T, table[1, 1].half(), table[:0], table[:1, 2], table.long()]
    tensors += [table[0, 0].expand(3), table.cfloat().conj()]
    copies = to_host(placed(tensors))
    assert accelerator.waits == 1 and all(x.is_cpu for x in copies)
    close(copies, tensors, rtol=0, atol=0)
