"""Queries, keys, values and attention maps, which a fused attention kernel never hands out.

They are computed beside the kernel, from its arguments, and only where they are tapped. The
kernel itself runs as it always does.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.graph import private

FUSED_ATTENTION, STOCK_ATTENTION = "scaled_dot_product_attention", "multi_head_attention_forward"
KERNELS = frozenset({FUSED_ATTENTION, STOCK_ATTENTION})
ATTENTION_MAP = "attention"
ATTENTION_PARTS = ("query", "key", "value", ATTENTION_MAP)

_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_STOCK_ARGUMENTS = tuple(inspect.signature(functional.multi_head_attention_forward).parameters)


def attention_arguments(kernel: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of a call of an attention kernel, by name."""
    names = _FUSED_ARGUMENTS if kernel == FUSED_ATTENTION else _STOCK_ARGUMENTS
    return dict(zip(names, args, strict=False)) | kwargs


def shapes(kernel: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, torch.Size]:
    """Each part's shape: `[batch, tokens, heads * width]`, or `[batch, heads, queries, keys]`."""
    arguments = attention_arguments(kernel, args, kwargs)
    tensors = {part: arguments[part] for part in ATTENTION_PARTS[:3]}
    ranks = (3, 4) if kernel == FUSED_ATTENTION else (3,)
    if any(tensor.is_nested or tensor.ndim not in ranks for tensor in tensors.values()):
        return {}
    if kernel == FUSED_ATTENTION:
        heads = tensors["query"].shape[1:-2].numel()
        projections = {
            part: (len(tensor), tensor.shape[-2], tensor.shape[1:-2].numel() * tensor.shape[-1])
            for part, tensor in tensors.items()
        }
    else:
        heads, width = arguments["num_heads"], arguments["embed_dim_to_check"]
        projections = {
            part: (tensor.shape[1], len(tensor), width) for part, tensor in tensors.items()
        }
    extra_keys = (arguments.get("bias_k") is not None) + bool(arguments.get("add_zero_attn"))
    batch, queries, _ = projections["query"]
    sizes = {
        **projections,
        ATTENTION_MAP: (batch, heads, queries, projections["key"][1] + extra_keys),
    }
    return {part: torch.Size(size) for part, size in sizes.items()}


def _by_head(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.unsqueeze(1)


def _fused(part: str, arguments: dict[str, Any]) -> Tensor:
    """One part of a call of `scaled_dot_product_attention`."""
    if part != ATTENTION_MAP:
        tokens = _by_head(arguments[part]).transpose(1, 2)
        return tokens.clone(memory_format=torch.contiguous_format).flatten(2)
    dtype = torch.promote_types(arguments["query"].dtype, torch.float32)
    query, key = arguments["query"].to(dtype), arguments["key"].to(dtype)
    if arguments.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = arguments.get("scale")
    with torch.autocast(query.device.type, enabled=False):
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if arguments.get("is_causal"):
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if (mask := arguments.get("attn_mask")) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    return _by_head(private.safe_softmax(scores))


def _stock(part: str, arguments: dict[str, Any]) -> Tensor:
    """One part of a call of `nn.MultiheadAttention`."""
    index = ATTENTION_PARTS.index(part)
    if part != ATTENTION_MAP:
        packed, bias = arguments["in_proj_weight"], arguments["in_proj_bias"]
        weight = arguments[f"{part[0]}_proj_weight"] if packed is None else packed.chunk(3)[index]
        bias = None if bias is None else bias.chunk(3)[index]
        tokens: Tensor = arguments[part]
        return functional.linear(tokens.transpose(0, 1), weight, bias)

    def by_head(name: str, extra: Tensor | None = None) -> Tensor:
        tokens = _stock(name, arguments)
        if extra is not None:
            tokens = torch.cat([tokens, extra.expand(len(tokens), -1, -1)], 1)
        return torch.unflatten(tokens, 2, (arguments["num_heads"], -1)).transpose(1, 2)

    query, key = by_head("query"), by_head("key", arguments["bias_k"])
    key = functional.pad(key, (0, 0, 0, 1)) if arguments["add_zero_attn"] else key
    pairs, padding = arguments.get("attn_mask"), arguments.get("key_padding_mask")
    if pairs is not None and pairs.ndim == 3:
        pairs = pairs.unflatten(0, query.shape[:2])
    # `nn.MultiheadAttention` has made them additive; a direct call may not have.
    masks = [
        torch.where(mask, -math.inf, 0.0) if mask.dtype is torch.bool else mask
        for mask in (pairs, None if padding is None else padding[:, None, None])
        if mask is not None
    ]
    padded = [functional.pad(mask, (0, key.shape[2] - mask.shape[-1])) for mask in masks]
    return _fused(
        ATTENTION_MAP, {"query": query, "key": key, "attn_mask": sum(padded) if padded else None}
    )


def derive(kernel: str, part: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """One part, as a new tensor. A map holds probabilities before dropout, in float32 or wider."""
    # Activation checkpointing must not count what these ops save: its second pass omits them.
    unchecked_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with unchecked_saving if torch.is_grad_enabled() else nullcontext():
        return (_fused if kernel == FUSED_ATTENTION else _stock)(
            part, attention_arguments(kernel, args, kwargs)
        )
