"""Repeated blocks, as a model's modules show them."""

from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from distill import blocks
from distill.models import ResNet, ViT


def test_the_outermost_blocks_are_inside_the_stages_and_the_lists():
    resnet, vit = ResNet(14), ViT(width=24, depth=2, patch=8)
    assert blocks.outermost_blocks(resnet) == [block for stage in resnet.stages for block in stage]
    assert blocks.outermost_blocks(vit) == list(vit.layers)
    plain = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(), nn.Linear(2, 2)))
    assert blocks.outermost_blocks(plain) == []


def test_a_block_has_parts_and_weights():
    assert blocks.is_block(nn.Sequential(nn.Linear(2, 2)))
    assert not any(map(blocks.is_block, (nn.Linear(2, 2), nn.Sequential(nn.ReLU()), None)))


def test_repeats_share_a_series_a_class_and_their_weights_shapes():
    layers = [nn.Linear(4, 4), nn.Linear(4, 8), nn.Linear(4, 4, bias=False), nn.Linear(4, 4)]
    layers += [weight_norm(nn.Linear(4, 4)) for _ in range(2)]
    model = nn.ModuleDict({"a": nn.ModuleList(layers), "b": nn.ModuleList([nn.Linear(4, 4)])})
    modules = dict(model.named_modules())
    assert blocks.repeats_of("a.3", modules) == ["a.0", "a.3"]
    assert blocks.repeats_of("a.4", modules) == ["a.4", "a.5"]
    assert blocks.repeats_of("b", modules) == ["b"]
    unsized = [blocks.likeness(layer, shapes=False) for layer in layers]
    assert unsized[0] == unsized[1] != unsized[2]
    assert list(map(blocks.series_of, ("a.12", "conv2", "0", "head"))) == ["a.", "conv", "", None]
