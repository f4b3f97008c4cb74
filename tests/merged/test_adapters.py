"""Adapters: each kind against the same thing done by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from distill import Layout, losses, merge
from distill.errors import AmbiguousAxes, ShapeMismatch, VocabularyMismatch
from tests.by_hand import close, run
from tests.models import Net

mse = functional.mse_loss


def attached(teacher, student, example, name="output", **more):
    merged = merge(teacher, student, example)
    term = merged.add_loss(losses.MSE(), name, name, **more)
    return merged, term.adapter and term.adapter.projection


def lengths_mask(*lengths, total=None):
    return torch.arange(total or max(lengths)) < torch.tensor(lengths)[:, None]


def channels_last(width, stride=1):
    return Net(lambda s, x: s.c(x).permute(0, 2, 3, 1), c=nn.Conv2d(4, width, stride, stride))


@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda n: nn.Sequential(nn.Linear(4, n)), (2, 4), 1),
        (lambda n: nn.Sequential(nn.Linear(4, n)), (2, 3, 3, 4), 3),
        (lambda n: nn.Sequential(nn.Conv1d(4, n, 1), nn.ReLU()), (2, 4, 3), 1),
        (lambda n: nn.Sequential(nn.Conv2d(4, n, 1), nn.Tanh()), (2, 4, 3, 3), 1),
        (lambda n: nn.Sequential(nn.Conv3d(4, n, 1)), (2, 4, 3, 3, 3), 1),
        (lambda n: nn.Sequential(nn.Conv2d(4, n, 1), nn.Flatten(2)), (2, 4, 3, 3), 1),
        (channels_last, (2, 4, 3, 3), 3),
        (lambda n: Net(lambda s, x: x @ s.w, w=nn.Parameter(torch.ones(4, n))), (2, 3, 4), 2),
        (lambda n: Net(lambda s, x: x.repeat(1, 1, n)), (2, 3, 1), 2),
    ],
)
def test_width_is_adapted_on_the_feature_axis(device, make, shape, axis):
    teacher, student, x = make(7).to(device), make(3).to(device), torch.randn(shape, device=device)
    merged, linear = attached(teacher, student, x)
    ours = functional.linear(
        student(x).movedim(axis, -1), linear.weight.to(device), linear.bias.to(device)
    )
    close(merged.to(device)(x).loss, mse(ours, teacher(x).movedim(axis, -1)))
    assert "adapter linear 3 -> 7" in repr(merged)


@pytest.mark.parametrize("strides", [(1, 2), (2, 1), (2, 3)])
def test_the_larger_map_is_pooled_and_the_mask_follows(device, strides):
    teacher, student = (nn.Conv2d(4, 3, k, k).to(device) for k in strides)
    x = torch.randn(2, 4, 12, 6, device=device)
    merged, _ = attached(teacher, student, x, mask="mask")
    size = 12 // max(strides), 6 // max(strides)
    gaps = torch.sub(
        *(functional.adaptive_avg_pool2d(model(x), size) for model in (student, teacher))
    )
    pixels = torch.ones(2, 12, 6, device=device)
    close(merged(x, mask=pixels).loss, gaps.square().mean())
    pixels[0, 6:] = 0
    spoilt = x.masked_fill(pixels[:, None] == 0, 1e4)
    kept = torch.cat([gaps[0, :, : size[0] // 2].flatten(), gaps[1].flatten()])
    close(merged(spoilt, mask=pixels).loss, kept.square().mean())


@pytest.mark.parametrize("width", [3, 5])
def test_channels_first_against_last_even_where_every_size_is_equal(width):
    teacher = Net(lambda s, x: s.inner(x).mean(), inner=channels_last(3))
    student = Net(lambda s, x: s.inner(x).mean(), inner=nn.Conv2d(4, width, 1))
    x = torch.randn(3, 4, 3, 3)
    merged, linear = attached(teacher, student, x, "inner")
    ours = student.inner(x).movedim(1, -1)
    close(merged(x).loss, mse(linear(ours) if linear else ours, teacher.inner(x)))


def test_equal_outputs_are_left_alone_whichever_axis_the_last_layer_ran_over():
    over_time = Net(lambda s, x: s.f(x.mT).mT, f=nn.Linear(6, 6))
    for x in (torch.randn(2, 6, 4), torch.randn(2, 6, 6)):
        teacher = nn.Linear(x.shape[2], x.shape[2])
        merged, linear = attached(teacher, over_time, x)
        assert linear is None
        close(merged(x).loss, mse(over_time(x), teacher(x)))


class Patches(nn.Module):
    def __init__(self, patch, before=0, after=0, width=5):
        super().__init__()
        self.embed, self.mix = nn.Conv2d(4, width, patch, patch), nn.Linear(width, width)
        self.extras = nn.ParameterList(torch.randn(1, n, width) for n in (before, after))

    def forward(self, x):
        first, last = (extra.expand(len(x), -1, -1) for extra in self.extras)
        return self.mix(torch.cat([first, self.embed(x).flatten(2).mT, last], 1))

    def as_map(self, x):
        return self.mix(self.embed(x).movedim(1, -1)).movedim(-1, 1)


@pytest.mark.parametrize("extras", [(0, 0), (1, 0), (5, 0), (1, 4), (0, 1)])
@pytest.mark.parametrize("tokens_teach", [False, True])
def test_a_map_against_tokens_with_class_and_register_tokens(device, extras, tokens_teach):
    tokens, maps = Patches(4, *extras).to(device), nn.Conv2d(4, 5, 2, 2).to(device)
    pair = (tokens, maps) if tokens_teach else (maps, tokens)
    merged, _ = attached(*pair, torch.randn(2, 4, 8, 12, device=device))
    for x in (torch.randn(3, 4, 8, 12, device=device), torch.randn(1, 4, 16, 24, device=device)):
        close(merged(x).loss, mse(tokens.as_map(x), functional.avg_pool2d(maps(x), 2)))
    assert "tokens as a 2x3 map" in repr(merged)


@pytest.mark.parametrize(("patch", "extras"), [(2, (1, 0)), (4, (2, 0)), (4, (0, 1))])
def test_tokens_against_other_tokens(patch, extras):
    teacher, student, x = Patches(patch, *extras), Patches(4, 1), torch.randn(2, 4, 8, 8)
    merged, _ = attached(teacher, student, x)
    close(
        merged(x).loss, mse(student.as_map(x), functional.adaptive_avg_pool2d(teacher.as_map(x), 2))
    )


def test_ambiguous_axes_name_both_shapes_and_the_argument():
    teacher, student = (
        Net(lambda s, x: x.repeat(1, 2, 3)),
        Net(lambda s, x: x * s.w, w=nn.Parameter(torch.ones(()))),
    )
    x = torch.randn(2, 4, 5)
    with pytest.raises(AmbiguousAxes, match=r"\[2, 4, 5\].*\[2, 8, 15\].*axes="):
        attached(teacher, student, x)
    merged, linear = attached(teacher, student, x, axes="btc")
    close(merged(x).loss, mse(linear(x), teacher(x).unflatten(1, (4, 2)).mean(2)))
    merged, linear = attached(teacher, student, x, axes=("bct", "btc"))
    assert (linear.in_features, linear.out_features) == (4, 15)


def test_tokens_whose_ops_hide_their_grid():
    def hidden(self, x):
        tokens = self.mix(x.flatten(2).mT)
        return functional.pad(tokens, (0, 0, 1, 0))

    teacher, student, x = (
        Net(hidden, mix=nn.Linear(4, 3)),
        nn.Conv2d(4, 3, 1),
        torch.randn(2, 4, 3, 3),
    )
    with pytest.raises(
        AmbiguousAxes, match=r"\[2, 3, 3, 3\].*\[2, 10, 3\].*before=1.*grid=\(3, 3\)"
    ):
        attached(teacher, student, x)
    for layout in (Layout("btc", before=1, grid=(3, 3)), {"axes": "btc", "before": 1}):
        merged, _ = attached(teacher, student, x, axes=(None, layout))
        close(merged(x).loss, mse(student(x), teacher.mix(x.movedim(1, -1)).movedim(-1, 1)))


def frames(stride):
    return Net(lambda s, x: s.c(x.mT), c=nn.Conv1d(4, 3, stride, stride))


@pytest.mark.parametrize("strides", [(1, 2), (4, 2), (2, 3), (4, 1)])
@pytest.mark.parametrize("loss", [losses.MSE(), mse, losses.KD()])
def test_frame_rates_with_a_mask_at_the_inputs_rate(device, strides, loss):
    """The models run on each sequence alone give the same, whatever the padding."""
    teacher, student = (frames(stride).to(device) for stride in strides)
    x, lengths = torch.randn(3, 60, 4, device=device), (24, 13, 6)
    merged = merge(teacher, student, x[:, :24])
    merged.add_loss(loss, "output", "output", mask="mask")

    def by_hand(model, stride):
        """Spread over the input's frames, then averaged over each whole coarse frame."""
        own = (
            model(x[None, i, : n - n % stride])[0].repeat_interleave(stride, 1)
            for i, n in enumerate(lengths)
        )
        return torch.cat([functional.avg_pool1d(each, max(strides)).T for each in own])

    expected = loss(by_hand(student, strides[1]), by_hand(teacher, strides[0]))
    for total in (24, 36, 60) if strides == (2, 3) else (24, 29, 35, 60):
        mask = lengths_mask(*lengths, total=total).to(device)
        spoilt = x[:, :total].masked_fill(~mask[..., None], 1e4)
        close(merged(spoilt, mask=mask).loss, expected)


