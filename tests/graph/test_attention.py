"""Queries, keys, values and maps under fused attention, against attention written out."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from distill import losses, merge
from tests.by_hand import Operations, close, is_copied
from tests.models import Net

PARTS = ("query", "key", "value", "attention")


class Fused(nn.Module):
    def __init__(self, heads=2, shared=1, width=8, **options):
        super().__init__()
        self.sizes, self.size, self.options = (
            [width] + [width // shared] * 2,
            width // heads,
            options,
        )
        self.project = nn.Linear(4, sum(self.sizes))

    def parts(self, x):
        return [
            p.unflatten(2, (-1, self.size)).transpose(1, 2)
            for p in self.project(x).split(self.sizes, 2)
        ]

    def forward(self, x, mask=None):
        mask = None if mask is None else mask[:, None, None]
        mixed = functional.scaled_dot_product_attention(*self.parts(x), mask, **self.options)
        return mixed.transpose(1, 2).flatten(2)[..., :4]

    def by_hand(self, x, mask=None):
        query, key, _ = self.parts(x)
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = query @ key.mT * self.options.get("scale", self.size**-0.5)
        if self.options.get("is_causal"):
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None, None], -math.inf)
        return [*self.project(x).split(self.sizes, 2), scores.softmax(3)]


def two_layers(**options):
    def forward(self, x, mask=None):
        return self.second(self.first(x, mask), mask)

    return Net(forward, first=Fused(**options), second=Fused(**options))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.9}, {"heads": 4, "shared": 2, "enable_gqa": True}],
)
def test_parts_of_scaled_dot_product_attention(device, options, live):
    teacher, student = two_layers(**options).to(device), two_layers(**options).to(device)
    merged = merge(teacher, student, torch.randn(2, 3, 4, device=device))
    merged = merged.keep_live() if live else merged
    names = [f"{prefix}first/{part}" for prefix in ("", "teacher_") for part in PARTS]
    for length in (3, 5):
        x = torch.randn(2, length, 4, device=device)
        mask = (
            None
            if "scale" in options
            else torch.arange(length).lt(torch.tensor([[2], [9]])).to(device)
        )
        found = merged.fetch([*names, "output"], x, mask)
        expected = [
            *student.first.by_hand(x, mask),
            *teacher.first.by_hand(x, mask),
            student(x, mask),
        ]
        close(list(found.values()), expected)
        close(
            *(
                torch.autograd.grad(y.square().sum(), student.first.project.weight)
                for y in (found[names[3]], expected[3])
            )
        )
    assert is_copied(merged) != live
    example = merged.fetch(names, torch.randn(2, 3, 4, device=device))
    assert all(merged.variables[name].shape == example[name].shape for name in names)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_first": True},
        {"kdim": 4, "bias": False},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_maps_of_multihead_attention(device, options):
    def forward(self, x, padding, weights=False):
        x = x if self.a.batch_first else x.transpose(0, 1)
        pairs = torch.eye(3, dtype=torch.bool, device=x.device).flip(0).triu(1)
        key = x[..., : self.a.kdim]
        return self.a(x, key, x, padding, weights, pairs, average_attn_weights=False)[weights]

    teacher, student = (
        Net(forward, a=nn.MultiheadAttention(6, 2, **options)).to(device) for _ in range(2)
    )
    inputs = (
        torch.randn(2, 3, 6, device=device),
        torch.tensor([[0, 0, 1], [0, 0, 0]], device=device).bool(),
    )
    found = merge(teacher, student, inputs).fetch(["a/attention", "teacher_a/attention"], *inputs)
    close(list(found.values()), [model(*inputs, True) for model in (student, teacher)])


def test_an_encoder_that_would_take_its_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    teacher, student = (nn.TransformerEncoder(layer, 2) for _ in range(2))
    inputs = {
        "src": torch.randn(2, 3, 8),
        "src_key_padding_mask": torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(),
    }
    own = layer.self_attn(
        *[inputs["src"]] * 3, inputs["src_key_padding_mask"], average_attn_weights=False
    )
    found = merge(teacher, student, inputs).fetch("teacher_layers.0.self_attn/attention", **inputs)
    close(list(found.values()), [own[1]])


def test_only_the_tapped_layer_pays():
    student, x, modes = two_layers(), torch.randn(2, 3, 4), {}
    merged = merge(two_layers(), student, x)
    for name in ("first", "second"):
        student.get_submodule(name).project.register_forward_hook(
            lambda *_, name=name: modes.update({name: len(_get_current_function_mode_stack())})
        )

    def softmaxes(*names):
        with Operations() as seen:
            merged.fetch(["output", "teacher_output", *names], x)
        return sum("softmax" in name for name in seen.names)

    assert softmaxes("first/query", "teacher_first/key") == softmaxes()
    assert softmaxes("second/attention", "teacher_first/attention") == softmaxes() + 2
    merged.fetch("second/attention", x)
    assert modes == {"first": 0, "second": 1}


def test_no_mode_is_left_after_an_interruption():
    student, x = two_layers(), torch.randn(2, 3, 4)
    merged = merge(two_layers(), student, x)

    def interrupt(*_):
        raise KeyboardInterrupt

    student.first.project.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        merged.fetch("first/attention", x)
    assert not _get_current_function_mode_stack()


def test_under_activation_checkpointing():
    student = Net(lambda s, x: checkpoint(s.a, x, use_reentrant=False), a=Fused())
    teacher, x = Net(lambda s, x: s.a(x), a=Fused()), torch.randn(2, 3, 4)
    merged = merge(teacher, student, x)
    merged.add_loss(losses.AttentionMap(), "a/attention", "a/attention")
    merged.add_loss(losses.MSE(), "output", "output")
    pairs = (student.a.by_hand(x)[3], teacher.a.by_hand(x)[3]), (student.a(x), teacher(x))
    expected = sum(functional.mse_loss(*pair) for pair in pairs)
    close(*(torch.autograd.grad(y, list(student.parameters())) for y in (merged(x).loss, expected)))


@pytest.mark.parametrize(("heads", "common"), [((2, 4), 2), ((6, 4), 2), ((3, 4), 1)])
@pytest.mark.parametrize("loss", [losses.AttentionMap(), losses.MSE()])
def test_unequal_head_counts(heads, common, loss):
    student, teacher = (two_layers(heads=count, width=12) for count in heads)
    x, mask = torch.randn(2, 4, 4), torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]]).bool()
    merged = merge(teacher, student, {"x": x, "mask": mask})
    merged.add_loss(loss, "first/attention", "first/attention", mask="mask")
    maps = [
        m.first.by_hand(x, mask)[3].unflatten(1, (common, -1)).mean(2) for m in (student, teacher)
    ]
    pairs = mask[:, :, None] & mask[:, None]
    expected = (maps[0] - maps[1]).movedim(1, -1)[pairs].square().mean()
    close(
        [merged(x=x, mask=mask).loss, merged.to_fx(x=x, mask=mask)(x=x, mask=mask).loss],
        [expected] * 2,
    )
    assert f"heads {heads[0]} and {heads[1]} averaged to {common}" in repr(merged)


def test_hugging_face_maps_equal_its_eager_ones_and_feed_minilm():
    transformers = pytest.importorskip("transformers")

    def bert(width, heads):
        config = transformers.BertConfig(
            vocab_size=20,
            hidden_size=width,
            num_hidden_layers=2,
            num_attention_heads=heads,
            intermediate_size=8,
        )
        return transformers.BertModel(config).eval()

    teacher, student = bert(24, 4), bert(12, 3)
    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])
    inputs = {"input_ids": torch.randint(20, (2, 4)), "attention_mask": mask}
    merged = merge(teacher, student, inputs)
    maps = "encoder.layer.*.attention.self/attention"
    names = [f"encoder.layer.1.attention.self/{part}" for part in PARTS[:3]]
    merged.add_loss(losses.AttentionMap("kl"), maps, maps, mask="attention_mask", name="maps")
    merged.add_loss(losses.MiniLM(), names, names, mask="attention_mask")
    result = merged(**inputs)

    stock = merged.fetch(
        [p + x.replace("/", ".") for p in ("", "teacher_") for x in names], **inputs
    )
    values = list(stock.values())
    close(result.terms["MiniLM"], losses.MiniLM(12)(values[:3], values[3:], mask))
    for model in (student, teacher):
        model.set_attn_implementation("eager")
    own = [
        m(**inputs, output_attentions=True).attentions[1].mean(1, keepdim=True)
        for m in (student, teacher)
    ]
    close(result.terms["maps/" + maps.replace("*", "1")], losses.AttentionMap("kl")(*own, mask))
