"""Other people's models, unedited, as teacher and as student."""

import random

import pytest
import torch
from torch import nn

from distill import losses, merge
from tests.by_hand import assert_trains_like_by_hand, call, close, is_copied, teacher_block


def images(size, batches=(2, 2, 3)):
    return [torch.randn(batch, 3, size, size) for batch in batches]


def tokens(**extra):
    batches = []
    for batch, length, padding in ((2, 6, 0), (2, 6, 2), (2, 6, 1), (3, 9, 4)):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[0, length - padding :] = 0
        ids = torch.randint(3, 40, (batch, length))
        more = {name: torch.randint(3, 40, (batch, size or length)) for name, size in extra.items()}
        batches.append({"input_ids": ids, "attention_mask": mask, **more})
    return batches


def resnet():
    models = pytest.importorskip("torchvision").models
    teacher = models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], 10, width_per_group=16)
    pairs = [
        ("output",) * 2,
        ("layer2",) * 2,
        ("layer2.0.bn2", "layer2.0.bn3"),
        ("layer1.0.relu@1", "layer1.0.relu@2"),
    ]
    return teacher, models.resnet18(num_classes=10), images(64), pairs


def swin():
    build = pytest.importorskip("torchvision").models.SwinTransformer
    teacher, student = (
        build([4, 4], width, [depth, 2], [2, 2], [4, 4], stochastic_depth_prob=0.3, num_classes=10)
        for width, depth in ((16, 2), (8, 1))
    )
    return (
        teacher,
        student,
        images(40),
        [("output",) * 2, ("features.1",) * 2, ("features.3.1.attn",) * 2],
    )


def vit():
    create = pytest.importorskip("timm").create_model
    teacher, student = (
        create(
            "vit_tiny_patch16_224",
            img_size=32,
            embed_dim=width,
            depth=depth,
            num_heads=2,
            num_classes=10,
            drop_path_rate=0.2,
        )
        for width, depth in ((32, 3), (16, 2))
    )
    return teacher, student, images(32), [("output",) * 2, ("blocks.1", "blocks.2")]


def hrnet():
    create = pytest.importorskip("timm").create_model
    teacher, student = (create("hrnet_w18_small", num_classes=10) for _ in "ts")
    return teacher, student, images(64, (2, 2)), [("output",) * 2, ("stage3.0[1]",) * 2]


def hugging_face(model, config, sizes, **shared):
    transformers = pytest.importorskip("transformers")
    configs = (getattr(transformers, config)(vocab_size=40, **shared, **size) for size in sizes)
    return [getattr(transformers, model)(config) for config in configs]


def sizes(width, depth):
    return [{width: 32, depth: 3}, {width: 16, depth: 2}]


def bert(**options):
    shared = {"num_attention_heads": 2, "intermediate_size": 32, **options}
    models = hugging_face(
        "BertForMaskedLM", "BertConfig", sizes("hidden_size", "num_hidden_layers"), **shared
    )
    return (
        *models,
        tokens(),
        [("output[logits]",) * 2, ("bert.encoder.layer.1", "bert.encoder.layer.2")],
    )


def bert_with_hidden_states():
    teacher, student, batches, _ = bert(output_hidden_states=True, attn_implementation="eager")
    return teacher, student, batches, [("output[hidden_states][1]", "output[hidden_states][2]")]


def gpt2():
    shared = {"n_head": 2, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}
    models = hugging_face("GPT2LMHeadModel", "GPT2Config", sizes("n_embd", "n_layer"), **shared)
    return (
        *models,
        tokens(labels=0),
        [("output[logits]",) * 2, ("transformer.h.0.mlp", "transformer.h.1.mlp")],
    )


def llama():
    shared = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
    models = hugging_face(
        "LlamaForCausalLM", "LlamaConfig", sizes("hidden_size", "num_hidden_layers"), **shared
    )
    return *models, tokens(), [("output[logits]",) * 2, ("model.layers.1", "model.layers.2")]


def llama_with_checkpointing():
    teacher, student, batches, pairs = llama()
    student.gradient_checkpointing_enable()
    return teacher, student, batches, pairs


def t5():
    shared = {"num_heads": 2, "d_kv": 8, "d_ff": 32, "decoder_start_token_id": 0}
    models = hugging_face(
        "T5ForConditionalGeneration", "T5Config", sizes("d_model", "num_layers"), **shared
    )
    pairs = [("output[logits]",) * 2, ("encoder.block.1[0]", "encoder.block.2[0]")]
    return *models, tokens(labels=4), pairs


def whisper():
    shared = dict.fromkeys(
        ("encoder_attention_heads", "decoder_attention_heads", "decoder_layers"), 2
    )
    shared |= dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
    )
    shared |= {
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "num_mel_bins": 8,
        "decoder_layerdrop": 0.3,
    }
    shared |= {"max_source_positions": 10, "max_target_positions": 16}
    models = hugging_face(
        "WhisperForConditionalGeneration",
        "WhisperConfig",
        sizes("d_model", "encoder_layers"),
        **shared,
    )
    batches = [
        {
            "input_features": torch.randn(batch, 8, 20),
            "labels": torch.randint(3, 40, (batch, length)),
        }
        for batch, length in ((2, 5), (2, 5), (3, 7))
    ]
    pairs = [
        ("output[logits]",) * 2,
        ("model.encoder.conv2",) * 2,
        ("model.decoder.layers.1.fc2",) * 2,
    ]
    return *models, batches, pairs


