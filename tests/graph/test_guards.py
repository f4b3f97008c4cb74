"""A teacher is copied only where all that its Python can read is guarded. No write is skipped."""

import collections
import contextvars
import enum
import functools
import pathlib
import random
import sys
import threading
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import merge
from tests.by_hand import Operations, close, is_copied, teacher_block
from tests.models import Net


def taught(merged, x, name="teacher_output"):
    return merged.fetch(name, x)[name]


def scaled_by(read, holder):
    return Net(lambda self, x: x * self.read(self.holder), read=read, holder=holder)


class Box:
    def __init__(self, gain=1.0):
        self.gain = gain

    def get(self, factor=1.0):
        return self.gain * factor


def deep():
    root = leaf = Box()
    for _ in range(3000):
        root = SimpleNamespace(inner=root)

    def read(node):
        while not isinstance(node, Box):
            node = node.inner
        return node.gain

    return read, root, lambda: setattr(leaf, "gain", 2.0)


def attribute_of(make):
    def case():
        holder = make()
        holder.gain = 1.0
        return lambda x: x.gain, holder, lambda: setattr(holder, "gain", 2.0)

    case.__name__ = f"attribute_of_{type(make()).__name__}"
    return case


def renamed_key():
    table = {"a": 1.0}
    return lambda x: x.get("a", 2.0), table, lambda: table.update(b=table.pop("a"))


def reordered():
    table = collections.OrderedDict(a=1.0, b=2.0)
    return lambda x: next(iter(x.values())), table, lambda: table.move_to_end("a")


def key_of_a_dict():
    box = Box()
    return lambda x: next(iter(x)).gain, {box: 0}, lambda: setattr(box, "gain", 2.0)


def cached_result():
    settings = functools.lru_cache(Box)
    return lambda x: x().gain, settings, lambda: setattr(settings(), "gain", 2.0)


def cleared_cache():
    gains = iter([1.0, 2.0])
    settings = functools.cache(lambda: Box(next(gains)))
    settings()
    return lambda x: x().gain, settings, lambda: settings.cache_clear() or settings()


def weak_reference():
    box = Box()
    return lambda x: x().gain, weakref.ref(box), lambda: setattr(box, "gain", 2.0)


def read_only_views():
    table, array = {"gain": 1.0}, np.ones(1)
    view = array[:]
    view.flags.writeable = False
    holder = types.MappingProxyType(table), view
    return lambda x: x[0]["gain"] * float(x[1][0]), holder, lambda: array.fill(2)


def context_variable():
    variable = contextvars.ContextVar("gain")
    return lambda x: x.get(1.0), variable, lambda: variable.set(2.0)


def computed_name():
    module = types.ModuleType("settings")
    module.gain_1 = 1.0
    return lambda x: getattr(x, f"gain_{1}".lower()), module, lambda: setattr(module, "gain_1", 2.0)


def imported_in_the_function():
    module = sys.modules["distill_test_settings"] = types.ModuleType("distill_test_settings")
    module.gain = 1.0

    def read(_):
        from distill_test_settings import gain

        return gain

    return read, None, lambda: setattr(module, "gain", 2.0)


def defaults():
    def read(_, gain=1.0):
        return gain

    return read, None, lambda: setattr(read, "__defaults__", (2.0,))


def swapped_code():
    def read(_):
        return 1.0

    return read, None, lambda: setattr(read, "__code__", (lambda _: 2.0).__code__)


def overridden_later():
    child = type("Child", (Box,), {})
    return lambda x: x.get(), child(), lambda: setattr(child, "get", lambda _: 2.0)


def special_method():
    kind = type("Table", (), {"__getitem__": lambda self, key: 1.0})
    return lambda x: x[0], kind(), lambda: setattr(kind, "__getitem__", lambda self, key: 2.0)


def another_class():
    box, other = Box(), type("Other", (Box,), {"get": lambda self: 2.0})
    return lambda x: x.get(), box, lambda: setattr(box, "__class__", other)


def shadowed_builtin():
    scope = {}
    exec("def read(_): return abs(-1.0)", scope)
    return scope["read"], None, lambda: scope.update(abs=lambda _: 2.0)


def a_log_that_is_also_read():
    log = []

    def read(same_log):
        if False:
            log.append(1)
        return 1.0 + len(same_log)

    return read, log, lambda: log.append(1)


GUARDED = [deep, renamed_key, reordered, key_of_a_dict, cached_result, cleared_cache]
GUARDED += [weak_reference, read_only_views, context_variable, computed_name, defaults]
GUARDED += [imported_in_the_function, swapped_code, overridden_later, special_method]
GUARDED += [another_class, shadowed_builtin, a_log_that_is_also_read]
GUARDED += [
    attribute_of(make)
    for make in (
        type("Items", (list,), {}),
        type("Text", (str,), {}),
        type("Number", (float,), {}),
        threading.local,
        lambda: enum.Enum("Kind", "a").a,
        lambda: torch.ones(1),
        lambda: functools.partial(abs),
    )
]


