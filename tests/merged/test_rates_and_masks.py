"""Frame rates and masks hold at any length, whatever length the example had."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from distill import losses, merge
from distill.errors import ShapeMismatch
from tests.by_hand import close
from tests.merged.test_adapters import Patches, lengths_mask
from tests.models import Net

mse = functional.mse_loss


def layer_with_stride(stride):
    kernel = random.randint(stride, stride + 3)
    return random.choice(
        [
            nn.Conv1d(3, 3, kernel, stride),
            nn.Conv1d(3, 3, kernel, stride, dilation=2),
            nn.MaxPool1d(kernel, stride),
            nn.AvgPool1d(kernel, stride),
            Net(lambda s, x: x[..., ::stride]),
            Net(lambda s, x: x.unfold(2, kernel, stride).mean(3)),
            Net(lambda s, x: s.c(x[:, :, None])[:, :, 0], c=nn.Conv2d(3, 3, (1, kernel), stride)),
        ]
    )


def encoder(strides):
    body = nn.Sequential(nn.Conv1d(3, 3, 1), *map(layer_with_stride, strides))
    return Net(lambda s, x: s.body(x).sum(), body=body)


def by_hand(models, strides, x):
    """Both at the input's rate, and then averaged over each whole frame of the coarser one."""
    sides = [m.body(x).repeat_interleave(n, 2) for m, n in zip(models, strides, strict=True)]
    count = min(side.shape[2] for side in sides) // max(strides)
    cut = (side[..., : count * max(strides)].unflatten(2, (count, max(strides))) for side in sides)
    return torch.sub(*(side.mean(3) for side in cut))


@pytest.mark.parametrize("seed", range(40))
def test_random_encoders_keep_their_rate_at_any_length_and_padding(seed):
    random.seed(seed)
    layers = [random.choices([1, 2, 2, 3], k=random.randint(1, 2)) for _ in range(2)]
    models, strides = list(map(encoder, layers)), list(map(math.prod, layers))
    merged = merge(*models, torch.randn(2, 3, random.choice([53, 61, 300])))
    merged.add_loss(losses.MSE(), "body", "body", name="plain")
    merged.add_loss(losses.MSE(), "body", "body", name="masked", mask="mask")
    for length in (53, 58, 401):
        x, lengths = torch.randn(2, 3, length), (length - 3, 47)
        terms = merged(x, mask=lengths_mask(*lengths, total=length)).terms
        close(terms["plain"], by_hand(models, strides, x).square().mean())
        alone = [by_hand(models, strides, x[None, i, :, :n]) for i, n in enumerate(lengths)]
        close(terms["masked"], torch.cat(alone, 2).square().mean())


def test_equal_lengths_on_a_short_example_do_not_hide_the_rate():
    models = [Net(lambda s, x: s.body(x).sum(), body=nn.Conv1d(3, 3, *x)) for x in ((4, 1), (2, 2))]
    merged = merge(*models, torch.randn(2, 3, 5))
    merged.add_loss(losses.MSE(), "body", "body")
    for x in (torch.randn(2, 3, 5), torch.randn(2, 3, 40)):
        close(merged(x).loss, by_hand(models, (1, 2), x).square().mean())


