"""The teacher's store against the teacher. Pitfall 21."""

import copy
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from distill import losses, merge
from distill.errors import InputError
from distill.models import BiLSTM, ResNet
from tests.by_hand import close
from tests.pruning.by_hand import Wired
from tests.pruning.test_sequences import TEXT_MODELS

SCALE = 1.0


def stored(teacher, x, *args, **options):
    """A student that gives zeros, so that a sum of products with it shows the teacher's values."""
    merged = merge(teacher, nn.Identity(), x).store_teachers(*args, **options)
    seen = []
    merged.add_loss(
        lambda _, theirs: seen.append(theirs) or theirs.sum(), "output", "output", adapter=None
    )
    return merged.stores["teacher_"], lambda batch: merged(batch) and seen[-1]


def by_hand(teacher, x):
    with torch.no_grad():
        return copy.deepcopy(teacher).eval()(x)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.integers(0, 11), min_size=1, max_size=7), min_size=2, max_size=8))
def test_any_batches_of_known_and_new_samples_get_their_own_values(batches):
    teacher, data = ResNet(8, [4, 4, 4]), torch.randn(12, 3, 4, 4)
    store, values = stored(teacher, data[:4])
    values(data[:4])
    known = set(range(4))
    for rows in batches:
        hits = store.hits
        close(values(data[rows]), by_hand(teacher, data[rows]))
        assert store.hits - hits == sum(row in known for row in rows)
        known.update(rows)


def test_another_view_of_a_sample_is_another_input(device):
    teacher, x = ResNet(8).to(device), torch.randn(4, 3, 8, 8, device=device)
    store, values = stored(teacher, x)
    nudged = x.clone()
    nudged[:, 2, 7, 7] += 1e-3
    for view in (x, x.flip(3), x.transpose(2, 3), nudged, x.reshape(4, 3, 4, 16)):
        close(values(view), by_hand(teacher, view))
    assert not store.hits
    close(values(x.to(memory_format=torch.channels_last)), by_hand(teacher, x))
    assert store.hits == 4


def scaled(m, x):
    return m.layer(x) * m.gain * SCALE


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict({key: x + 1 for key, x in m.state_dict().items()}),
        lambda m: m.layer.weight.data[1, 2].add_(1),
        lambda m: setattr(m.layer.bias, "data", torch.ones(3)),
        lambda m: m.layer.weight.detach().numpy().fill(2),
        lambda m: setattr(m, "layer", nn.Linear(3, 3)),
        lambda m: setattr(m, "gain", 3.0),
        lambda m: globals().update(SCALE=2.0),
        lambda m: m.layer.register_forward_hook(lambda _, __, y: -y),
    ],
)
@pytest.mark.parametrize("mapped", [False, True])
def test_a_changed_teacher_never_meets_its_old_values(change, mapped, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    teacher, x = Wired(scaled, layer=nn.Linear(3, 3), gain=1.0), torch.randn(4, 3)
    if mapped:
        teacher.layer.weight.share_memory_()
    store, values = stored(teacher, x)
    for _ in range(3):
        values(x)
    assert store.hits == 8
    change(teacher)
    for _ in range(3):
        close(values(x), by_hand(teacher, x))


def test_precision_is_part_of_the_key_and_an_averaged_teacher_is_given_up():
    teacher, x = nn.Linear(3, 3), torch.randn(4, 3)
    store, values = stored(teacher, x)
    values(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert values(x).dtype is values(x).dtype is torch.bfloat16 and store.hits == 4
    for _ in range(6):
        teacher.weight.data.mul_(0.9)
        close(values(x), by_hand(teacher, x))
    assert "keeps changing" in str(store)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.layer(x - x.mean(0)),
        lambda m, x: m.layer(x) / x.abs().max(),
        lambda m, x: m.layer(x).cumsum(0),
        lambda m, x: m.layer(x) if m.layer(x).max() < 1e3 else -x,
    ],
)
def test_a_teacher_that_mixes_samples_is_stored_by_whole_batches(wiring):
    teacher, x = Wired(wiring, layer=nn.Linear(3, 3)), torch.randn(6, 3)
    store, values = stored(teacher, x)
    other = torch.cat([x[1:], torch.full((1, 3), 99.0)])
    for batch in (x, other, x.flip(0), other):
        close(values(batch), by_hand(teacher, batch))
    assert store.hits == 1


def test_a_random_or_live_teacher_is_never_stored():
    x = torch.randn(4, 3)
    store, values = stored(Wired(lambda m, x: functional.dropout(x)), x)
    assert not torch.equal(values(x), values(x)) and "random" in str(store)
    merged = merge(nn.Linear(3, 3), nn.Linear(3, 3), x).store_teachers().keep_live()
    merged.add_loss(losses.MSE(), "output", "output")
    merged(x), merged(x)
    assert "keep_live" in str(merged.stores["teacher_"])


