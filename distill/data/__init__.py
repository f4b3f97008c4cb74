"""Data for a run: readers that give `Splits`, augmentation, and each model's preprocessing."""

from distill.data.arrays import arrays
from distill.data.augment import Augment
from distill.data.digits import digits
from distill.data.fashion_mnist import fashion_mnist
from distill.data.hub import huggingface_dataset
from distill.data.images import image_folder, torchvision_dataset
from distill.data.language import chat, packed_text
from distill.data.preprocess import Images, Tokens
from distill.data.rewording import Reword
from distill.data.splits import Splits
from distill.data.tables import table, text_lines

__all__ = [
    "Augment",
    "Images",
    "Reword",
    "Splits",
    "Tokens",
    "arrays",
    "chat",
    "digits",
    "fashion_mnist",
    "huggingface_dataset",
    "image_folder",
    "packed_text",
    "table",
    "text_lines",
    "torchvision_dataset",
]
