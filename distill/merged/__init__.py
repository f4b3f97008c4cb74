"""`merge()`, and the module that it returns."""

from distill.merged.merge import merge
from distill.merged.module import Merged
from distill.merged.result import Result

__all__ = ["Merged", "Result", "merge"]
