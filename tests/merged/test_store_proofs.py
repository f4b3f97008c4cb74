"""The store splits a batch only where the ops keep its samples, and their padding, apart."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from distill import losses, merge
from tests.by_hand import close
from tests.merged.test_store import by_hand, stored
from tests.models import Net
from tests.properties import many_cases

WIDTH = 4


def attend(h, scores_to_chances):
    return scores_to_chances(h @ h.mT) @ h


def zero_first_token(h):
    h = h.clone()
    h[:, 0] = 0
    return h


def swap_in_first_sample(h):
    h = h.clone()
    h[0] = 0
    return h


def hidden(mask):
    return mask[:, None] == 0


# Each keeps the shape `[batch, tokens, WIDTH]`.
BLIND_TO_PADDING = {
    "linear": lambda m, h, mask: m.layer(h).tanh(),
    "norm": lambda m, h, mask: functional.layer_norm(h, (WIDTH,)),
    "rows": lambda m, h, mask: m.layer(h.reshape(-1, WIDTH)).view(h.shape),
    "halves": lambda m, h, mask: torch.cat(h.chunk(2, -1)[::-1], -1),
    "positions": lambda m, h, mask: h + m.table[: h.shape[1]],
    "counted positions": lambda m, h, mask: h + m.table[mask.long().cumsum(1)],
    "first token": lambda m, h, mask: h + h[:, 0, None],
    "set first token": lambda m, h, mask: zero_first_token(h),
    "masked mean": lambda m, h, mask: (
        h + ((h * mask[..., None]).sum(1) / mask.sum(1)[:, None])[:, None]
    ),
    "filled scores": lambda m, h, mask: attend(
        h, lambda x: x.masked_fill(hidden(mask), -torch.inf).softmax(-1)
    ),
    "added mask": lambda m, h, mask: attend(h, lambda x: (x + hidden(mask) * -1e12).softmax(-1)),
    "fused": lambda m, h, mask: functional.scaled_dot_product_attention(h, h, h, ~hidden(mask)),
    "causal": lambda m, h, mask: functional.scaled_dot_product_attention(h, h, h, is_causal=True),
    "stock attention": lambda m, h, mask: m.attention(h, h, h, key_padding_mask=mask == 0)[0],
    "gru": lambda m, h, mask: m.gru(h)[0],
    "einsum": lambda m, h, mask: torch.einsum("btc,cd->btd", h, m.table[:WIDTH]),
}
READING_PADDING = {
    "mean": lambda m, h, mask: h + h.mean(1, keepdim=True),
    "last token": lambda m, h, mask: h + h[:, -1:],
    "length": lambda m, h, mask: h / h.shape[1],
    "long": lambda m, h, mask: h * 2 if h.shape[1] > 4 else h,
    "unmasked": lambda m, h, mask: attend(h, lambda x: x.softmax(-1)),
    "weak mask": lambda m, h, mask: attend(h, lambda x: (x - hidden(mask) * 3.0).softmax(-1)),
    "wrong axis": lambda m, h, mask: attend(h, lambda x: (x - hidden(mask).mT * 1e12).softmax(-1)),
    "convolution": lambda m, h, mask: m.convolution(h.mT).mT,
    "final state": lambda m, h, mask: h + m.gru(h)[1][0, :, None],
    "backwards": lambda m, h, mask: m.gru(h.flip(1))[0].flip(1),
    "rolled": lambda m, h, mask: h.roll(1, 1),
    "last positions": lambda m, h, mask: h + m.table[-h.shape[1] :],
    "counted padding": lambda m, h, mask: h * (mask == 0).sum(1)[:, None, None],
}
MIXING = {
    "batch mean": lambda m, h, mask: h - h.mean(0),
    "rare outlier": lambda m, h, mask: torch.where(h > 2.5, h.mean(0), h),
    "capacity": lambda m, h, mask: h * ((h > 1).cumsum(0) < 2),
    "row number": lambda m, h, mask: h + m.table[: len(h), None],
    "counted rows": lambda m, h, mask: h + torch.arange(len(h))[:, None, None],
    "batch size": lambda m, h, mask: h / len(h),
    "large batch": lambda m, h, mask: -h if len(h) > 3 else h,
    "branch": lambda m, h, mask: h / 2 if h.max() > 2 else h,
    "any padding": lambda m, h, mask: h if mask.all() else -h,
    "longest": lambda m, h, mask: h * mask.sum(1).max(),
    "first sample": lambda m, h, mask: h + h[:1],
    "set first sample": lambda m, h, mask: swap_in_first_sample(h),
    "reshaped": lambda m, h, mask: h.transpose(0, 1).reshape(h.shape),
    "softmax": lambda m, h, mask: h.softmax(0),
    "statistics": lambda m, h, mask: functional.batch_norm(h.mT, None, None, training=True).mT,
    "across samples": lambda m, h, mask: m.attention(*[h.transpose(0, 1)] * 3)[0].transpose(0, 1),
    "gram": lambda m, h, mask: ((h[:, 0] @ h[:, 0].T).softmax(1) @ h[:, 0])[:, None] + h,
}
EVERY = BLIND_TO_PADDING | READING_PADDING | MIXING


class Chain(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.steps = [EVERY[name] for name in names]
        self.layer, self.table = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(12, WIDTH))
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, h, mask):
        for step in self.steps:
            h = step(self, h, mask)
        return h


def compare(names, batches):
    """Each batch is some rows and a padded length. Returns the store's hits in each."""
    torch.manual_seed(0)
    teacher, student = Chain(names).double().eval(), Chain(["linear"]).double()
    lengths, samples = torch.tensor([2, 4, 3, 1, 4, 3]), torch.randn(6, 8, WIDTH).double() * 1.3

    def batch(rows, length):
        mask = (torch.arange(length) < lengths[rows, None]).long()
        return torch.where(mask[..., None] > 0, samples[rows, :length], length / 3), mask

    merged = merge(teacher, student, batch(*batches[0])).store_teachers()
    merged.add_loss(losses.MSE(), "output", "output", mask="mask", adapter=None)
    store, hits = merged.stores["teacher_"], []
    for h, mask in (batch(*each) for each in batches):
        before = store.hits
        with torch.no_grad():
            errors = (student(h, mask) - teacher(h, mask)).square().mean(2)
            close(merged(h, mask).loss, errors[mask.bool()].mean(), rtol=1e-8, atol=1e-10)
        hits.append(store.hits - before)
    return hits


