"""Adapters: what makes a student's variable and a teacher's comparable."""

from distill.adapters.adapter import Adapter, Aligned
from distill.adapters.heads import Heads
from distill.adapters.plan import AdapterPlan, Described, Needs, plan
from distill.adapters.selection import Selection
from distill.adapters.vocabulary import is_padding, shared_vocabulary

__all__ = [
    "Adapter",
    "AdapterPlan",
    "Aligned",
    "Described",
    "Heads",
    "Needs",
    "Selection",
    "is_padding",
    "plan",
    "shared_vocabulary",
]
