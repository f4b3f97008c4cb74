"""Data for a run."""

from distill.data.digits import digits
from distill.data.fashion_mnist import fashion_mnist
from distill.data.splits import Splits

__all__ = ["Splits", "digits", "fashion_mnist"]