@pytest.mark.parametrize("name", EVERY)
def test_each_op_is_split_as_finely_as_it_allows(name):
    rows = [0, 1, 2, 3, 4]
    hits = compare([name], [(rows, 6), (rows, 6), ([4, 2, 0], 6), ([3, 1, 0], 7)])
    assert hits[1] > 0
    if name in BLIND_TO_PADDING:
        assert hits[2:] == [3, 3]
    elif name in READING_PADDING:
        assert hits[2] == 3


BATCHES = st.tuples(
    st.lists(st.integers(0, 5), min_size=2, max_size=5), st.sampled_from([4, 4, 5, 6])
)
NAMES = st.sampled_from([*BLIND_TO_PADDING] * 3 + [*READING_PADDING, *MIXING])


@many_cases
@given(st.lists(NAMES, min_size=1, max_size=4), st.lists(BATCHES, min_size=3, max_size=6))
def test_any_chain_of_ops_gets_its_own_values_among_any_batch_mates(names, batches):
    """The batch, the length and the width are often equal, so that sizes cannot tell the axes."""
    compare(names, batches)


def test_only_the_missing_samples_are_computed():
    teacher, x = nn.Linear(3, 3), torch.randn(12, 3)
    store, values = stored(teacher, x[:8])
    values(x[:8])
    mixed = torch.cat([x[:6], x[8:10]])
    with torch.profiler.profile(record_shapes=True) as profile:
        found = values(mixed)
    close(found, by_hand(teacher, mixed))
    products = [x.input_shapes[0] for x in profile.events() if x.name == "aten::linear"]
    assert products and all(shape == [2, 3] for shape in products)
    assert (store.hits, store.misses) == (6, 10)


def test_two_teachers_with_the_same_weights_and_other_ops_share_no_entry(tmp_path):
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    for activation in (torch.sin, torch.cos, lambda h: h.sin() * 2, lambda h: h.sin() * 3):
        teacher = Net(lambda m, x: m.act(m.layer(x)), layer=layer, act=activation)
        close(stored(teacher, x, tmp_path / "s")[1](x), by_hand(teacher, x))


def test_a_hit_does_not_skip_a_write_that_only_this_batch_makes():
    def forward(m, x):
        if x.sum() > 10:
            m.peak += 1
        return m.layer(x)

    teacher, x = Net(forward, layer=nn.Linear(1, 1)), torch.tensor([[6.0], [0], [1], [7]])
    teacher.register_buffer("peak", torch.zeros(()))
    store, values = stored(teacher, x[:2])
    values(x[:2]), values(x[2:]), values(x[1:3])
    assert store.hits == 2
    values(x[::3])
    assert teacher.peak == 1


def count_in_a_buffer(self):
    self.calls.add_(1)


def count_in_an_attribute(self):
    self.count = self.count + 1


def draw(self):
    torch.rand(())


@pytest.mark.usefixtures("speedups")
@pytest.mark.parametrize("effect", [count_in_a_buffer, count_in_an_attribute, draw])
def test_computing_only_the_missing_samples_leaves_nothing_behind(effect):
    def forward(self, x):
        if len(x) < 8:
            effect(self)
        return self.layer(x)

    teacher, x = Net(forward, layer=nn.Linear(4, 3), count=0), torch.randn(9, 4)
    teacher.register_buffer("calls", torch.zeros(()))
    merged = merge(teacher, nn.Linear(4, 3), x[:8]).store_teachers()
    merged.add_loss(losses.MSE(), "output", "output", adapter=None)
    random_state = torch.get_rng_state()
    for batch in (x[:8], x[:8], x[1:]):
        expected = nn.functional.mse_loss(merged.student(batch), teacher(batch))
        torch.testing.assert_close(merged(batch).loss, expected)
    assert merged.stores["teacher_"].hits >= 8
    assert teacher.count == 0 and teacher.calls == 0
    assert torch.equal(torch.get_rng_state(), random_state)
