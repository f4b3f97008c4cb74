"""Prove from a recording's ops that each sample's values depend on that sample alone.

The same proof, made for the axis of tokens as well, shows that padding makes no difference.
"""

from distill.store.separation.shapes import BATCH, TOKENS, Mixes, Shape, Sizes
from distill.store.separation.walk import Separation, separate

__all__ = ["BATCH", "TOKENS", "Mixes", "Separation", "Shape", "Sizes", "separate"]
