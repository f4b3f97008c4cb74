"""Data for a run."""

from distill.data.digits import digits
from distill.data.splits import Splits

__all__ = ["Splits", "digits"]
