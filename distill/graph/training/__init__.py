"""A whole training step as explicit ops: forward, backward, weight gradients and the update."""

from distill.graph.training.step import TrainingGraph
from distill.graph.training.tracing import require_traceable, trace

__all__ = ["TrainingGraph", "require_traceable", "trace"]
