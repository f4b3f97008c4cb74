"""From samples in any form to one batch: a dict of tensors, padded where lengths differ."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distill.data.augment import IGNORED
from distill.errors import DataError

# The student's first argument, by position; the labels; and each sample's place in its data set.
INPUT, LABELS, INDEX = "input", "labels", "sample_index"
Batch = dict[str, Any]


def _is_picture(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def in_eight_bits(picture: Any) -> Any:
    """A picture, with any 16-bit pixels scaled down to 8 bits. `convert` would clip them."""
    if not picture.mode.startswith("I"):
        return picture
    return picture.convert("I").point(lambda value: value / 257).convert("L")


def _value(key: str, value: Any) -> Any:
    if _is_picture(value):
        if key == LABELS:  # a palette's indices are the classes
            return torch.from_numpy(np.array(value))
        value = in_eight_bits(value)
        pixels = np.array(value if value.mode == "L" else value.convert("RGB"))
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
    if isinstance(value, np.ndarray | np.number | np.bool_):
        value = torch.from_numpy(np.array(value))
        return value.float() if value.dtype is torch.float64 else value
    is_list = isinstance(value, list) and (not value or isinstance(value[0], int | float | list))
    return torch.tensor(value) if is_list or isinstance(value, int | float) else value


def as_sample(given: Any) -> Batch:
    if not isinstance(given, Mapping):
        is_pair = isinstance(given, tuple) or (
            isinstance(given, list) and not isinstance(given[0], int | float)
        )
        parts = given if is_pair and not all(isinstance(x, str) for x in given) else (given,)
        if len(parts) > 2:
            raise ValueError(f"it has {len(parts)} parts; give (input, labels), or a dict")
        first = parts[0] if isinstance(parts[0], Mapping) else {INPUT: parts[0]}
        given = {**first, **dict(zip([LABELS], parts[1:], strict=False))}
    return {key: _value(key, value) for key, value in given.items() if value is not None}


def _differ_in_length(values: Sequence[Tensor]) -> bool:
    lengths = {value.shape[:1] for value in values}
    # Grey images beside colour ones are no sequences. Padded, they would turn red.
    are_images = values[0].ndim == 3 and lengths <= {(1,), (3,)}
    return len(lengths) > 1 and not are_images


def are_ragged(samples: Sequence[Batch]) -> bool:
    keys = [key for key, value in samples[0].items() if isinstance(value, Tensor) and value.ndim]
    return any(
        _differ_in_length([x[key] for x in samples if isinstance(x.get(key), Tensor)])
        for key in keys
    )


def _stacked(key: str, values: list[Tensor], padded: bool, where: Callable[[int], str]) -> Tensor:
    shapes = [list(x.shape[1:] if padded else x.shape) for x in values]
    if any(shape != shapes[0] for shape in shapes):
        usual = list(Counter(map(tuple, shapes)).most_common(1)[0][0])
        odd = next(index for index, shape in enumerate(shapes) if shape != usual)
        raise DataError(
            f"In {where(odd)}, '{key}' has the shape {list(values[odd].shape)}, unlike the other "
            "samples. Give them one size and one number of channels; or, if they are sequences, "
            "give Splits(padded=True)."
        )
    if padded and values[0].ndim:
        ignored = key == LABELS and not values[0].is_floating_point()
        return pad_sequence(
            [x.long() for x in values] if ignored else values, True, IGNORED * ignored
        )
    return torch.stack(values)


def collate(samples: Sequence[Batch], padded: bool, where: Callable[[int], str]) -> Batch:
    """What is no tensor, such as text or a detector's targets, stays a list."""
    for index, sample in enumerate(samples):
        if sample.keys() != samples[0].keys():
            raise DataError(
                f"{where(index)} has {list(sample)}, but {where(0)} has {list(samples[0])}."
            )
    batch: Batch = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        are_tensors = all(isinstance(value, Tensor) for value in values)
        batch[key] = _stacked(key, values, padded, where) if are_tensors else values
    first = "input_ids" if "input_ids" in batch else INPUT if INPUT in batch else next(iter(batch))
    if padded and isinstance(batch[first], Tensor) and batch[first].ndim > 1:
        lengths = torch.tensor([len(sample[first]) for sample in samples])
        mask = torch.arange(batch[first].shape[1]) < lengths.unsqueeze(1)
        batch.setdefault(
            *(("attention_mask", mask.long()) if first == "input_ids" else ("mask", mask))
        )
    return batch


def check_finite(batch: Batch, where: Callable[[int], str]) -> None:
    for key, value in batch.items():
        if isinstance(value, Tensor) and value.is_floating_point() and value.sum().isnan():
            for row in value.reshape(len(value), -1).isnan().any(1).nonzero()[:1]:
                raise DataError(f"In {where(int(row))}, '{key}' holds a NaN.")