def test_a_mask_at_the_coarse_rate_and_one_that_fits_nothing():
    teacher, student, x = frames(1), frames(2), torch.randn(2, 8, 4)
    merged, _ = attached(teacher, student, x, mask="mask")
    mask = lengths_mask(4, 1)
    gaps = student(x) - functional.avg_pool1d(teacher(x), 2)
    close(merged(x, mask=mask).loss, gaps.mT[mask].square().mean())
    with pytest.raises(ShapeMismatch, match=r"mask of shape \[2, 3\]"):
        merged(x, mask=mask[:, :3])


def by_range(self, x):
    h = None
    for t in range(x.shape[1])[:: self.step]:
        h = self.cell(x[:, t], h)
    return h


def by_unbind(self, x):
    h = None
    for frame in reversed(x.unbind(1)):
        h = self.cell(frame, h)
    return h


def by_flip(self, x):
    h = None
    for frame in x.flip(1).transpose(0, 1):
        h = self.cell(frame, h)
    return h


def by_negative_index(self, x):
    h = None
    for t in range(x.shape[1]):
        h = self.cell(x[:, -1 - t].tanh(), h)
    return h


def loop(forward=by_range, step=1):
    return Net(forward, cell=nn.GRUCell(4, 3), step=step)


def states(model, x):
    return run(model, x, ["cell*"])[1]["cell*"]


