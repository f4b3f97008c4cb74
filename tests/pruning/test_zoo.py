"""Unedited models of many families. The benchmark has them at full size, and the YOLOs."""

import pytest
import torch

from distill import trees
from tests.pruning.by_hand import exactly, noise
from tests.pruning.test_choices import flops

torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
models = torchvision.models
SMALL_STAGES = {"embed_dim": 24, "depths": [2, 2], "num_heads": [3, 6]}
ZOO = {
    "resnext": lambda: models.ResNet(
        models.resnet.Bottleneck, [1] * 4, 10, groups=8, width_per_group=4
    ),
    "densenet": lambda: models.DenseNet(16, (2, 3), 32, num_classes=10),
    "mobilenet v3": lambda: models.mobilenet_v3_small(num_classes=10),
    "shufflenet": lambda: models.shufflenet_v2_x0_5(num_classes=10),
    "vit": lambda: models.VisionTransformer(32, 8, 2, 6, 48, 96, num_classes=10),
    "swin": lambda: models.SwinTransformer(
        [2, 2], window_size=[4, 4], num_classes=10, **SMALL_STAGES
    ),
    "timm swin": lambda: timm.models.SwinTransformer(
        32, 2, num_classes=10, window_size=4, **SMALL_STAGES
    ),
    "timm vit": lambda: timm.models.VisionTransformer(
        32, 8, num_classes=10, embed_dim=48, depth=2, num_heads=6
    ),
    "res2net": lambda: timm.create_model("res2net50_26w_4s", layers=[1] * 4, num_classes=10),
}


@pytest.mark.parametrize("name", ZOO)
def test_exact_smaller_and_trainable(name):
    model, x = ZOO[name](), noise(2, 3, 32, 32)
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    student = exactly(
        model, x, noise(3, 3, 32, 32), frozen="" if name == "shufflenet" else None
    ).model
    assert flops(student, x) < (0.8 if name == "shufflenet" else 0.6) * flops(model, x)
    sum(y.square().sum() for y in trees.tensors_in(student.train()(x))).backward()
    assert all(weight.grad is not None for weight in student.parameters())


def test_sizes_that_no_op_uses_follow_too():
    student = exactly(ZOO["timm vit"](), noise(1, 3, 32, 32)).model
    attention = student.blocks[0].attn
    assert (attention.num_heads, attention.head_dim, attention.attn_dim) == (4, 8, 32)
    assert student.embed_dim == student.num_features == student.head.in_features == 32
    student.reset_classifier(3)
    assert student.double()(noise(1, 3, 32, 32)).shape == (1, 3)


def test_sizes_are_followed_through_einops():
    einops = pytest.importorskip("einops")
    from tests.pruning.by_hand import Wired

    def attend(m, x):
        parts = (
            einops.rearrange(y, "b n (h d) -> b h n d", h=m.heads) for y in m.qkv(x).chunk(3, -1)
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(*parts)
        return m.out(einops.rearrange(mixed, "b h n d -> b n (h d)"))

    layers = [
        Wired(attend, heads=4, qkv=torch.nn.Linear(8, 48), out=torch.nn.Linear(16, 8)) for _ in "ab"
    ]
    student = exactly(
        torch.nn.Sequential(*layers), noise(2, 5, 8), ratio={"0.qkv": 0.5, "1.qkv": 0.25}
    ).model
    assert [layer.heads for layer in student] == [2, 3]
