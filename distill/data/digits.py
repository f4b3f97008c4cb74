"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI). They need no network."""

from functools import partial

import torch
from torch.utils.data import TensorDataset

from distill.data.augment import Augment
from distill.data.splits import Splits


def digits(warp: float = 0.0) -> Splits:
    """Loads images `[1, 8, 8]` from 0 to 1, split 30:30:40 by class, the same way for every seed.

    The held-out parts are large because the scores to be told apart differ by half a point.
    """
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    augment = Augment(warp=warp)
    source = load_digits()
    images = torch.tensor(source.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(source.target, dtype=torch.long)
    split = partial(train_test_split, random_state=0)
    rest, test = split(range(len(labels)), test_size=0.4, stratify=source.target)
    train, validation = split(rest, test_size=0.5, stratify=source.target[rest])
    return Splits(
        train=TensorDataset(images[train], labels[train]),
        validation=TensorDataset(images[validation], labels[validation]),
        test=TensorDataset(images[test], labels[test]),
        augment=augment,
        classes=10,
    )