class Transducer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.encoder = nn.LSTM(4, width, 2, batch_first=True, bidirectional=True)
        self.embed = nn.Embedding(9, width)
        self.predictor = nn.LSTMCell(width, 2 * width)
        self.joiner = nn.Sequential(nn.Tanh(), nn.Linear(2 * width, 9))

    def forward(self, frames, lengths, symbols):
        packed = nn.utils.rnn.pack_padded_sequence(frames, lengths.cpu(), True, False)
        encoded = nn.utils.rnn.pad_packed_sequence(self.encoder(packed)[0], True)[0]
        state, predicted = None, []
        for symbol in nn.functional.pad(symbols, (1, 0)).unbind(1):
            state = self.predictor(self.embed(symbol), state)
            predicted.append(state[0])
        return self.joiner(encoded[:, :, None] + torch.stack(predicted, 1)[:, None])


def transducer():
    batches = [
        (
            torch.randn(len(lengths), max(lengths), 4),
            torch.tensor(lengths),
            torch.randint(9, (len(lengths), count)),
        )
        for lengths, count in (([3, 6], 2), ([6, 4], 2), ([1], 0), ([5, 9, 2], 5))
    ]
    return Transducer(8), Transducer(5), batches, [("output",) * 2, ("predictor[0]*",) * 2]


class AttentionDecoder(nn.Module):
    """Scheduled sampling: it feeds back its own guess at random, in eval mode too."""

    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(9, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.query = nn.Linear(width, width)
        self.cell = nn.GRUCell(2 * width, width)
        self.head = nn.Linear(width, 9)

    def forward(self, source, gold):
        memory, hidden = self.encoder(self.embed(source))
        hidden, logits = hidden[0], []
        for t in range(gold.shape[1]):
            if t == 0 or random.random() < 0.5:
                word = self.embed(gold[:, t])
            else:
                word = self.embed(logits[-1].argmax(-1))
            weights = (memory @ self.query(hidden)[..., None]).softmax(1)
            hidden = self.cell(torch.cat([word, (weights * memory).sum(1)], -1), hidden)
            logits.append(self.head(hidden))
        return torch.stack(logits, 1)


def scheduled_sampling():
    shapes = ((2, 4, 1), (2, 4, 6), (3, 7, 9))
    batches = [(torch.randint(9, (b, n)), torch.randint(9, (b, m))) for b, n, m in shapes]
    return AttentionDecoder(8), AttentionDecoder(5), batches, [("output",) * 2, ("cell*",) * 2]


@pytest.fixture(autouse=True)
def wide_where_folded(request):
    """Folding rounds otherwise, and an untrained HRNet magnifies that beyond float32's slack."""
    if request.config.getoption("speedups") and "hrnet" in request.node.name:
        torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


GRAPHS = [resnet, swin, vit, hrnet, bert, bert_with_hidden_states, gpt2, llama, t5, transducer]


@pytest.mark.parametrize("case", [*GRAPHS, llama_with_checkpointing, whisper, scheduled_sampling])
def test_trains_like_by_hand(device, case):
    merged = assert_trains_like_by_hand(*case(), device, lr=1e-3)
    assert is_copied(merged) == (case is not scheduled_sampling), teacher_block(merged).why


@pytest.mark.parametrize("case", [*GRAPHS, whisper])
def test_to_fx_and_every_variable(case):
    teacher, student, batches, pairs = case()
    merged = merge(teacher, student, batches[1]).eval()
    variables = {name: x for name, x in merged.variables.items() if name.startswith("teacher_")}
    variables = {name: x for name, x in variables.items() if "/empty" not in name}
    copied = call(lambda *a, **k: merged.fetch(variables, *a, **k), batches[1])
    assert {name: x.shape for name, x in copied.items()} == {
        n: x.shape for n, x in variables.items()
    }

    for ours, theirs in pairs:
        merged.add_loss(losses.MSE(), ours.rstrip("*"), theirs.rstrip("*"))
    graph = call(merged.to_fx, batches[1])
    results = [call(program, batches[1]) for program in (graph, merged)]
    assert type(results[0].output) is type(results[1].output)
    trained = [parameter for parameter in merged.parameters() if parameter.requires_grad]
    close(*(torch.autograd.grad(x.loss, trained, allow_unused=True) for x in results))

    merged.keep_live()
    close(call(lambda *a, **k: merged.fetch(variables, *a, **k), batches[1]), copied)


def detector(width):
    torchvision = pytest.importorskip("torchvision")
    detection = torchvision.models.detection
    body = nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 2, 2), nn.Conv2d(8, 8, 2, 2)
    )
    backbone = detection.backbone_utils.BackboneWithFPN(
        body, {"1": "0", "2": "1", "3": "2"}, [8] * 3, width
    )
    return detection.FasterRCNN(
        backbone,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(
            ((8,), (16,), (32,), (64,)), ((1.0,),) * 4
        ),
        rpn_post_nms_top_n_train=20,
        rpn_post_nms_top_n_test=10,
        box_head=detection.faster_rcnn.TwoMLPHead(width * 49, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
    )


def test_a_frozen_detectors_raw_maps_are_distilled(device):
    def batch(*sizes):
        target = {"boxes": torch.tensor([[4.0, 4.0, 30.0, 40.0]]), "labels": torch.tensor([1])}
        return [torch.rand(3, *size) for size in sizes], [target] * len(sizes)

    batches = [batch((64, 64), (48, 64)), batch((64, 64), (48, 64)), batch((50, 70))]
    names = ["rpn.head[0][0]", "rpn.head[1][1]", "backbone[1]", "backbone.fpn.inner_blocks.0"]
    teacher, student = detector(12), detector(8)
    merged = assert_trains_like_by_hand(teacher, student, batches, [(n, n) for n in names], device)
    assert is_copied(merged)

    pictures = [picture.to(device) for picture in batches[0][0]]
    boxes = merged.eval().fetch("teacher_output", pictures)["teacher_output"]
    close(boxes, teacher.eval()(pictures))
