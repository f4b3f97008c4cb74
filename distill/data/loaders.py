"""What a run takes from a `DataLoader`: its data set, and its `collate_fn`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from distill.errors import InputError


def _takes_every_sample(sampler: Any, size: int) -> bool:
    if type(sampler) is DistributedSampler:  # the trainer divides the samples among the ranks
        return True
    plain = type(sampler) in (SequentialSampler, RandomSampler)
    return plain and len(sampler) == size and not getattr(sampler, "replacement", False)


def dataset_of(loader: DataLoader[Any], name: str) -> Any:
    """The loader's data set. A loader that does more than order and batch it is refused."""
    dataset: Any = loader.dataset
    batches = loader.batch_sampler
    if batches is None:
        raise InputError(
            f"The {name} DataLoader has batch_size=None, so its data set may hold whole batches. "
            "The trainer makes the batches: give it a data set of single samples."
        )
    sampler = batches.sampler if type(batches) is BatchSampler else batches
    if not (isinstance(dataset, IterableDataset) or _takes_every_sample(sampler, len(dataset))):
        raise InputError(
            f"The {name} DataLoader's {type(sampler).__name__} would be lost, since the trainer "
            "takes every sample once an epoch. Give torch.utils.data.Subset(loader.dataset, "
            "indices) for some of the samples, or loader.dataset for all."
        )
    return dataset


def collate_fn_of(loaders: Mapping[str, DataLoader[Any]]) -> Callable[[list[Any]], Any] | None:
    """The `collate_fn` that the splits' loaders share; None if it is PyTorch's default."""
    shared = loaders["train"].collate_fn if "train" in loaders else default_collate
    for name, loader in loaders.items():
        if loader.collate_fn != shared:
            raise InputError(
                f"The {name} DataLoader has another collate_fn than the train data, and a run has "
                "one for all splits. Give it as Splits(collate_fn=...)."
            )
    return None if shared is default_collate else shared
