"""`reloads` against a real `from_pretrained`, and students of encoder-decoder models."""

import pytest
import torch

import distill
from distill.data import Splits
from distill.pruning.scratch import reinitialise
from tests.by_hand import close
from tests.pruning.test_sequences import TEXT_MODELS, language_model, sentences

transformers = pytest.importorskip("transformers")
SIZES = {"intermediate_size": 96, "num_key_value_heads": 3, "head_dim": 8}
LAYERS = {"layers": {"transformer.h": [1, 2]}}


def gpt2(**options):
    return TEXT_MODELS["gpt2"](num_hidden_layers=3, initializer_range=0.2, **options)


@pytest.mark.parametrize(
    ("make", "amount", "expected"),
    [
        (lambda: language_model("Gemma", **SIZES), {"ratio": 0.35}, False),
        (lambda: language_model("Gemma", **SIZES), {"ratio": {"mlp": 0.5}}, True),
        (lambda: language_model("Bloom", initializer_range=0.2), {"ratio": 0.25}, False),
        (lambda: gpt2(scale_attn_by_inverse_layer_idx=True), LAYERS, False),
        (gpt2, LAYERS, True),
        (lambda: gpt2().bfloat16(), {"ratio": 0.35}, True),
    ],
)
def test_reloads_says_what_from_pretrained_does(make, amount, expected, tmp_path):
    model, batch = make(), sentences(6)
    pruned = distill.prune(model, batch, **amount)
    state = torch.get_rng_state()
    assert pruned.reloads is expected and torch.equal(state, torch.get_rng_state())
    assert pruned.model.training and ("cannot express" in str(pruned)) is not expected
    pruned.model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    logits = [variant.eval()(**batch).logits for variant in (loaded, pruned.model)]
    assert torch.allclose(*logits, atol=1e-6) is expected


class Windowed(transformers.PreTrainedModel):
    """Its odd layers clip long inputs, which the config does not say."""

    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = torch.nn.Sequential(*map(Clipping, range(config.num_hidden_layers)))
        self.post_init()

    def forward(self, x):
        return self.layers(x)


class Clipping(torch.nn.Module):
    def __init__(self, position):
        super().__init__()
        self.window, self.layer = 100 if position % 2 else None, torch.nn.Linear(4, 4)

    def forward(self, x):
        return x + self.layer(x[:, : self.window]).mean(1, keepdim=True)


@pytest.mark.parametrize(("kept", "expected"), [([0, 1], True), ([0, 2], False)])
def test_a_difference_that_the_example_is_too_short_for_counts(kept, expected):
    model = Windowed(transformers.BertConfig(num_hidden_layers=3))
    assert distill.prune(model, torch.randn(2, 5, 4), layers={"layers": kept}).reloads is expected


def translator(family):
    tokens = {"vocab_size": 50, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
    if family == "T5":
        sizes = {"num_layers": 3, "num_heads": 2, "d_kv": 8, "d_ff": 32}
    else:
        each_side = {"layers": 3, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{x}": n for side in ("encoder", "decoder") for x, n in each_side.items()}
        sizes |= {"bos_token_id": 1, "eos_token_id": 2}
    if family == "Whisper":
        sizes |= {"num_mel_bins": 4, "max_source_positions": 4, "begin_suppress_tokens": None}
    config = getattr(transformers, f"{family}Config")(**tokens, **sizes)
    return getattr(transformers, f"{family}ForConditionalGeneration")(config)


def pair(family):
    source = {"input_ids": torch.randint(3, 50, (7,))}
    if family == "Whisper":
        source = {"input_features": torch.randn(4, 8)}
    return source | {"decoder_input_ids": torch.randint(3, 50, (5,))}


@pytest.mark.parametrize(
    ("family", "side"),
    [("T5", "decoder"), ("T5", "encoder"), ("Bart", "encoder"), ("Whisper", "decoder")],
)
def test_one_side_loses_layers_trains_and_exports(family, side, tmp_path):
    stack = "{}.block" if family == "T5" else "model.{}.layers"
    teacher, samples = translator(family), [pair(family) for _ in range(8)]
    trainer = distill.Trainer(
        teacher,
        distill.Pruning(layers={stack.format(side): 0.34}, batches=1),
        Splits(train=samples[:4], validation=samples[4:]),
        losses=lambda merged: merged.add_loss(distill.losses.KD(), "output", "output"),
        output_dir=tmp_path,
        batch_size=4,
        max_steps=1,
        progress=False,
    )
    trainer.fit()
    loaded = type(teacher).from_pretrained(trainer.export("huggingface"))
    depths = {x: len(loaded.get_submodule(stack.format(x))) for x in ("encoder", "decoder")}
    assert depths == {"encoder": 3, "decoder": 3} | {side: 2}
    batch = torch.utils.data.default_collate(samples)
    close(loaded(**batch).logits, trainer.student.cpu().eval()(**batch).logits)


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_one_sides_width_leaves_the_others_in_the_config(side):
    batch = torch.utils.data.default_collate([pair("Bart")] * 2)
    pruned = distill.prune(translator("Bart"), batch, {f"model.{side}.*.fc1": 0.5})
    widths = {x: getattr(pruned.model.config, f"{x}_ffn_dim") for x in ("encoder", "decoder")}
    assert widths == {"encoder": 32, "decoder": 32} | {side: 16} and pruned.reloads


@pytest.mark.parametrize("name", ["gpt2", "grouped", "vit"])
def test_a_student_from_scratch_keeps_nothing_of_the_teachers(name):
    model = distill.models.ViT(32, 2, 4, side=8) if name == "vit" else TEXT_MODELS[name]()
    with torch.no_grad():
        before = [weight.normal_().clone() for weight in model.parameters()]
    reinitialise(model)
    assert not any((x == y).any() for x, y in zip(before, model.parameters(), strict=True))


def test_a_run_warns_of_a_student_that_will_not_reload_and_refuses_to_export_it(tmp_path, capsys):
    samples = [{"input_ids": ids} for ids in torch.randint(1, 50, (8, 6))]
    trainer = distill.Trainer(
        language_model("Gemma", num_hidden_layers=1, **SIZES),
        distill.Pruning(batches=1),
        Splits(train=samples[:4], validation=samples[4:]),
        output_dir=tmp_path,
    )
    trainer.prune()
    assert "cannot express" in capsys.readouterr().err
    with pytest.raises(distill.errors.ExportError, match="plan.json"):
        trainer.export("huggingface")
