"""Knowledge distillation for PyTorch: merge a teacher and a student into one program."""

from distill import losses
from distill.errors import DistillError
from distill.merged import Merged, Result, merge

__version__ = "0.1.0"
__all__ = ["DistillError", "Merged", "Result", "losses", "merge"]
