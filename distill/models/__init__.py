"""Ready-made models, and loading weights into any model."""

from distill.models.resnet import ResNet
from distill.models.row_rnn import RowRNN
from distill.models.vit import ViT
from distill.models.weights import load_weights, save_weights

__all__ = ["ResNet", "RowRNN", "ViT", "load_weights", "save_weights"]
