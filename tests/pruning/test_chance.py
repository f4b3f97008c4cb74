"""Models whose path depends on chance: LayerDrop, and detectors that sample."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import distill
from tests.by_hand import close
from tests.pruning.by_hand import Wired, count, masked, noise, stirred
from tests.pruning.test_choices import mlp

SKIPS = {
    "rand below": lambda m: torch.rand(()) < 0.2,
    "rand above": lambda m: torch.rand(1).item() > 0.8,
    "uniform": lambda m: torch.empty(1).uniform_(0, 10) < 2,
    "bernoulli": lambda m: torch.bernoulli(torch.tensor(0.2)),
    "randint": lambda m: torch.randint(5, ()) == 0,
    "numpy": lambda m: np.random.uniform() < 0.2,
    "python": lambda m: random.random() < 0.2,
    "its own generator": lambda m: m.generator.random() < 0.2,
}


def seed_all(model, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    model.generator = np.random.default_rng(seed)


def dropping(skips):
    """Its layers have no residual, so only a skip ties one's input to its output."""

    def forward(m, x):
        x = m.stem(x)
        for layer in m.layers:
            if not m.training:
                x = layer(x)
            elif not skips(m):
                x = layer(x) / 0.8
        return m.head(x)

    layers = nn.ModuleList(mlp(8, 12, 8) for _ in range(4))
    return stirred(Wired(forward, stem=nn.Linear(3, 8), layers=layers, head=nn.Linear(8, 2)))


@pytest.mark.parametrize("way", SKIPS)
def test_layerdrop_gives_one_plan_that_holds_on_every_path(way):
    model, x, plans = dropping(SKIPS[way]), noise(2, 3), []
    for seed in range(2):
        seed_all(model, seed)
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
        pruned = distill.prune(model, x, 0.5)
        plans.append(pruned.plan)
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
        assert np.array_equal(before[2], np.random.get_state()[1])
        assert model.generator.random() == np.random.default_rng(seed).random()
    assert plans[0] == plans[1] and pruned.model.head.in_features == 4
    reference = masked(model, pruned.plan)
    for seed in range(10):
        outputs = []
        for variant in (reference, pruned.model):
            seed_all(variant, seed)
            outputs.append(variant.train()(x))
        close(*outputs)


def test_a_loop_that_waits_for_a_draw_ends():
    def forward(m, x):
        while m.training and torch.rand(()) > 0.5:
            pass
        return m.body(x)

    model = Wired(forward, body=mlp(3, 8, 2))
    assert count(distill.prune(model, torch.randn(2, 3), 0.5).model) < count(model)


@pytest.mark.filterwarnings("ignore:Some channels")
@pytest.mark.parametrize("family", ["RetinaNet", "FCOS", "FasterRCNN"])
def test_a_detector_with_targets_gives_the_masked_teachers_losses(family):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 32, 1))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    name = "rpn_anchor_generator" if family == "FasterRCNN" else "anchor_generator"
    sizes = {"num_classes": 3, "min_size": (32, 40), "max_size": 48}
    model = getattr(detection, family)(backbone, **{name: anchors}, **sizes)
    images = [torch.rand(3, 32, 32)]
    targets = [{"boxes": torch.tensor([[4.0, 4, 22, 24]]), "labels": torch.tensor([1])}]
    pruned = distill.prune(model, (images, targets), {"backbone.0": 0.5})
    losses = []
    for variant in (masked(model, pruned.plan), pruned.model):
        torch.manual_seed(0)
        losses.append(variant.train()(images, targets))
    close(*losses)
    assert pruned.model.backbone[0].out_channels == 4
