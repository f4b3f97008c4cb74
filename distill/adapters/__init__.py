"""Adapters: what makes a student's variable and a teacher's comparable."""

from distill.adapters.adapter import Adapter, Aligned
from distill.adapters.heads import AttentionAdapter
from distill.adapters.plan import AdapterNeeds, AdapterPlan, ShapeAndLayout, plan
from distill.adapters.selection import ChannelSelector
from distill.adapters.vocabulary import is_padding, shared_vocabulary

__all__ = [
    "Adapter",
    "AdapterNeeds",
    "AdapterPlan",
    "Aligned",
    "AttentionAdapter",
    "ChannelSelector",
    "ShapeAndLayout",
    "is_padding",
    "plan",
    "shared_vocabulary",
]
