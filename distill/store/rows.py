"""A batch as its samples: their keys, and their parts of each value.

A sample's values can serve it in another batch only if they depend on it alone. That is tried on
the teacher itself, as is whether padding matters.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from distill.graph import trees
from distill.graph.arguments import Arguments
from distill.graph.recording.record import distinct_tensors
from distill.graph.running import guards

Values = dict[str, Tensor]


def _bytes(tensor: Tensor) -> Any:
    own = (
        tensor.detach()
        .cpu()
        .resolve_conj()
        .resolve_neg()
        .clone(memory_format=torch.contiguous_format)
    )
    return np.from_dlpack(own.unsqueeze(-1).view(torch.uint8))


@dataclass(frozen=True)
class Split:
    """The default is no split at all: one entry for the whole batch, which is always right."""

    # For each of the inputs' tensors: the axis of its samples, if it has one.
    inputs: tuple[int | None, ...] = ()
    # The same for each value.
    values: Mapping[str, int] = field(default_factory=dict)
    # The input that marks padding on the right; the inputs and values with its tokens on axis 1.
    mask: int | None = None
    padded_inputs: frozenset[int] = frozenset()
    padded_values: frozenset[str] = frozenset()

    @classmethod
    def guess(cls, arguments: Arguments, axis: int, values: Mapping[str, int]) -> "Split":
        tensors = distinct_tensors(arguments)
        count = next((x.shape[axis] for x in tensors if x.ndim > axis), None)
        own = ([a for a in (axis, 0) if x.ndim > a and x.shape[a] == count] for x in tensors)
        return cls(tuple(next(iter(each), None) for each in own), values)

    def count(self, tensors: Sequence[Tensor]) -> int | None:
        """How many samples these inputs hold; None if they are not laid out as this says."""
        if len(tensors) != len(self.inputs):
            return None
        pairs = [
            (x, axis) for x, axis in zip(tensors, self.inputs, strict=True) if axis is not None
        ]
        counts = {x.shape[axis] if x.ndim > axis else 0 for x, axis in pairs}
        lengths = {tensors[index].shape[1:2] for index in self.padded_inputs}
        return (counts.pop() or None) if len(counts) == 1 and len(lengths) < 2 else None

    def lengths(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Up to each sample's last token; None where padding is kept."""
        if self.mask is None:
            return [None] * (self.count(tensors) or 1)
        mask = tensors[self.mask].cpu() != 0
        ends: list[int] = (mask * torch.arange(1, mask.shape[1] + 1)).amax(1).clamp(min=1).tolist()
        return ends

    def keys(self, salt: bytes, arguments: Arguments) -> list[bytes]:
        tensors = distinct_tensors(arguments)
        count, lengths = self.count(tensors) or 1, self.lengths(tensors)
        order = {id(tensor): index for index, tensor in enumerate(tensors)}
        plain = [
            (path, order.get(id(x), -1), "" if id(x) in order else x)
            for path, x in trees.named_leaves(arguments, 0)
        ]
        shared, rows = xxhash.xxh3_128(salt + repr((plain, self.inputs)).encode()), []
        for index, tensor in enumerate(tensors):
            axis = self.inputs[index] if self.inputs else None
            own, is_padded = (
                tensor if axis is None else tensor.movedim(axis, 0),
                index in self.padded_inputs,
            )
            shared.update(repr((own.dtype, own.shape[(axis is not None) + is_padded :])).encode())
            if axis is None:
                shared.update(_bytes(own))
            else:
                rows.append((_bytes(own), is_padded))
        keys = []
        for row in range(count):
            key = shared.copy()
            for array, is_padded in rows:
                key.update(array[row, : lengths[row]] if is_padded else array[row])
            keys.append(key.digest())
        return keys

    def taken(
        self, arguments: Arguments, rows: Sequence[int], length: int | None = None
    ) -> Arguments:
        """The arguments for some of the samples."""
        order = {id(tensor): index for index, tensor in enumerate(distinct_tensors(arguments))}

        def take(tensor: Tensor) -> Tensor:
            index = order[id(tensor)]
            if (axis := self.inputs[index] if self.inputs else None) is None:
                return tensor
            own = tensor.index_select(axis, torch.tensor(rows, device=tensor.device))
            return own[:, :length].contiguous() if index in self.padded_inputs else own

        return trees.copy_tensors(arguments, take)  # type: ignore[no-any-return]

    def part(self, name: str, tensor: Tensor, row: int, length: int | None) -> Tensor:
        """One sample's part of a value."""
        own = tensor.select(self.values[name], row) if self.inputs else tensor
        return own[:length] if name in self.padded_values else own

    def joined(self, name: str, parts: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """The reverse of `part`, with zeros for padding."""
        if name not in self.padded_values or self.mask is None:
            return torch.stack(list(parts), self.values[name]) if self.inputs else parts[0]
        whole = parts[0].new_zeros(*tensors[self.mask].shape[:2], *parts[0].shape[1:])
        for row, part in zip(whole, parts, strict=True):
            row[: len(part)] = part
        return whole


def _agree(
    split: Split, whole: Values, rows: Sequence[int], own: Values, lengths: Any = None
) -> bool:
    return all(
        guards.agree(
            split.part(name, own[name], index, length), split.part(name, value, row, length)
        )
        for name, value in whole.items()
        for index, row in enumerate(rows)
        for length in [lengths and lengths[row]]
    )


def _without_padding(
    split: Split, arguments: Arguments, mask: Tensor, masked: set[str], run: Any
) -> Split:
    """Give two samples more padding than they have, and then less."""
    tensors = distinct_tensors(arguments)
    place = next((index for index, tensor in enumerate(tensors) if tensor is mask), None)
    if place is None or mask.ndim != 2 or mask.shape[1] < 2 or split.inputs[place] != 0:
        return split
    padded = frozenset(i for i, x in enumerate(tensors) if x.shape[:2] == mask.shape)
    trial = replace(split, mask=place, padded_inputs=padded)
    longer = trial.taken(arguments, range(min(len(mask), 2)))
    distinct_tensors(longer)[place][:, mask.shape[1] // 2 :] = 0
    lengths = trial.lengths(distinct_tensors(longer))
    rows = range(len(lengths))
    whole, own = run(longer), run(trial.taken(longer, rows, max(lengths)))
    changed = {name for name in whole if whole[name].shape != own[name].shape}
    trial = replace(trial, padded_values=frozenset(changed))
    on_axis_1 = all(
        whole[x].ndim > 2 and whole[x].shape[:2] == (len(rows), mask.shape[1]) for x in changed
    )
    return (
        trial
        if changed <= masked and on_axis_1 and _agree(trial, whole, rows, own, lengths)
        else split
    )


def find_split(
    guess: Split,
    arguments: Arguments,
    values: Values,
    mask: Tensor | None,
    masked: set[str],
    run: Callable[[Arguments], Values],
) -> Split:
    """`values` are the teacher's for `arguments`. Only losses under `mask` read the `masked`."""
    count = guess.count(distinct_tensors(arguments)) or 0
    size, split = min(2, count // 2), Split()
    try:
        ends = (range(size), range(count - 1, count - 1 - size, -1)) if size else ()
        fits = all(x.shape[guess.values[name]] == count for name, x in values.items())
        if (
            ends
            and fits
            and all(_agree(guess, values, x, run(guess.taken(arguments, x))) for x in ends)
        ):
            split = guess
            return split if mask is None else _without_padding(split, arguments, mask, masked, run)
    except Exception:  # a model may refuse such a batch in any way
        return split
    return split
