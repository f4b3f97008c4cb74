"""Prove from a recording's ops that each sample's values depend on that sample alone.

The same proof, made for the axis of tokens as well, shows that padding makes no difference.
"""

from distill.store.separation.shapes import BATCH, TOKENS, MixesSamples, Shape, SymbolSizes
from distill.store.separation.walk import Separation, separate

__all__ = ["BATCH", "TOKENS", "MixesSamples", "Separation", "Shape", "SymbolSizes", "separate"]
