"""Join samples into a batch, padded where their lengths differ."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distill.batch import IGNORED, INPUT, LABELS, Batch
from distill.errors import DataError


class SampleError(DataError):
    """A fault of the sample at `row` of a batch. The loader adds its file and line."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def _differ_in_length(values: Sequence[Tensor]) -> bool:
    lengths = {value.shape[:1] for value in values}
    # Grey images beside colour ones are no sequences. Padded, they would turn red.
    are_images = values[0].ndim == 3 and lengths <= {(1,), (3,)}
    return len(lengths) > 1 and not are_images


def are_ragged(samples: Sequence[Batch]) -> bool:
    """Whether any entry differs in length from sample to sample."""
    keys = [key for key, value in samples[0].items() if isinstance(value, Tensor) and value.ndim]
    return any(
        _differ_in_length([x[key] for x in samples if isinstance(x.get(key), Tensor)])
        for key in keys
    )


def _are_token_labels(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.ndim == 1 and not labels.is_floating_point()


def needs_mask(samples: Sequence[Batch]) -> bool:
    """Whether more than their labels' tokens differ in length. Those mark their own padding."""
    return are_ragged(
        [
            {key: x for key, x in sample.items() if key != LABELS or not _are_token_labels(x)}
            for sample in samples
        ]
    )


def _stacked(key: str, values: list[Tensor], padded: bool) -> Tensor:
    shapes = [list(x.shape[1:] if padded else x.shape) for x in values]
    if any(shape != shapes[0] for shape in shapes):
        usual = list(Counter(map(tuple, shapes)).most_common(1)[0][0])
        odd = next(index for index, shape in enumerate(shapes) if shape != usual)
        raise SampleError(
            f"'{key}' has the shape {list(values[odd].shape)}, unlike the other "
            "samples. Give them one size and one number of channels; or, if they are sequences, "
            "give Splits(padded=True).",
            odd,
        )
    if padded and values[0].ndim:
        ignored = key == LABELS and not values[0].is_floating_point()
        if ignored:
            return pad_sequence([x.long() for x in values], batch_first=True, padding_value=IGNORED)
        return pad_sequence(values, batch_first=True)
    return torch.stack(values)


def collate(samples: Sequence[Batch], padded: bool) -> Batch:
    """One batch, with a mask if it is padded. What is no tensor, such as text, stays a list."""
    for index, sample in enumerate(samples):
        if sample.keys() != samples[0].keys():
            raise SampleError(f"it has {list(sample)}, but others have {list(samples[0])}.", index)
    batch: Batch = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        are_tensors = all(isinstance(value, Tensor) for value in values)
        is_padded = padded or (key == LABELS and _are_token_labels(values[0]))
        batch[key] = _stacked(key, values, is_padded) if are_tensors else values
    first = "input_ids" if "input_ids" in batch else INPUT if INPUT in batch else next(iter(batch))
    if padded and isinstance(batch[first], Tensor) and batch[first].ndim > 1:
        lengths = torch.tensor([len(sample[first]) for sample in samples])
        mask = torch.arange(batch[first].shape[1]) < lengths.unsqueeze(1)
        if first == "input_ids":
            batch.setdefault("attention_mask", mask.long())
        else:
            batch.setdefault("mask", mask)
    return batch
