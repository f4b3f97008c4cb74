"""Channels through chunk, split, cat and every kind of convolution."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import distill
from distill.errors import NothingToPrune
from tests.pruning.by_hand import Wired, exactly, noise, run, unit


def widths(pruned, *names):
    return [pruned.model.get_submodule(name)[0].out_channels for name in names]


def test_chunk_then_residuals_then_cat():
    def c2f(m, x):
        parts = list(m.first(x).chunk(2, 1))
        for block in m.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return m.head(m.last(torch.cat(parts, 1)))

    blocks = nn.ModuleList(nn.Sequential(unit(16, 10, 3), unit(10, 16, 3)) for _ in range(2))
    model = Wired(c2f, first=unit(3, 32), blocks=blocks, last=unit(64, 20), head=unit(20, 5))
    pruned = exactly(model, noise(2, 3, 6, 6), noise(1, 3, 9, 4), ratio=0.5)
    kept = pruned.plan.kept["first.0.weight"][0]
    assert [len([x for x in kept if x // 16 == half]) for half in (0, 1)] == [8, 8]
    assert kept[:8] != [x - 16 for x in kept[8:]], "each half picks its own channels"
    assert pruned.plan.kept["last.0.weight"][1][-8:] == [x + 32 for x in kept[8:]]


def test_a_split_that_feeds_several_layers_takes_its_sizes_along():
    def fuse(m, x):
        pieces = m.wide(x).split(m.c2s, dim=1)
        return m.head(pieces[0] + m.a(x) + m.b(pieces[1]) + m.c(pieces[2]) + m.d(pieces[2]))

    parts = {"a": unit(3, 8), "b": unit(16, 8), "c": unit(32, 8), "d": unit(32, 8)}
    model = Wired(fuse, wide=unit(3, 56), c2s=[8, 16, 32], head=unit(8, 2), **parts)
    pruned = exactly(model, noise(2, 3, 4, 4), ratio={"wide.0[8:]": 0.25, "wide.0[24:]": 0.75})
    assert pruned.model.c2s == [8, 12, 8] and model.c2s == [8, 16, 32]


def test_a_tensor_concatenated_with_itself():
    def pyramid(m, x):
        x = m.first(x)
        return m.head(torch.cat([x, x, functional.max_pool2d(x, 3, 1, 1), x], 1))

    pruned = exactly(Wired(pyramid, first=unit(3, 10), head=unit(40, 4)), noise(2, 3, 5, 5))
    kept = pruned.plan.kept["first.0.weight"][0]
    assert pruned.plan.kept["head.0.weight"][1] == [x + 10 * k for k in range(4) for x in kept]


def test_four_branches_at_uneven_ratios_and_then_concatenated():
    def branches(m, x):
        maps = [layer(functional.avg_pool2d(x, 2**k)) for k, layer in enumerate(m.branches)]
        return m.head(torch.cat([functional.interpolate(y, x.shape[2:]) for y in maps], 1))

    layers = nn.ModuleList(unit(3, width) for width in (18, 36, 72, 144))
    ratios = {f"branches.{k}": ratio for k, ratio in enumerate((0.07, 0.11, 0.13, 0.09))}
    model = Wired(branches, branches=layers, head=unit(270, 3))
    pruned = exactly(model, noise(1, 3, 8, 8), ratio=ratios, multiple=1)
    assert widths(pruned, *ratios) == [17, 32, 62, 131]
    assert pruned.model.head[0].in_channels == 242


@pytest.mark.parametrize(
    ("middle", "groups"),
    [
        (lambda: nn.Conv2d(24, 24, 3, groups=24), 12),
        (lambda: nn.Conv2d(24, 48, 3, groups=24), 12),
        (lambda: nn.Conv2d(24, 48, 3, groups=6), 3),
        (lambda: nn.Conv2d(24, 16, 3, groups=2), 2),
        (lambda: nn.ConvTranspose2d(24, 16, 2, 2), 1),
        (lambda: nn.ConvTranspose2d(24, 16, 2, 2, groups=2), 2),
        (lambda: nn.ConvTranspose2d(24, 24, 2, 2, groups=24), 12),
        (lambda: nn.Conv2d(24, 1, 3), 1),
    ],
)
def test_each_kind_of_convolution(middle, groups):
    layer = middle()
    model = nn.Sequential(unit(1, 24), layer, nn.Tanh(), nn.Conv2d(layer.out_channels, 2, 1))
    student = exactly(model, noise(2, 1, 6, 6), ratio=0.5).model
    own = student[1]
    assert (own.groups, own.in_channels) == (groups, 12)
    assert own.out_channels == max(layer.out_channels // 2, 1) == student[3].in_channels


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks_and_a_flattened_map(rank):
    layer = getattr(nn, f"Conv{rank}d")(2, 8, 2)
    model = nn.Sequential(layer, nn.PReLU(8), nn.Flatten(), nn.Linear(8 * 2**rank, 3))
    pruned = exactly(model, noise(2, 2, *[3] * rank), ratio=0.5)
    assert pruned.model[3].in_features == 4 * 2**rank and pruned.model[1].num_parameters == 4


def shuffled(m, x):
    batch, channels, height, width = x.shape
    x = x.view(batch, m.groups, channels // m.groups, height, width)
    return x.transpose(1, 2).reshape(batch, channels, height, width)


@pytest.mark.parametrize(
    ("middle", "width"),
    [
        (lambda: Wired(shuffled, groups=2), 16),
        (lambda: nn.ChannelShuffle(2), 16),
        (lambda: nn.PixelShuffle(2), 4),
        (lambda: nn.PixelUnshuffle(2), 64),
        (lambda: nn.GLU(1), 8),
        (lambda: nn.GroupNorm(4, 16), 16),
        (lambda: nn.InstanceNorm2d(16, affine=True), 16),
        (lambda: nn.Upsample(scale_factor=2), 16),
        (lambda: nn.ReflectionPad2d(1), 16),
        (lambda: Wired(lambda m, x: torch.stack(x.chunk(2, 1), 2).flatten(1, 2)), 16),
        (lambda: Wired(lambda m, x: x[:, : m.n] * x[:, m.n :].sigmoid(), n=8), 8),
        (lambda: Wired(lambda m, x: x.narrow(1, m.n, m.n) - x[:, : -m.n], n=8), 8),
        (lambda: Wired(lambda m, x: x.repeat(1, 2, 1, 1)), 32),
        (lambda: Wired(lambda m, x: x.repeat_interleave(2, dim=1)), 32),
        (lambda: Wired(lambda m, x: x * m.gain, gain=nn.Parameter(torch.ones(16, 1, 1))), 16),
        (lambda: Wired(lambda m, x: x + m.loose, loose=noise(1, 16, 1, 1) * 0), 16),
        (lambda: Wired(lambda m, x: x[torch.tensor([1, 0])].flip(2).roll(1, 3)), 16),
        (lambda: Wired(lambda m, x: torch.einsum("bchw,wv->bchv", x, torch.eye(4).to(x))), 16),
    ],
)
def test_ops_between_two_convolutions(middle, width):
    model = nn.Sequential(unit(3, 16), middle(), nn.Conv2d(width, 2, 1))
    assert exactly(model, noise(2, 3, 4, 4), ratio=0.5).model[2].in_channels == width // 2


def test_writes_into_a_tensor_made_from_an_attribute():
    def filled(m, x):
        joined = x.new_zeros(len(x), 2 * m.width, *x.shape[2:])
        joined[:, : m.width], joined[:, m.width :] = m.a(x), m.b(x)
        return m.head(joined)

    model = Wired(filled, width=8, a=unit(3, 8), b=unit(3, 8), head=unit(16, 2))
    assert exactly(model, noise(2, 3, 4, 4), ratio=0.5).model.width == 4


def test_a_head_that_only_runs_in_train_mode():
    def two_heads(m, x):
        x = m.body(x)
        return (m.head(x), m.auxiliary(x)) if m.training else m.head(x)

    auxiliary = nn.Sequential(unit(16, 8), unit(8, 3))
    model = Wired(two_heads, body=unit(3, 16), head=unit(16, 3), auxiliary=auxiliary)
    student = exactly(model, noise(1, 3, 1, 1), ratio=0.5).model.train()
    assert student.auxiliary[0][0].weight.shape[:2] == (4, 8)
    sum(x.square().sum() for x in student(noise(2, 3, 4, 4))).backward()
    assert all(weight.grad is not None for weight in student.parameters())


def test_a_frozen_model_under_inference_mode_keeps_its_flags():
    model = nn.Sequential(unit(3, 16), unit(16, 2)).requires_grad_(False)
    model[1].requires_grad_().train()
    with torch.inference_mode():
        student = distill.prune(model, torch.randn(2, 3, 4, 4)).model
    for ours, theirs in zip(student.parameters(), model.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad and not ours.is_inference()
        assert ours.data_ptr() != theirs.data_ptr()
    assert [x.training for x in student.modules()] == [x.training for x in model.modules()]


def test_weight_norm_is_taken_over_what_is_kept():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    model = nn.Sequential(nn.Conv1d(2, 8, 1), layer, nn.Conv1d(8, 2, 1))
    student = distill.prune(model, torch.randn(2, 2, 5), 0.5).model
    assert student[1].weight.shape == (4, 4, 3) and student[1].out_channels == 4
    assert student(torch.randn(1, 2, 9)).shape == (1, 2, 7)


class Random(nn.Module):
    """Each step makes new tensors from earlier ones, and the head reads them all."""

    def __init__(self, steps):
        super().__init__()
        self.stem, self.layers, self.steps, self.sizes = unit(2, 12), nn.ModuleList(), [], []
        known = [12]
        for kind, first, second, size in steps:
            first, second = first % len(known), second % len(known)
            width = known[first]
            count = max(n for n in range(1, size + 2) if width % n == 0)
            layer, sizes, made = nn.Identity(), [], [width]
            if kind == "cat":
                made = [width + known[second]]
            elif kind == "chunk":
                made = [len(x) for x in torch.arange(width).chunk(size + 1)]
            elif kind == "split":
                sizes = made = [n for n in (width // (size + 1), width - width // (size + 1)) if n]
            elif kind == "add":
                layer = nn.Identity() if known[second] == width else unit(known[second], width)
            elif kind == "grouped":
                layer, made = unit(width, 2 * count * size, 1, count), [2 * count * size]
            elif kind == "depthwise":
                layer = unit(width, width, 3, width)
            else:
                layer, made = unit(width, 4 * size), [4 * size]
            self.layers.append(layer)
            self.sizes.append(list(sizes))
            self.steps.append((kind, first, second, size + 1))
            known += made
        self.last, self.head = unit(sum(known), 4), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        known = [self.stem(x)]
        for (kind, a, b, count), layer, sizes in zip(
            self.steps, self.layers, self.sizes, strict=True
        ):
            if kind == "cat":
                known.append(torch.cat([known[a], known[b]], 1))
            elif kind in ("chunk", "split"):
                known += known[a].chunk(count, 1) if kind == "chunk" else known[a].split(sizes, 1)
            else:
                known.append(known[a] + layer(known[b]) if kind == "add" else layer(known[a]))
        return self.head(self.last(torch.cat(known, 1)))


KINDS = st.sampled_from(["cat", "chunk", "split", "add", "grouped", "depthwise", "dense"])
STEPS = st.tuples(KINDS, st.integers(0, 30), st.integers(0, 30), st.integers(1, 4))


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, min_size=1, max_size=9), st.sampled_from([0.3, 0.5, 0.8]))
def test_random_graphs_are_pruned_exactly(steps, ratio):
    torch.manual_seed(0)
    pruned = exactly(Random(steps), noise(2, 2, 3, 3), noise(1, 2, 4, 2), ratio=ratio, frozen="")
    assert not any("does not follow" in why for why in pruned.groups.frozen), "a rule was wrong"


def test_nothing_to_prune_is_an_error():
    with pytest.raises(NothingToPrune, match="Frozen in 0: the model returns them"):
        distill.prune(unit(3, 8), torch.randn(1, 3, 4, 4))
    model = nn.Sequential(unit(3, 8), unit(8, 2))
    for ratio in (0, 0.01):
        with pytest.raises(NothingToPrune, match="rounds to none"):
            distill.prune(model, torch.randn(1, 3, 4, 4), ratio)
    assert run(model, torch.randn(2, 3, 4, 4)).shape[1] == 2
