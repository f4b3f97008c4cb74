"""match() and add_default_losses(), on models of many families."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from distill import DistillError, losses, merge, models
from distill.models import ResNet, RowRNN, ViT
from tests.by_hand import close
from tests.models import MLP, Net
from tests.pruning.test_sequences import TEXT_MODELS

LABELS = torch.tensor([0, 1, 1, 0])


def images():
    return {"x": torch.randn(4, 3, 64, 64)}


def text():
    mask = (torch.arange(9) < torch.tensor([[8], [5], [3], [7]])).long()
    return {"input_ids": torch.randint(1, 50, (4, 9)) * mask, "attention_mask": mask}


def vision(name, **options):
    return pytest.importorskip("torchvision").models.get_model(name, num_classes=2, **options)


def vit(**options):
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 64, "embed_dim": 24, "depth": 8, "num_classes": 2}
    return timm.create_model("vit_tiny_patch16_224", **sizes | options)


def bert(layers, width):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 4,
        intermediate_size=width,
        initializer_range=0.3,
    )
    return transformers.BertForSequenceClassification(config)


def gpt(layers, size):
    transformers = pytest.importorskip("transformers")
    ids = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=size, n_embd=8, n_layer=layers, n_head=2, **ids)
    return transformers.GPT2LMHeadModel(config)


class BiLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(50, 8), nn.Dropout(0.1), nn.Linear(12, 2)
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask):
        lengths = attention_mask.sum(1).cpu()
        _, (last, _) = self.lstm(pack_padded_sequence(self.embed(input_ids), lengths, True, False))
        return self.head(self.drop(torch.cat([last[-2], last[-1]], 1)))


class Loop(nn.Module):
    def __init__(self, cell, width):
        super().__init__()
        self.cell, self.head = cell(4, width), nn.Linear(width, 2)

    def forward(self, x):
        state = None
        for frame in x.unbind(1):
            state = self.cell(frame, state)
        return self.head(state[0] if isinstance(state, tuple) else state)


class WrittenOut(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.read, self.keep = nn.Linear(4, width), nn.Linear(width, width)
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        state = x.new_zeros(len(x), self.keep.in_features)
        for frame in x.unbind(1):
            state = torch.tanh(self.read(frame) + self.keep(state))
        return self.head(state)


def each(student, teacher, ours, theirs):
    return [(student.format(a), teacher.format(b)) for a, b in zip(ours, theirs, strict=True)]


# The teacher, the student, their inputs, and the pairs that an expert would pick before the output.
FAMILIES = {
    "ResNet-50 to MobileNet": (
        lambda: (vision("resnet50"), vision("mobilenet_v2"), images()),
        [
            *each("features{}", "layer{}", (".3", ".6", ".13", ""), (1, 2, 3, 4)),
            ("classifier:input", "fc:input"),
        ],
    ),
    "ViT to ResNet": (
        lambda: (vit(reg_tokens=4), vision("resnet18"), images()),
        [*each("layer{}", "blocks.{}", (1, 2, 3, 4), (1, 3, 5, 7)), ("fc:input", "fc_norm")],
    ),
    "ResNet to ViT": (
        lambda: (vision("resnet18"), vit(depth=4), images()),
        [*each("blocks.{}", "layer{}", range(4), (1, 2, 3, 4)), ("fc_norm", "fc:input")],
    ),
    "BERT 12 to 4": (
        lambda: (bert(12, 24), bert(4, 12), text()),
        [
            *each(*["bert.encoder.layer.{}"] * 2, range(4), (2, 5, 8, 11)),
            ("bert[pooler_output]",) * 2,
        ],
    ),
    "transformer to BiLSTM": (
        lambda: (bert(4, 24), BiLSTM(), text()),
        [
            *each("lstm{}", "bert.encoder.layer.{}", ("/layer0", "[0]"), (1, 3)),
            ("drop:input", "bert[pooler_output]"),
        ],
    ),
    "transformer to two LSTMs side by side": (
        lambda: (bert(4, 24), models.BiLSTM(50, 4, 6), text()),
        [("/cat", "bert.encoder.layer.3"), ("drop@1:input", "bert[pooler_output]")],
    ),
    "LSTM loop to GRU loop": (
        lambda: (Loop(nn.LSTMCell, 8), Loop(nn.GRUCell, 5), {"x": torch.randn(4, 6, 4)}),
        [("cell", "cell[0]"), ("head:input", "head:input")],
    ),
    "LSTM loops, by role": (
        lambda: (Loop(nn.LSTMCell, 8), Loop(nn.LSTMCell, 5), {"x": torch.randn(4, 6, 4)}),
        [("cell[0]", "cell[0]"), ("cell[1]", "cell[1]"), ("head:input", "head:input")],
    ),
    "a cell written out": (
        lambda: (WrittenOut(8), WrittenOut(5), {"x": torch.randn(4, 6, 4)}),
        [("/tanh", "/tanh"), ("head:input", "head:input")],
    ),
    "our ResNets, by resolution": (
        lambda: (
            ResNet(14, (4, 6, 8), classes=2),
            ResNet(6, (2, 4), classes=2, stride=2),
            {"images": torch.randn(4, 3, 16, 16)},
        ),
        [("stages.0", "stages.1"), ("stages", "stages"), ("head:input", "head:input")],
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("labelled", [False, True])
def test_the_default_recipe_pairs_like_an_expert_and_trains(device, family, labelled):
    build, expected = FAMILIES[family]
    teacher, student, inputs = build()
    inputs = {name: x.to(device) for name, x in inputs.items()}
    merged = merge(teacher.to(device), student.to(device), inputs)
    pairs = merged.add_default_losses("labels") if labelled else merged.add_default_losses()
    assert [pair[:2] for pair in pairs[:-1]] == expected and pairs[-1].student.startswith("output")
    assert all(pair.reason for pair in pairs) and pairs == merged.match()

    inputs |= {"labels": LABELS.to(device)} if labelled else {}
    optimizer, history = torch.optim.Adam(merged.parameters(), lr=1e-3), []
    for _ in range(5):
        torch.manual_seed(0)  # the same dropout
        result = merged(**inputs)
        optimizer.zero_grad()
        result.loss.backward()
        optimizer.step()
        history.append(result.terms)
    assert ("task" in result.terms) == labelled and not result.skipped
    assert all(x.grad is not None and x.grad.isfinite().all() for x in merged.parameters())
    assert all(history[-1][name] < first for name, first in history[0].items() if "hint" in name)


@pytest.mark.parametrize("family", ["BERT 12 to 4", "transformer to BiLSTM"])
def test_padding_changes_no_term_of_the_recipe(family):
    teacher, student, inputs = FAMILIES[family][0]()
    merged = merge(teacher, student.eval(), inputs)
    merged.add_default_losses()
    longer = {name: nn.functional.pad(x, (0, 5)) for name, x in inputs.items()}
    longer["input_ids"] += 7 * (1 - longer["attention_mask"])
    close(merged(**longer).terms, merged(**inputs).terms, rtol=1e-3, atol=1e-5)


def test_a_language_model_gets_its_own_loss_and_the_shared_vocabulary():
    teacher, student, inputs = gpt(4, 56), gpt(2, 50).eval(), text()
    merged = merge(teacher, student, inputs)
    merged.add_default_losses("labels")
    terms, own = (
        merged(**inputs, labels=inputs["input_ids"]).terms,
        student(**inputs, labels=inputs["input_ids"]),
    )
    kd = losses.KD(1)(
        own.logits, teacher.eval()(**inputs).logits[..., :50], inputs["attention_mask"]
    )
    close([terms["task"], terms["logits"]], [own.loss, kd])
    assert "output" not in terms


def test_with_another_tokeniser_only_whole_samples_are_paired():
    merged = merge(
        bert(2, 8), BiLSTM(), text(), data_name_map={"input_ids": lambda input_ids: input_ids // 2}
    )
    assert [pair.student for pair in merged.match()] == ["drop:input", "output"]


def test_a_softmax_is_looked_through_and_other_classes_are_left_alone():
    x = torch.randn(4, 4)
    merged = merge(
        nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 3), nn.Softmax(1)), MLP(), x
    )
    assert merged.match()[-1][:2] == ("output", "2")
    merged = merge(MLP(9, classes=7), MLP(), x)
    merged.add_default_losses("labels")
    assert list(merged(x, labels=LABELS).terms) == ["task", "hint_1"]


def test_every_output_is_taught_and_masked_logits_stay_finite():
    def forward(self, x):
        start, end = self.f(x).chunk(2, 1)
        return {"start": start.masked_fill(x[:, :3] > 1, -torch.inf), "end": end}

    x = torch.randn(16, 4).index_fill(1, torch.tensor(0), 0)
    merged = merge(*(Net(forward, f=nn.Linear(4, 6)) for _ in range(2)), x)
    merged.add_default_losses()
    result = merged(x)
    assert list(result.terms) == ["logits", "logits_2", "output_2"]
    assert result.output["start"].isinf().any() and result.loss < 100


def test_a_detector_is_taught_its_feature_pyramid():
    def detector():
        detection = pytest.importorskip("torchvision").models.detection
        return detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2)

    targets = [{"boxes": torch.tensor([[2.0, 2, 30, 30]]), "labels": torch.tensor([1])}] * 2
    inputs = {"images": list(torch.rand(2, 3, 32, 32)), "targets": targets}
    merged = merge(detector(), detector(), inputs)
    pairs = merged.add_default_losses("targets")
    assert [pair[:2] for pair in pairs] == each("backbone[{}]", "backbone[{}]", range(5), range(5))
    result = merged(**inputs)
    close(result.terms["task"], sum(result.output.values()))
    assert merged.eval()(**inputs).counts["task"] == 0


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_regression_student_learns_the_teachers_values(outputs):
    teacher, student, x = (
        MLP(16, outputs).eval(),
        nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, outputs)),
        torch.randn(64, 4),
    )
    nn.init.constant_(teacher.head.bias, 2)
    merged = merge(teacher, student, x)
    merged.add_default_losses()
    optimizer = torch.optim.Adam(merged.parameters(), lr=0.01)
    for _ in range(200):
        optimizer.zero_grad()
        merged(x).loss.backward()
        optimizer.step()
    assert (student(x) - teacher(x)).square().mean() < 0.02


def test_similarity_finds_where_a_students_layers_came_from():
    def layer():
        return nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU())

    teacher = nn.Sequential(*(layer() for _ in range(8)))
    student = nn.Sequential(
        *(nn.Sequential(*copy.deepcopy(teacher[a:b])) for a, b in ((0, 1), (1, 4), (4, 6)))
    )
    merged, state = merge(teacher, student, torch.randn(2, 16)), copy.deepcopy(student.state_dict())
    assert [pair.teacher for pair in merged.match()[:3]] == ["2", "5", "7"]
    loader = [[torch.randn(32, 16), torch.zeros(32)] for _ in range(3)]
    random = torch.get_rng_state()
    for pairs in (merged.match(loader), merged.match(loader, student="*", teacher="*")):
        assert [pair.teacher for pair in pairs[:3]] == ["0", "3", "5"]
        assert "CKA 1.00" in pairs[0].reason
    assert student.training and torch.equal(random, torch.get_rng_state())
    close(student.state_dict(), state)


@pytest.mark.parametrize("family", ["ResNet to ViT", "transformer to BiLSTM"])
def test_similarity_across_families_keeps_the_order_of_depth(device, family):
    teacher, student, inputs = FAMILIES[family][0]()
    merged = merge(teacher, student, inputs).to(device)
    pairs = merged.add_default_losses(batches=[inputs | {"labels": LABELS}])
    order = [
        list(merged.variables).index("teacher_" + x.teacher) for x in pairs if "CKA" in x.reason
    ]
    assert len(order) > 1 and order == sorted(set(order))


def test_several_teachers_share_the_recipes_weight():
    x = torch.randn(4, 1, 8, 8)
    teachers = {"rnn": RowRNN([4], [8]), "vit": ViT(8, 2, 2, 8, 2, 1)}
    alone, merged = (merge(each, RowRNN([2], [4]), x) for each in (teachers["rnn"], teachers))
    alone.add_default_losses()
    merged.add_default_losses(teacher_weights={"rnn": 3, "vit": 1})
    weights = {term.name: term.weight for term in merged.terms.all()}
    assert all(
        weights["rnn_" + x.name] == pytest.approx(0.75 * x.weight) for x in alone.terms.all()
    )
    assert weights["vit_logits"] == pytest.approx(weights["rnn_logits"] / 3)
    assert merged(x).loss.isfinite()


def test_pairs_print_as_yaml_that_builds_the_same_terms():
    hydra, omegaconf = pytest.importorskip("hydra.utils"), pytest.importorskip("omegaconf")
    name = "a: ${oc_env:HOME} #'"

    def model(width):
        inner = {name: nn.Sequential(nn.Linear(4, width), nn.Tanh())}
        return Net(lambda s, x: s.head(s.get_submodule(name)(x)), **inner, head=nn.Linear(width, 3))

    teacher, student, x = model(8), model(5), torch.randn(4, 4)
    merged, pasted = merge(teacher, student, x), merge(teacher, student, x)
    merged.total_steps = pasted.total_steps = 10
    config = omegaconf.OmegaConf.create(str(merged.match()))
    merged.add_default_losses()
    for title, arguments in omegaconf.OmegaConf.to_object(config.losses).items():
        built = {key: hydra.instantiate(x) for key, x in arguments.items() if isinstance(x, dict)}
        pasted.add_loss(name=title, **arguments | built)
    pasted.load_state_dict(merged.state_dict())
    assert repr(pasted) == repr(merged) and f"on {name} against" in repr(merged)
    close(pasted(x).loss, merged(x).loss)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.match([torch.randn(3, 4)]), "4 samples or more"),
        (lambda m: m.match([]), "at least one batch"),
        (lambda m: m.match(student="layers.*"), r"no variable 'layers\.\*'"),
        (lambda m: m.add_default_losses("labels", task="ranking"), "auto, classes"),
        (lambda m: m.add_default_losses(teacher_weights={"x": 1}), "each of the teachers"),
        (lambda m: [m.add_default_losses(x) for x in (None, "y")], "already a loss named"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(DistillError, match=message):
        mistake(merge(MLP(8), MLP(), torch.randn(4, 4)))


def test_models_with_nothing_to_pair_are_refused():
    merged = merge(Net(lambda s, x: x.argmax(1)), MLP(), torch.randn(4, 4))
    assert merged.match() == [] and str(merged.match()) == "losses: {}"
    with pytest.raises(DistillError, match="No variable"):
        merged.add_default_losses("labels")


@pytest.mark.parametrize("kind", ["whisper", "t5"])
def test_more_padding_on_a_decoders_labels_changes_no_term(kind):
    library = pytest.importorskip("transformers")
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 2}
        config = library.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
        make = library.T5ForConditionalGeneration
        inputs = {"input_ids": torch.randint(20, (2, 5)), "attention_mask": torch.ones(2, 5).long()}
    else:
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{x}": n for side in ("encoder", "decoder") for x, n in sizes.items()}
        ids = {f"{x}_token_id": 0 for x in ("pad", "bos", "eos", "decoder_start")}
        config = library.WhisperConfig(
            vocab_size=20, d_model=16, num_mel_bins=4, max_source_positions=5, **sizes, **ids
        )
        make = library.WhisperForConditionalGeneration
        inputs = {"input_features": torch.randn(2, 4, 10)}
    labels = torch.tensor([[3, 4, 5], [6, -100, -100]])
    merged = merge(make(config), make(config).eval(), inputs | {"labels": labels})
    merged.add_default_losses(target="labels")
    longer = torch.nn.functional.pad(labels, (0, 3), value=-100)
    first, second = (merged(**inputs, labels=x) for x in (labels, longer))
    torch.testing.assert_close(first.terms, second.terms)
    assert first.counts["logits"] == 4


def test_a_language_models_kd_keeps_its_weight_whatever_the_logits_offset():
    teacher, student, ids = TEXT_MODELS["gpt2"](), TEXT_MODELS["gpt2"](), torch.randint(50, (2, 6))
    student.lm_head.bias = torch.nn.Parameter(torch.full((50,), -100.0))
    merged = merge(teacher, student, ids)
    merged.add_default_losses("labels", task="language_model")
    result = merged(ids, labels=ids)
    logs = [
        x.logits[:, :-1].flatten(0, 1).log_softmax(1) for x in (result.output, teacher.eval()(ids))
    ]
    wanted = torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
    torch.testing.assert_close(result.weights["logits"] * result.terms["logits"], 4 * wanted)