@pytest.mark.parametrize("forward", [by_range, by_unbind, by_flip, by_negative_index])
@pytest.mark.parametrize("both", [False, True])
def test_a_loop_that_runs_backwards_is_paired_by_its_place_in_the_input(forward, both):
    teacher, student = loop(forward, -1), loop(step=-1 if both else 1)
    merged, _ = attached(teacher, student, torch.randn(2, 3, 4), "cell", mask="mask")
    x, mask = torch.randn(2, 5, 4), lengths_mask(5, 2)
    ours = states(student, x).flip(1) if both else states(student, x)
    close(merged(x, mask=mask).loss, (ours - states(teacher, x).flip(1))[mask].square().mean())
    assert ("teacher reversed" in repr(merged)) != both


@pytest.mark.parametrize(("length", "picked"), [(6, [1, 3, 5]), (5, [1, 3, 4]), (1, [0])])
def test_loops_with_other_trip_counts_pair_end_with_end(length, picked):
    teacher, student = loop(), loop(step=2)
    for example in (torch.randn(2, 1, 4), torch.randn(2, 4, 4)):
        merged, _ = attached(teacher, student, example, "cell")
        x = torch.randn(2, length, 4)
        close(merged(x).loss, mse(states(student, x), states(teacher, x)[:, picked]))