def padded(rows, length):
    ids = torch.stack([functional.pad(row, (0, length - len(row)), value=length) for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(length) < torch.tensor([[len(x)] for x in rows])).long(),
    }


@pytest.mark.parametrize("mask", ["attention_mask", None])
def test_padding_is_no_part_of_a_sample_where_the_losses_mask_it(mask):
    teacher, student = TEXT_MODELS["bert"](), TEXT_MODELS["bert"]().eval()
    rows = [torch.randint(1, 50, (n,)) for n in (3, 6, 4, 5, 2)]
    programs = [merge(teacher, student, padded(rows, 6), optimize=False) for _ in range(2)]
    for merged in programs:
        merged.add_loss(losses.MSE(), "bert.encoder.layer.1", "bert.encoder.layer.1", mask=mask)
        merged.add_loss(losses.KD(), "output[logits]", "output[logits]")
    store = programs[0].store_teachers().stores["teacher_"]
    for batch in (padded(rows, 6), padded(rows[::-2], 9), padded(rows[2:], 5)):
        close(*(merged(**batch).terms for merged in programs))
    assert store.hits == (6 if mask else 0)


def test_a_teacher_that_reads_its_padding_keeps_it_in_the_key():
    parts = {"embed": nn.Embedding(50, 4), "mix": nn.Conv1d(4, 4, 3, padding=1)}
    teacher = Wired(lambda m, ids, mask: m.mix(m.embed(ids).mT).mT, **parts)
    rows = [torch.randint(1, 50, (n,)) for n in (3, 6, 4, 5)]

    class Student(BiLSTM):
        def forward(self, input_ids, attention_mask):
            return self.table(input_ids)

    student = Student(50, 4, 4, 2)
    student.table = nn.Embedding(50, 4)
    merged = merge(teacher, student, tuple(padded(rows, 6).values())).store_teachers()
    merged.add_loss(losses.MSE(), "output", "output", mask="attention_mask")
    for length in (6, 8):
        ids, mask = padded(rows, length).values()
        errors = (student(ids, mask) - teacher(ids, mask)).square().mean(2)
        close(merged(ids, mask).loss, errors[mask.bool()].mean())


def test_by_default_it_waits_for_a_repeat_and_leaves_quick_teachers_alone(request):
    teacher, data = ResNet(20), torch.randn(3, 16, 3, 16, 16)
    merged = merge(teacher, ResNet(8), data[0])
    merged.add_loss(losses.KD(), "output", "output")
    store = merged.stores["teacher_"]
    for batch in data:
        merged(batch)
    assert "waits" in str(store) and not store.misses
    for batch in (*data, *data):
        merged(batch[torch.randperm(16)])
    assert (store.hits, store.misses) == (48, 48) and "48 hits" in str(merged)
    if not request.config.getoption("speedups"):
        merged = merge(nn.Linear(16, 2), nn.Linear(16, 2), data[0])
        merged.add_loss(losses.MSE(), "output", "output")
        merged(data[0]), merged(data[0])
        assert "quicker" in str(merged.stores["teacher_"])
    assert not merge(teacher, ResNet(8), data[0], optimize=False).stores


def test_a_file_serves_later_runs_of_that_teacher_alone(tmp_path, monkeypatch):
    teacher, x, path = (
        Wired(scaled, layer=nn.Linear(3, 3), gain=1.0),
        torch.randn(4, 3),
        tmp_path / "s",
    )
    stored(teacher, x, path)[1](x)
    store, values = stored(copy.deepcopy(teacher), x[:2], path)
    close(values(x[1:]), by_hand(teacher, x[1:]))
    assert (store.hits, store.misses) == (3, 0)
    teacher.gain = 2.0
    store, values = stored(teacher, x, path)
    close(values(x), by_hand(teacher, x))
    assert not store.hits
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    close(stored(teacher, x, path)[1](x), by_hand(teacher, x))
    with sqlite3.connect(path) as file:
        file.execute("UPDATE entries SET data = zeroblob(length(data))")
    store, values = stored(teacher, x, path)
    close(values(x), by_hand(teacher, x))
    assert not store.hits


def test_the_limit_holds_and_an_old_teacher_makes_room(tmp_path):
    data, path = torch.randn(12, 8, 2000), tmp_path / "s"
    for _ in range(2):
        teacher = nn.Linear(2000, 2000)
        store, values = stored(teacher, data[0], path, gigabytes=4e-4)
        for batch in (*data, *data.transpose(0, 1)):
            close(values(batch), by_hand(teacher, batch))
        assert 24 <= store.hits < 50 and "is full" in str(store) and path.stat().st_size <= 4e5


