"""Ready-made models, and loading weights into any model."""

from distill.models.row_rnn import RowRNN
from distill.models.weights import load_weights, save_weights

__all__ = ["RowRNN", "load_weights", "save_weights"]
