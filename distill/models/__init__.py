"""Ready-made models, models by name, and loading weights into any model."""

from distill.models.bilstm import BiLSTM
from distill.models.cifar import cifar
from distill.models.hrnet import HRNet
from distill.models.named import huggingface, timm, torchvision
from distill.models.resnet import ResNet
from distill.models.row_rnn import RowRNN
from distill.models.skim_rnn import SkimRNN
from distill.models.vit import ViT
from distill.models.weights import load_weights, save_weights

__all__ = [
    "BiLSTM",
    "HRNet",
    "ResNet",
    "RowRNN",
    "SkimRNN",
    "ViT",
    "cifar",
    "huggingface",
    "load_weights",
    "save_weights",
    "timm",
    "torchvision",
]
