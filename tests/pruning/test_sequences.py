"""Heads, widths, recurrent units and layers."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import distill
from distill.errors import InputError, Unsupported
from tests.by_hand import close
from tests.pruning.by_hand import Wired, exactly, noise, stirred


class Attention(nn.Module):
    """With a fused QKV, and as many heads as each is wide."""

    def __init__(self, width, fused, derives):
        super().__init__()
        self.num_heads, self.head_dim, self.attn_dim = 4, 4, width
        self.fused, self.derives = fused, derives
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        each = width // self.num_heads if self.derives else self.head_dim
        qkv = self.qkv(self.norm(x)).view(batch, length, 3, self.num_heads, each)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value)
        else:
            mixed = (query @ key.mT / math.sqrt(each)).softmax(-1) @ value
        return x + self.out(mixed.transpose(1, 2).reshape(batch, length, self.attn_dim))


@pytest.mark.parametrize("fused", [True, False])
def test_heads_go_from_a_fused_qkv_and_python_sizes_follow(fused):
    model = nn.Sequential(nn.Linear(3, 16), Attention(16, fused, False), nn.Linear(16, 2))
    ratios = {"heads": 0.5, "residual": 0.25}
    own = exactly(model, noise(2, 4, 3), noise(3, 7, 3), ratio=ratios).model[1]
    assert (own.num_heads, own.head_dim, own.attn_dim) == (2, 4, 8)
    assert own.norm.normalized_shape == (12,) and own.qkv.weight.shape == (24, 12)
    assert all(type(size) is int for size in (own.num_heads, *own.norm.normalized_shape))


@pytest.mark.parametrize("fused", [True, False])
def test_heads_that_are_derived_from_the_width_go_with_it(fused):
    model = nn.Sequential(nn.Linear(3, 16), Attention(16, fused, True), nn.Linear(16, 2))
    pruned = exactly(model, noise(2, 4, 3), noise(3, 7, 3), ratio={"heads": 0.25})
    assert [(x.kinds, x.parts) for x in pruned.groups] == [(("heads", "residual"), 4)]
    assert pruned.model[1].qkv.weight.shape == (36, 12)


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_stock_transformer(batch_first, monkeypatch):
    core = nn.Transformer(24, 6, 1, 1, 32, batch_first=batch_first)
    parts = {"embed": nn.Linear(3, 24), "core": core, "head": nn.Linear(24, 2)}
    model = Wired(lambda m, x: m.head(m.core(m.embed(x), m.embed(x).tanh())), **parts)
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)  # for the reference
    student = exactly(model, noise(2, 5, 3), noise(4, 3, 3), ratio=0.5).model
    monkeypatch.undo()
    attention = student.core.decoder.layers[0].multihead_attn
    assert (student.core.d_model, attention.num_heads, attention.head_dim) == (12, 3, 4)
    x = noise(2, 5, 3)
    with torch.no_grad():
        fast = student(x)
    close(fast, student(x).detach())


@pytest.mark.parametrize("read", ["steps", "finals", "packed"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 12, 3, bidirectional=True, dropout=0.5),
        lambda: nn.LSTM(8, 20, 2, bidirectional=True, proj_size=12),
        lambda: nn.GRU(8, 12, 2, bidirectional=True, bias=False),
        lambda: nn.RNN(8, 12, 1, bidirectional=True),
    ],
)
def test_stacked_bidirectional_rnns(make, read):
    def tag(m, ids):
        x = m.embed(ids)
        if read == "packed":
            packed = pack_padded_sequence(x, (ids > 0).sum(0), enforce_sorted=False)
            return m.head(pad_packed_sequence(m.rnn(packed)[0])[0])
        steps, finals = m.rnn(x)
        last = finals[0] if isinstance(finals, tuple) else finals
        return m.head(steps if read == "steps" else torch.cat([last[-2], last[-1]], 1))

    model = Wired(tag, embed=nn.Embedding(9, 8), rnn=make(), head=nn.Linear(24, 3))
    ids = torch.tensor([[1, 2], [3, 4], [0, 5]])
    pruned = exactly(model, ids, torch.randint(1, 9, (7, 3)), ratio=0.5)
    assert (pruned.model.rnn.input_size, pruned.model.head.in_features) == (4, 12)
    assert pruned.model.rnn.hidden_size == model.rnn.hidden_size // 2
    kept = [pruned.plan.kept[f"rnn.weight_hh_l0{way}"][1] for way in ("", "_reverse")]
    assert (kept[0] == kept[1]) == (read == "finals")


def looped(m, x):
    state = x.new_zeros(len(x), m.width)
    carried = (state, state) if isinstance(m.cell, nn.LSTMCell) else state
    for step in x.unbind(1):
        carried = m.cell(step, carried)
    return m.head(carried[0] if isinstance(carried, tuple) else carried)


def gated(m, x, state):
    keep, new = (m.read(x) + m.recur(state)).chunk(2, 1)
    return keep.sigmoid() * new.tanh()


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTMCell(3, 12),
        lambda: nn.GRUCell(3, 12),
        lambda: nn.RNNCell(3, 12),
        lambda: Wired(gated, read=nn.Linear(3, 24), recur=nn.Linear(12, 24)),
    ],
)
def test_state_carried_round_a_loop_even_of_one_trip(make, length):
    model = Wired(looped, width=12, cell=make(), head=nn.Linear(12, 2))
    student = exactly(model, noise(2, length, 3), noise(3, 9, 3), ratio=0.5).model
    assert student.width == 6 == getattr(student.cell, "hidden_size", 6)


def test_control_flow_ops():
    def branching(m, x):
        x = torch.cond(x.sum() > 0, lambda y: m.a(y), lambda y: m.b(y), (x,))
        trips, x = torch.while_loop(
            lambda n, _: n < 3, lambda n, y: (n + 1, m.again(y).tanh()), (torch.tensor(0), x)
        )
        return m.head(x) * trips

    parts = {"a": nn.Linear(3, 8), "b": nn.Linear(3, 8), "again": nn.Linear(8, 8)}
    model, x = Wired(branching, head=nn.Linear(8, 2), **parts), noise(2, 3).abs()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert exactly(model, x, -x, ratio=0.5).model.b.out_features == 4


def language_model(family, head="ForCausalLM", **sizes):
    library = pytest.importorskip("transformers")
    sizes |= {"vocab_size": 50, "hidden_size": 48, "num_attention_heads": 6, "pad_token_id": 0}
    config = getattr(library, f"{family}Config")(**{"num_hidden_layers": 2, **sizes})
    return getattr(library, family + head)(config)


def sentences(length):
    ids = torch.randint(1, 50, (2, length))
    return {
        "input_ids": ids,
        "attention_mask": torch.arange(length) < torch.tensor([[length], [3]]),
    }


TEXT_MODELS = {
    "bert": lambda **x: language_model(
        "Bert", "ForSequenceClassification", intermediate_size=96, **x
    ),
    "tied": lambda **x: language_model("Bert", "ForMaskedLM", intermediate_size=96, **x),
    "gpt2": lambda **x: language_model("GPT2", "LMHeadModel", **x),
    "grouped": lambda **x: language_model(
        "Llama", intermediate_size=96, num_key_value_heads=3, **x
    ),
    "one key": lambda **x: language_model(
        "Llama", intermediate_size=96, num_key_value_heads=1, **x
    ),
    "qwen": lambda **x: language_model("Qwen2", intermediate_size=96, num_key_value_heads=3, **x),
}


def assert_reloads(pruned, folder):
    assert pruned.reloads
    pruned.model.save_pretrained(folder)
    loaded, batch = type(pruned.model).from_pretrained(folder), sentences(6)
    close(loaded.double()(**batch).logits, pruned.model.eval()(**batch).logits)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_hugging_face_models_lose_heads_and_width_and_reload(name, attention, tmp_path):
    model = TEXT_MODELS[name](attn_implementation=attention)
    ids = torch.randint(1, 50, (2, 5))
    pruned = exactly(model, ids, sentences(8), tolerance=1e-5)  # Llama's norm is in float32
    student = pruned.model
    assert (student.config.hidden_size, student.config.num_attention_heads) == (32, 4)
    assert (model.config.hidden_size, model.config.num_attention_heads) == (48, 6)
    if name in ("tied", "gpt2"):
        assert student.get_output_embeddings().weight is student.get_input_embeddings().weight
    student.set_attn_implementation("sdpa")
    assert_reloads(pruned, tmp_path)


def test_a_pruned_language_model_generates_with_its_cache():
    student = distill.prune(stirred(TEXT_MODELS["grouped"]()), sentences(5)).model
    options = {"max_new_tokens": 5, "do_sample": False}
    ids = torch.randint(1, 50, (1, 4))
    assert torch.equal(*(student.generate(ids, use_cache=x, **options) for x in (True, False)))


def test_uneven_layers_say_that_the_config_cannot_express_them():
    pruned = exactly(TEXT_MODELS["bert"](), sentences(5), ratio={"*layer.0.intermediate": 0.5})
    assert not pruned.reloads and "cannot express" in str(pruned)


@pytest.mark.parametrize("name", ["bert", "gpt2", "qwen"])
def test_whole_layers_go_and_the_rest_are_renumbered(name, tmp_path):
    model, batch = stirred(TEXT_MODELS[name](num_hidden_layers=5)), sentences(6)
    pruned = distill.prune(model, batch, layers=0.4)
    ((stack, kept),) = pruned.plan.layers.items()
    assert kept == [0, 2, 4] and not pruned.plan.kept
    assert pruned.plan.origin(f"{stack}.1.x") == f"{stack}.2.x"
    assert pruned.model.config.num_hidden_layers == 3 == len(pruned.model.get_submodule(stack))
    for layer in (1, 3):
        model.get_submodule(stack)[layer].register_forward_hook(lambda _, args, __: args[0])
    close(pruned.model(**batch).logits, model(**batch).logits)
    assert_reloads(pruned, tmp_path)


def test_layers_and_widths_go_together_under_a_budget_of_the_whole(tmp_path):
    model = stirred(TEXT_MODELS["bert"](num_hidden_layers=4))
    pruned = distill.prune(model, sentences(5), layers={"bert.encoder.layer": [1, 3]}, flops=0.3)
    assert 0.2 < pruned.shares["flops"] <= 0.3
    name = "bert.encoder.layer.{}.output.dense.bias"
    kept = pruned.plan.kept[name.format(1)][0]
    close(pruned.model.state_dict()[name.format(1)], model.state_dict()[name.format(3)][kept])
    assert_reloads(pruned, tmp_path)


def block(scale=1.0):
    return Wired(lambda m, x: x + m.scale * m.layer(x).tanh(), layer=nn.Linear(4, 4), scale=scale)


def test_with_batches_the_layers_that_do_least_go():
    model = nn.Sequential(*map(block, (1.0, 1.0, 0.01, 0.02, 1.0)))
    plan = distill.prune(model, torch.randn(2, 4), layers=0.4, batches=[torch.randn(9, 4)]).plan
    assert plan.layers == {"": [0, 1, 4]} and plan.origin("2.layer") == "4.layer"


def test_a_block_that_changes_the_shape_stays():
    model = distill.models.ResNet(20)
    plan = distill.prune(model, torch.randn(1, 3, 8, 8), layers=0.5).plan
    assert plan.layers == {"stages.0": [2], "stages.1": [0], "stages.2": [0]}
    with pytest.raises(InputError, match=r"with \[0\] among them"):
        distill.prune(model, torch.randn(1, 3, 8, 8), layers={"stages.1": [1, 2]})
    with pytest.raises(InputError, match="Nearest: stages.1"):
        distill.prune(model, torch.randn(1, 3, 8, 8), layers={"stage.1": 0.5})


def test_layers_that_the_code_counts_on_are_refused():
    def indexed(m, x):
        return m.blocks[2](m.blocks[1](m.blocks[0](x)))

    model = Wired(indexed, blocks=nn.ModuleList(block() for _ in range(3)))
    with pytest.raises(Unsupported, match="counts on their number"):
        distill.prune(model, torch.randn(2, 4), layers=0.34)
    with pytest.raises(Unsupported, match="no repeated layers"):
        distill.prune(block(), torch.randn(2, 4), layers=0.5)
