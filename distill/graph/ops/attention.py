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
    given = attention_arguments(kernel, args, kwargs)
    tensors = {part: given[part] for part in ATTENTION_PARTS[:3]}
    ranks = (3, 4) if kernel == FUSED_ATTENTION else (3,)
    if any(x.is_nested or x.ndim not in ranks for x in tensors.values()):
        return {}
    if kernel == FUSED_ATTENTION:
        heads = tensors["query"].shape[1:-2].numel()
        found = {
            part: (len(x), x.shape[-2], x.shape[1:-2].numel() * x.shape[-1])
            for part, x in tensors.items()
        }
    else:
        heads, width = given["num_heads"], given["embed_dim_to_check"]
        found = {part: (x.shape[1], len(x), width) for part, x in tensors.items()}
    added = (given.get("bias_k") is not None) + bool(given.get("add_zero_attn"))
    batch, queries, _ = found["query"]
    sizes = {**found, ATTENTION_MAP: (batch, heads, queries, found["key"][1] + added)}
    return {part: torch.Size(size) for part, size in sizes.items()}


def _by_head(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.unsqueeze(1)


def _fused(part: str, given: dict[str, Any]) -> Tensor:
    """One part of a call of `scaled_dot_product_attention`."""
    if part != ATTENTION_MAP:
        tokens = _by_head(given[part]).transpose(1, 2)
        return tokens.clone(memory_format=torch.contiguous_format).flatten(2)
    dtype = torch.promote_types(given["query"].dtype, torch.float32)
    query, key = given["query"].to(dtype), given["key"].to(dtype)
    if given.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = given.get("scale")
    with torch.autocast(query.device.type, enabled=False):
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if given.get("is_causal"):
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if (mask := given.get("attn_mask")) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    return _by_head(private.safe_softmax(scores))


def _stock(part: str, given: dict[str, Any]) -> Tensor:
    """One part of a call of `nn.MultiheadAttention`."""
    index = ATTENTION_PARTS.index(part)
    if part != ATTENTION_MAP:
        packed, bias = given["in_proj_weight"], given["in_proj_bias"]
        weight = given[f"{part[0]}_proj_weight"] if packed is None else packed.chunk(3)[index]
        bias = None if bias is None else bias.chunk(3)[index]
        tokens: Tensor = given[part]
        return functional.linear(tokens.transpose(0, 1), weight, bias)

    def by_head(name: str, extra: Tensor | None = None) -> Tensor:
        tokens = _stock(name, given)
        if extra is not None:
            tokens = torch.cat([tokens, extra.expand(len(tokens), -1, -1)], 1)
        return torch.unflatten(tokens, 2, (given["num_heads"], -1)).transpose(1, 2)

    query, key = by_head("query"), by_head("key", given["bias_k"])
    key = functional.pad(key, (0, 0, 0, 1)) if given["add_zero_attn"] else key
    pairs, padding = given.get("attn_mask"), given.get("key_padding_mask")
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
    apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with apart if torch.is_grad_enabled() else nullcontext():
        return (_fused if kernel == FUSED_ATTENTION else _stock)(
            part, attention_arguments(kernel, args, kwargs)
        )
