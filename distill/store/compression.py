"""Compress the values that a store keeps, where the user asks for that."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from distill.errors import InputError
from distill.graph import to_device


@dataclass(frozen=True)
class Compression:
    """The lossy compression of stored values. The default is none."""

    # Of logits, keep this many, and spread the others' probability evenly over them.
    top_k: int | None = None
    # Keep features as bytes, with a scale for each run along their last axis.
    int8: bool = False

    def __post_init__(self) -> None:
        if self.top_k is not None and (type(self.top_k) is not int or self.top_k < 1):
            raise InputError(f"top_k is a whole number from 1, not {self.top_k!r}.")

    @property
    def is_lossy(self) -> bool:
        return self.int8 or self.top_k is not None

    def packed(self, value: Tensor, is_logits: bool) -> dict[str, Tensor]:
        """A value as named parts, which each have all of its axes but the last."""
        if not value.is_floating_point() or value.ndim < 2:
            return {"": value}
        if is_logits and self.top_k is not None and value.shape[-1] > self.top_k:
            top, places = value.topk(self.top_k)
            rest = value.float().scatter(-1, places, -torch.inf).logsumexp(-1, keepdim=True)
            width = torch.full_like(rest, value.shape[-1], dtype=torch.int32)
            return {"top": top, "places": places.int(), "rest": rest, "width": width}
        if self.int8 and not is_logits:
            scale = value.abs().amax(-1, keepdim=True) / 127
            return {
                "bytes": (value / scale).nan_to_num_(0).round_().clamp_(-127, 127).char(),
                "scale": scale,
            }
        return {"": value}


def unpacked(on_host: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """The value that `Compression.packed` made these parts of, on `device`."""
    parts = {name: to_device(part, device) for name, part in on_host.items() if name != "width"}
    if "bytes" in parts:
        return parts["bytes"] * parts["scale"]
    if "top" not in parts:
        return parts[""]
    top, width = parts["top"], int(on_host["width"].max())
    other_logit = parts["rest"] - torch.tensor(width - top.shape[-1]).log()
    return (
        other_logit.to(top.dtype)
        .expand(*top.shape[:-1], width)
        .scatter(-1, parts["places"].long(), top)
    )