def test_lossy_forms_keep_the_top_logits_with_the_rest_of_the_mass_and_features_to_a_byte():
    teacher, x = nn.Sequential(nn.Linear(3, 40), nn.Linear(40, 30)), torch.randn(4, 5, 3)
    student = copy.deepcopy(teacher)
    merged = merge(teacher, student, x, optimize=["store"])  # a fused head would make no logits
    merged.store_teachers(top_k=4, int8=True)
    merged.add_loss(losses.KD(1.0), "output", "output")
    merged.add_loss(losses.MSE(), "0", "0")
    chances = by_hand(teacher, x).softmax(2)
    top, places = chances.topk(4)
    kept = ((1 - top.sum(2, keepdim=True)) / 26).expand_as(chances).scatter(2, places, top)
    first, again = merged(x).terms, merged(x).terms
    close(first["KD"], (kept * (kept / chances).log()).sum(2).mean())
    assert 0 < first["MSE"] < (by_hand(teacher[0], x).abs().max() / 254) ** 2
    assert first == again and merged.stores["teacher_"].hits == 4


WRITER = """
import sys, torch
from tests.merged.test_store import stored
torch.manual_seed(0)
teacher = torch.nn.Linear(500, 500)
values = stored(teacher, torch.randn(8, 500), sys.argv[1])[1]
for step in range(10**6):
    values(torch.randn(8, 500, generator=torch.Generator().manual_seed(step)))
    if step == 20:
        print(flush=True)
"""


def test_two_writers_that_are_killed_leave_a_file_that_serves(tmp_path):
    command = [sys.executable, "-c", WRITER, str(tmp_path / "s")]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        time.sleep(0.05)
        writer.kill()
        assert writer.wait() == -signal.SIGKILL
        writer.stdout.close()
    torch.manual_seed(0)
    teacher = nn.Linear(500, 500)
    store, values = stored(teacher, torch.randn(8, 500), tmp_path / "s")
    for step in range(40):
        x = torch.randn(8, 500, generator=torch.Generator().manual_seed(step))
        close(values(x), by_hand(teacher, x))
    assert store.hits >= 21 * 8


def test_a_batch_is_read_in_one_transaction(tmp_path):
    teacher, x, statements = ResNet(8), torch.randn(6, 3, 8, 8), []
    store, run = stored(teacher, x, tmp_path / "store")
    run(x)
    store.database._connection.set_trace_callback(statements.append)
    close(run(x), by_hand(teacher, x))
    assert [line.split()[0] for line in statements] == ["BEGIN", *["SELECT"] * 6, "COMMIT"]


def test_a_run_goes_on_without_a_file_that_cannot_be_locked(tmp_path, monkeypatch):
    monkeypatch.setattr("distill.store.sqlite._LOCK_TIMEOUT", 0)
    teacher, x = ResNet(8), torch.randn(2, 3, 8, 8)
    with closing(sqlite3.connect(tmp_path / "store")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.warns(UserWarning, match="without the teacher's store.*locked.*file locks"):
            store, run = stored(teacher, x, tmp_path / "store")
    for _ in range(2):
        close(run(x), by_hand(teacher, x))
    assert not store.hits + store.misses and "is off, since SQLite cannot use" in repr(store)


def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    merged = merge(nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(1, 2))
    (tmp_path / "notes").write_text("mine " * 100)
    with sqlite3.connect(tmp_path / "other") as file:
        file.execute("CREATE TABLE mine (x)")
    merged.store_teachers(tmp_path / "newer")
    with sqlite3.connect(tmp_path / "newer") as file:
        file.execute("PRAGMA user_version = 2")
    faults = {
        "notes": "not a database",
        "other": "another program",
        "newer": "newer distill",
        "no/such": "unable to open",
    }
    for name, message in faults.items():
        with pytest.raises(InputError, match=message):
            merged.store_teachers(tmp_path / name)
    assert (tmp_path / "notes").read_text() == "mine " * 100
    for options in ({"gigabytes": 0}, {"top_k": 0}):
        with pytest.raises(InputError):
            merged.store_teachers(**options)


@pytest.mark.parametrize("case", ["pooled", "next", "labels on padding"])
def test_padding_is_dropped_though_no_loss_names_its_mask(case):
    teacher, student = (TEXT_MODELS["bert" if case == "pooled" else "gpt2"]() for _ in range(2))
    rows = [torch.randint(1, 50, (n,)) for n in (3, 6, 4, 5, 2)]
    programs = [merge(teacher, student.eval(), padded(rows, 6), optimize=False) for _ in range(2)]
    for merged in programs:
        merged.allow_keywords("said")
        merged.add_loss(
            losses.KD(), "output", "output", mask=None if case == "pooled" else "said:next"
        )
    store = programs[0].store_teachers().stores["teacher_"]
    for batch in (padded(rows, 6), padded(rows[::-2], 9), padded(rows[2:], 5)):
        said = batch["input_ids"].masked_fill(
            (batch["attention_mask"] == 0) * (case == "next"), -100
        )
        close(*(merged(**batch, said=said).terms for merged in programs))
    assert store.hits == (0 if case == "labels on padding" else 6)
