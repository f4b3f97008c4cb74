"""Prune each model of the zoo with distill and with Torch-Pruning, each in a process of its own."""

import copy
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

import distill
from distill.models.costs import count_flops
from distill.pruning.analysis import RETURNED, results_in
from experiments.benchmarks.zoo import ZOO, UNet, images

RATIO, PATIENCE = 0.35, 60
Tool = Callable[[nn.Module, torch.Tensor], tuple[nn.Module, float]]
_HEAD_COUNTS = "num_heads", "num_attention_heads"


def tensors(output: object) -> list[torch.Tensor]:
    return [x for x in results_in(output) if torch.is_tensor(x) and x.is_floating_point()]


def ours(model: nn.Module, example: torch.Tensor) -> tuple[nn.Module, float]:
    start = time.perf_counter()
    return distill.prune(model, example, RATIO).model, time.perf_counter() - start


def theirs(model: nn.Module, example: torch.Tensor) -> tuple[nn.Module, float]:
    """Torch-Pruning's student and seconds. It is told the layers to spare, and the heads."""
    import torch_pruning

    last = distill.pruning.channel_groups(model, example).frozen.get(RETURNED, ())
    start = time.perf_counter()
    model = copy.deepcopy(model).requires_grad_()  # it works in place, by following gradients
    named = dict(model.named_modules())
    spared = [x for name, x in named.items() if name in last or name.endswith("dfl.conv")]
    heads, owners = {}, []
    for module in named.values():
        count = next((name for name in _HEAD_COUNTS if hasattr(module, name)), None)
        parts = [getattr(module, name, None) for name in ("qkv", "query", "key", "value")]
        parts = [module] if isinstance(module, nn.MultiheadAttention) else list(filter(None, parts))
        if count and parts:
            heads |= dict.fromkeys(parts, getattr(module, count))
            owners.append((module, count, parts[0]))
    pruner = torch_pruning.pruner.BasePruner(
        model,
        example,
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=RATIO,
        ignored_layers=spared,
        num_heads=heads,
        output_transform=tensors,
    )
    pruner.step()
    for module, count, part in owners:
        setattr(module, count, pruner.num_heads[part])
        if isinstance(part, nn.Linear):
            width = part.out_features // (3 if part is getattr(module, "qkv", None) else 1)
            head_width = width // getattr(module, count)
            sizes = {"head_dim": head_width, "attention_head_size": head_width, "attn_dim": width}
            vars(module).update({x: size for x, size in sizes.items() if hasattr(module, x)})
    if hasattr(model, "conv_proj"):
        model.hidden_dim = model.conv_proj.out_channels
    return model, time.perf_counter() - start


def outcome(tool: Tool, name: str, device: torch.device) -> str:
    """One tool's two cells for one model. Its student must keep the output shapes, and train."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    tool(UNet((8, 16)).eval(), images(8))  # so that neither is timed on its imports
    model, example = (x.to(device) for x in ZOO[name]())
    try:
        student, seconds = tool(model.eval(), example)
        before, after = ([x.shape for x in tensors(net(example))] for net in (model, student))
        sum(x.sum() for x in tensors(student.train()(example))).backward()
    except Exception as error:
        return f"{type(error).__name__} | "
    flops = [count_flops(net, ((example,), {})) for net in (model, student)]
    lost = f"{1 - flops[1] / flops[0]:.0%}" if before == after else "other outputs"
    return f"{lost} | {seconds:.2f} s"


def table(device: torch.device, names: Iterable[str] = ZOO) -> Iterator[str]:
    yield "| Model | FLOPs removed | Time | By Torch-Pruning | Time |\n|---|---|---|---|---|"
    for name in names:
        cells = []
        for tool in (ours, theirs):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                try:
                    cells.append(pool.apply_async(outcome, (tool, name, device)).get(PATIENCE))
                except multiprocessing.TimeoutError:
                    cells.append(f"no end in {PATIENCE} s | ")
        yield f"| {name} | {' | '.join(cells)} |"
