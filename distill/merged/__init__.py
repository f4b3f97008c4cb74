"""`merge()`, and the module that it returns."""

from distill.merged.joining import merge
from distill.merged.module import Merged
from distill.merged.result import Result
from distill.merged.steps import training_graph

__all__ = ["Merged", "Result", "merge", "training_graph"]