def test_maps_in_a_loop():
    def steps(self, x):
        return [self.layer(frame) for frame in x.unbind(1)][-1]

    teacher, student = (Net(steps, layer=nn.Conv2d(4, n, k, k)) for n, k in ((7, 1), (3, 2)))
    x = torch.randn(2, 5, 4, 4, 4)
    merged, linear = attached(teacher, student, x, "layer")
    ours, theirs = (model.layer(x.flatten(0, 1)) for model in (student, teacher))
    close(
        merged(x).loss,
        mse(linear(ours.movedim(1, -1)), functional.avg_pool2d(theirs, 2).movedim(1, -1)),
    )


@pytest.mark.parametrize("shape", [(2, 5), (3, 3)])
def test_a_sequence_first_rnn_against_a_batch_first_layer(shape):
    teacher = Net(lambda s, x: s.rnn(x.transpose(0, 1))[0].sum(), rnn=nn.GRU(4, 3))
    student, x, mask = nn.Linear(4, 3), torch.randn(*shape, 4), torch.rand(shape) > 0.4
    merged = merge(teacher, student, x)
    merged.add_loss(losses.MSE(), "output", "rnn[0]", mask="mask")
    gaps = student(x) - teacher.rnn(x.transpose(0, 1))[0].transpose(0, 1)
    close(merged(x, mask=mask).loss, gaps[mask].square().mean())


@pytest.mark.parametrize("shape", [(5, 2), (3, 3)])
def test_models_whose_inputs_and_mask_are_sequence_first(shape):
    teacher, student = nn.GRU(4, 3), nn.GRU(4, 3)
    x, mask = torch.randn(*shape, 4), torch.rand(shape) > 0.4
    merged, _ = attached(teacher, student, x, "output[0]", mask="mask")
    close(merged(x, mask=mask).loss, (student(x)[0] - teacher(x)[0])[mask].square().mean())


def test_a_mask_for_whole_samples():
    teacher, student = (Net(lambda s, x: s.rnn(x)[0][0], rnn=nn.GRU(4, 3)) for _ in range(2))
    x, mask = torch.randn(3, 3, 4), lengths_mask(2, 0, 1, total=3).T
    merged, _ = attached(teacher, student, x, mask="mask:any")
    close(merged(x, mask=mask).loss, mse(student(x)[::2], teacher(x)[::2]))


@pytest.mark.parametrize("name", ["rnn[0]", "rnn/layer0", "output"])
def test_a_packed_side_that_ends_before_the_padding_does(name):
    def packed(self, x, mask):
        steps = self.rnn(pack_padded_sequence(x, mask.sum(1), True, False))[0]
        return pad_packed_sequence(steps, True)[0]

    teacher = Net(lambda s, x, mask: s.f(x), f=nn.Linear(4, 3))
    student = Net(packed, rnn=nn.GRU(4, 3, batch_first=True))
    merged = merge(
        teacher, student, {"x": torch.randn(2, 8, 4), "mask": lengths_mask(4, 3, total=8)}
    )
    merged.add_loss(losses.MSE(), name, "output", mask="mask")
    for mask in (lengths_mask(2, 3, total=6), lengths_mask(5, 1)):
        x = torch.randn(*mask.shape, 4)
        close(merged(x=x, mask=mask).loss, (student.rnn(x)[0] - teacher.f(x))[mask].square().mean())