def test_stacked_frames():
    def stacked(self, x):
        frames = x.mT[:, : x.shape[2] // 3 * 3]
        return self.f(frames.reshape(len(x), -1, 9)).mT

    bodies = nn.Conv1d(3, 3, 6), Net(stacked, f=nn.Linear(9, 3))
    models = [Net(lambda s, x: s.body(x).sum(), body=body) for body in bodies]
    merged, x = merge(*models, torch.randn(2, 3, 11)), torch.randn(2, 3, 17)
    merged.add_loss(losses.MSE(), "body", "body")
    close(merged(x).loss, by_hand(models, (1, 3), x).square().mean())


def test_a_side_that_is_pooled_to_a_fixed_size_spans_the_other():
    teacher, student = (
        nn.Conv1d(3, 3, 1),
        nn.Sequential(nn.Conv1d(3, 3, 1), nn.AdaptiveAvgPool1d(16)),
    )
    merged, x = merge(teacher, student, torch.randn(2, 3, 64)), torch.randn(2, 3, 59)
    merged.add_loss(losses.MSE(), "output", "output")
    close(merged(x).loss, mse(student(x), functional.adaptive_avg_pool1d(teacher(x), 16)))


def test_a_stride_that_follows_the_inputs_length():
    def segments(self, x):
        return self.c(x).unflatten(2, (8, -1)).mean(3)

    teacher, student = nn.Conv1d(3, 3, 1), Net(segments, c=nn.Conv1d(3, 3, 1))
    merged, x = merge(teacher, student, torch.randn(2, 3, 64)), torch.randn(2, 3, 72)
    merged.add_loss(losses.MSE(), "output", "output")
    close(merged(x).loss, mse(student(x), functional.avg_pool1d(teacher(x), 9)))


def test_patches_follow_a_map_that_turns_from_wide_to_tall():
    teacher, student = Patches(4, 1), nn.Conv2d(4, 5, 4, 4)
    merged, x = merge(teacher, student, torch.randn(2, 4, 8, 12)), torch.randn(2, 4, 12, 8)
    merged.add_loss(losses.MSE(), "output", "output")
    close(merged(x).loss, mse(student(x), teacher.as_map(x)))


def router(width, by_step=False):
    def forward(self, x):
        hidden = self.embed(x).transpose(0, 1) if by_step else self.embed(x)
        return self.gate(hidden.reshape(-1, width).tanh())

    return Net(forward, embed=nn.Linear(4, width), gate=nn.Linear(width, 3))


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("loss", [losses.KD(), losses.MSE(), mse])
@pytest.mark.parametrize("example", [(2, 5), (1, 4), (3, 3), (2, 1)])
def test_flattened_tokens_take_a_mask_of_batch_and_tokens(by_step, loss, example):
    teacher, student = router(6, by_step), router(5, by_step)
    merged = merge(teacher, student, torch.randn(*example, 4))
    merged.add_loss(loss, "gate", "gate", mask="mask", name="tokens")
    merged.add_loss(loss, "gate", "gate", mask="mask:any", name="samples")
    for mask in (lengths_mask(4, 0, 2), lengths_mask(1, 3, 0), lengths_mask(2, total=4)):
        x = torch.randn(*mask.shape, 4)
        expected = {
            name: loss(student(x[keep][None]), teacher(x[keep][None]))
            for name, keep in (("tokens", mask), ("samples", mask.any(1, True).expand_as(mask)))
        }
        close(merged(x, mask=mask).terms, expected)


def test_rows_that_are_flattened_in_two_orders_are_refused():
    merged = merge(router(6, by_step=True), router(5), torch.randn(2, 5, 4))
    with pytest.raises(ShapeMismatch, match="sample by sample"):
        merged.add_loss(losses.KD(), "gate", "gate")


def test_a_square_mask_is_laid_out_like_the_others():
    """The inputs are sequence first, and the mask batch first, as a key padding mask is."""

    class Recurrent(nn.GRU):
        def forward(self, x, mask):
            return super().forward(x)[0]

    teacher, student = Recurrent(4, 3), Recurrent(4, 3)
    oblong = torch.randn(4, 2, 4), lengths_mask(4, 2)
    x, mask = square = torch.randn(3, 3, 4), lengths_mask(1, 3, 2)
    merged = merge(teacher, student, oblong)
    merged.add_loss(losses.MSE(), "output", "output", mask="mask")
    close(merged(x, mask).loss, (student(x, mask) - teacher(x, mask))[mask.T].square().mean())

    merged = merge(teacher, student, square)
    merged.add_loss(losses.MSE(), "output", "output", mask="mask")
    merged(*square)
    with pytest.raises(ShapeMismatch, match="an earlier, square one"):
        merged(*oblong)