@pytest.mark.parametrize("case", GUARDED)
def test_a_change_is_seen_and_the_teacher_stays_copied(case):
    read, holder, change = case()
    teacher, x = scaled_by(read, holder), torch.randn(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    close(taught(merged, x), x)
    change()
    close(taught(merged, x), x * 2)
    assert is_copied(merged), teacher_block(merged).why


@pytest.mark.parametrize(
    ("owner", "name"), [(functional, "linear"), (torch, "tanh"), (torch.Tensor, "cos")]
)
def test_a_function_of_pytorchs_that_is_patched_later(owner, name, monkeypatch):
    teacher = Net(lambda self, x: torch.tanh(self.layer(x)).cos(), layer=nn.Linear(4, 4))
    x, original = torch.randn(2, 4), getattr(owner, name)
    merged = merge(teacher, nn.Identity(), x)
    monkeypatch.setattr(owner, name, lambda *args: original(*args) * 2)
    close(taught(merged, x), teacher(x).detach())


def test_a_setting_of_pytorchs_is_guarded(monkeypatch):
    teacher, x = Net(lambda self, x: x * (1 + torch.backends.cudnn.benchmark)), torch.ones(2)
    merged = merge(teacher, nn.Identity(), x)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    close(taught(merged, x), x * 2)
    assert is_copied(merged)


def test_a_file_read_through_the_standard_library_makes_the_teacher_live(tmp_path):
    (tmp_path / "gain").write_text("1")
    teacher, x = (
        scaled_by(lambda x: float(pathlib.Path(x).read_text()), str(tmp_path / "gain")),
        torch.ones(2),
    )
    merged = merge(teacher, nn.Identity(), x)
    (tmp_path / "gain").write_text("2")
    close(taught(merged, x), x * 2)


def test_what_no_code_names_does_not_make_a_teacher_live():
    teacher, x = Net(lambda self, x: x + 1, notes=iter(()), history=[]), torch.ones(2)
    merged = merge(teacher, nn.Identity(), x)
    for _ in range(12):
        teacher.history.append(0)
        taught(merged, x)
    assert is_copied(merged)


def test_an_attribute_of_an_input_reaches_the_teacher():
    teacher, x = Net(lambda self, x: x * getattr(x, "gain", 1)), torch.ones(2)
    merged = merge(teacher, nn.Identity(), x)
    x.gain = 2
    close(taught(merged, x), torch.full((2,), 2.0))


def write_through(buffer):
    buffer.add_(1)


def augment(self):
    peak = self.peak
    peak += 1


def assign_item(self):
    self.seen[0] = 1


WRITES = {
    "buffer": lambda self: self.peak.add_(1),
    "buffer in a helper": lambda self: write_through(self.peak),
    "augmented": augment,
    "out": lambda self: torch.ones((), out=self.peak),
    "weights": lambda self: next(self.parameters()).mul_(2),
    "attribute": lambda self: setattr(self, "count", 1),
    "list": lambda self: self.seen.append(1),
    "item": assign_item,
    "statistics": lambda self: self.norm.train()(torch.ones(2, 4)),
    "torch's generator": lambda self: torch.rand(()),
    "dropout": lambda self: functional.dropout(torch.ones(3)),
    "Python's generator": lambda self: random.random(),
}


def late_branch(self, x):
    y = self.last(self.first(x))
    if x.sum() > 100:
        self.write(self)
    return y


def late_writer(write):
    torch.manual_seed(0)
    layers = {"first": nn.Linear(4, 4), "last": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    teacher = Net(late_branch, write=write, count=0, seen=[0], **layers)
    teacher.register_buffer("peak", torch.zeros(()))
    return teacher


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_after_the_last_needed_value_is_never_skipped(write, live):
    teacher, twin, x = late_writer(WRITES[write]), late_writer(WRITES[write]), torch.ones(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    merged = merged.keep_live() if live else merged
    taught(merged, x, "teacher_first")
    states = []
    for model, call in (
        (teacher, lambda x: taught(merged, x, "teacher_first")),
        (twin, twin.eval()),
    ):
        random.seed(0), torch.manual_seed(0)
        with torch.no_grad():
            call(x * 100)
        states.append(
            (model.state_dict(), model.count, model.seen, random.random(), torch.rand(()))
        )
    close(*states)


@pytest.mark.parametrize("live", [False, True])
def test_a_harmless_rest_is_skipped_until_it_is_given_code_that_writes(live):
    teacher, x = late_writer(lambda self: None), torch.ones(2, 4)
    merged = merge(teacher, nn.Identity(), x)
    merged = merged.keep_live() if live else merged
    with Operations() as ran:
        taught(merged, x * 100, "teacher_first")
    assert ran.names.count("linear") == 1 and "sum" not in ran.names
    teacher.write = WRITES["buffer"]
    taught(merged, x * 100, "teacher_first")
    assert teacher.peak == 1


def test_an_extensions_op_always_runs():
    calls = []

    @torch.library.custom_op("distill_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * len(calls)

    op = torch.ops.distill_test.counted
    teacher, x = Net(lambda self, x: op(self.first(x)), first=nn.Linear(4, 4)), torch.ones(2, 4)
    merged = merge(teacher, nn.Identity(), x).store_teachers()
    merged.add_loss(lambda ours, theirs: theirs.sum(), "output", "first")
    before = len(calls)
    merged(x), merged(x), merged(x)
    assert len(calls) == before + 3