def language_model(size, width=8):
    return nn.Sequential(nn.Embedding(size, width), nn.Linear(width, size))


def test_vocabularies_padded_to_100_and_104():
    ids = torch.randint(97, (2, 5))
    for sizes in ((100, 104), (104, 100)):
        teacher, student = map(language_model, sizes)
        merged = merge(teacher, student, ids)
        merged.add_loss(losses.KD(), "output", "output")
        close(merged(ids).loss, losses.KD()(student(ids)[..., :100], teacher(ids)[..., :100]))
        assert "the first 100 classes" in repr(merged)


def test_classes_are_cropped_only_on_evidence_or_request():
    teacher, student, x = nn.Linear(4, 104), nn.Linear(4, 100), torch.randn(2, 4)
    merged = merge(teacher, student, x)
    with pytest.raises(ShapeMismatch, match="vocabulary=100"):
        merged.add_loss(losses.KD(), "output", "output")
    merged.add_loss(losses.KD(), "output", "output", vocabulary=97)
    close(merged(x).loss, losses.KD()(student(x)[:, :97], teacher(x)[:, :97]))


def test_two_tokenisers_of_one_size_that_disagree():
    teacher, student, ids = language_model(20), language_model(20), torch.randint(20, (2, 5))
    merged = merge(teacher, student, ids, data_name_map={"input": lambda ids: 19 - ids})
    with pytest.raises(VocabularyMismatch, match="different token ids"):
        merged.add_loss(losses.KD(), "output", "output")
    merged.add_loss(losses.RKD(), "0", "0")

    ours = {f"t{index}": index for index in range(18)}
    merged = merge(teacher, student, ids)
    with pytest.raises(VocabularyMismatch, match="2 of 18 ids: 3 is 't3' for the student and 't4'"):
        merged.add_loss(
            losses.KD(), "output", "output", vocabulary=(ours, ours | {"t3": 4, "t4": 3})
        )
    merged.add_loss(losses.KD(), "output", "output", vocabulary=(ours, ours | {"added": 18}))
    close(merged(ids).loss, losses.KD()(student(ids)[..., :18], teacher(ids)[..., :18]))


def test_logits_of_a_segmentation_net_have_their_classes_on_axis_one():
    teacher, student, x = nn.Conv2d(4, 3, 1), nn.Conv2d(4, 3, 1), torch.randn(2, 4, 3, 3)
    merged, labels = merge(teacher, student, x), torch.randint(3, (2, 3, 3))
    merged.add_loss(losses.KD(), "output", "output")
    merged.add_loss(losses.CrossEntropy(), "output", target="labels")
    expected = losses.KD(axis=1)(student(x), teacher(x)) + functional.cross_entropy(
        student(x), labels
    )
    close(merged(x, labels=labels).loss, expected)


def test_a_linear_map_between_equal_widths_starts_as_the_identity():
    teacher, student, x = nn.Linear(4, 3), nn.Linear(4, 3), torch.randn(2, 4)
    merged, linear = attached(teacher, student, x, adapter="linear")
    close(merged(x).loss, mse(student(x), teacher(x)))
    assert linear.weight in set(merged.parameters())


def test_a_loss_on_whole_samples_masks_each_side_at_its_own_rate():
    teacher, student, x, mask = frames(1), frames(2), torch.randn(4, 8, 4), lengths_mask(8, 4, 0, 2)
    merged = merge(teacher, student, x)
    merged.add_loss(losses.SP(), "output", "output", mask="mask")
    sides = student(x) * mask[:, None, ::2], teacher(x) * mask[:, None]
    close(merged(x, mask=mask).loss, losses.SP()(*(side[[0, 1, 3]] for side in sides)))
